"""The scheduler's policies, each on a small case."""

from collections import Counter

import pytest

from jetllama import SamplingParams
from jetllama.api.request import Request
from jetllama.cache_groups import CacheGroup, FullCache
from jetllama.errors import StepError
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.prompt_lookup import PromptLookup
from jetllama.scheduler.request_state import RequestState
from jetllama.scheduler.scheduler import Scheduler
from jetllama.scheduler.speculation import Speculation
from jetllama.step import StepOutput
from tests.scheduler.toy import PAGE, REGEX, TOKENIZER, Toy, solo


def allocator(pages):
    return PageAllocator([CacheGroup(FullCache(), (0,), pages)], PAGE)


def state_of(prompt, max_tokens):
    return RequestState(Request(prompt, SamplingParams(), max_tokens), lambda *_: None)


def test_running_requests_get_their_token_before_a_long_prompt_gets_the_rest():
    toy = Toy(pages=20, batch_size=4, budget=8)
    toy.submit([1, 1], 20)
    toy.step()
    toy.submit([2] * 20, 1)
    assert [[len(span.tokens) for span in toy.step().spans] for _ in range(3)] == [
        [1, 7],
        [1, 7],
        [1, 6],
    ]


def test_the_least_recently_used_prefix_is_evicted_first():
    toy = Toy(pages=8, batch_size=1, budget=32)

    def cached(token):
        request = toy.submit([token] * 9, 1)
        toy.step(), toy.step()
        return toy.prefills[request].cached_tokens

    assert [cached(token) for token in (1, 2, 3, 1, 4, 1, 3, 2)] == [0, 0, 0, 8, 0, 8, 8, 4]


def test_drafts_stop_while_others_wait():
    toy = Toy(pages=20, batch_size=1, budget=32, drafts=4)
    request = toy.submit([7, 8] * 4, 20)
    toy.submit([1], 1)
    while len(toy.tokens(request)) < len(solo(request)):
        toy.step()
    assert toy.scheduler.counts["draft_tokens"] == 0
    toy.submit([7, 8] * 4, 20)
    for _ in range(10):
        toy.step()
    assert toy.scheduler.counts["draft_tokens"] > 0


def test_drafts_that_keep_failing_become_rare():
    prompt = [token for a in range(1, 9) for b in range(1, 9) for token in (a, b, 200)]
    job = Job(state_of(prompt, 200), 0, TOKENIZER, Speculation(1, Counter()))
    scheduler = Scheduler(allocator(200), 1, 256, proposer=PromptLookup(), draft_rows=8)
    scheduler.add([job])
    drafts = 0
    for _ in range(100):
        plan = scheduler.plan()
        drafts += plan.drafted
        wrong = next(t for t in (1, 2, 3) if [t] != job.guess)
        scheduler.record(plan, StepOutput([wrong] * 2, None, None, None))
    assert 3 <= drafts <= 12


def test_the_proposer_is_asked_once_a_step_for_the_whole_batch(monkeypatch):
    asked = []
    monkeypatch.setattr(
        PromptLookup, "propose", lambda _, wanted: asked.append(len(wanted)) or [[]] * len(wanted)
    )
    toy = Toy(pages=40, batch_size=3, budget=32, drafts=4)
    toy.submit([1, 3], 16, n=3, regex=REGEX)
    for _ in range(5):
        toy.step()
    assert asked == [3] * toy.scheduler.counts["steps"] == [3] * 4


def test_a_grammar_and_drafts_work_together_and_save_steps():
    steps = []
    for drafts in (0, 4):
        toy = Toy(pages=20, batch_size=1, budget=32, drafts=drafts)
        request = toy.submit([1, 3, 1, 3, 5, 1, 3], 20, regex=REGEX)
        toy.finish()
        assert toy.tokens(request) == solo(request)
        assert toy.deltas[request][-1].finish_reason == "stop"
        steps.append(len(toy.runner.steps))
    assert steps[0] == 16 + 1  # The last was launched before the answer was known to have ended.
    assert 16 <= steps[1] + toy.scheduler.counts["accepted_draft_tokens"] <= 17
    assert steps[1] < 16


@pytest.mark.parametrize("where", ["launch", "read"])
def test_a_bystander_of_a_failed_step_is_recomputed_on_the_new_pool(where):
    """It was preempted in mid-answer, and some of its pages are still in the prefix cache."""
    toy = Toy(pages=8, batch_size=2, budget=32)
    victim = toy.submit([1, 3] * 5, 16, regex=REGEX)
    bystander = toy.submit([2, 4] * 5, 16, regex=REGEX)
    while not toy.scheduler.counts["preemptions"]:
        toy.step()
    sent = toy.tokens(bystander)
    assert 0 < len(sent) < 16

    toy.runner.next_failure = where
    while victim not in toy.errors:
        toy.step()
    launched = len(toy.runner.steps)
    toy.finish()
    assert list(toy.errors) == [victim] and isinstance(toy.errors[victim], StepError)
    assert toy.runner.steps[launched].spans[0].tokens == bystander.prompt + sent
    assert toy.tokens(bystander) == solo(bystander)


def test_cancelling_touches_only_the_requests_own_jobs():
    """Or cancelling a whole queue would take time in the square of its length."""
    touches = Counter()

    class Watched(Job):
        def __getattribute__(self, name):
            touches[id(self)] += 1
            return super().__getattribute__(name)

        def __eq__(self, other):
            touches[id(self)] += 1
            return self is other

        __hash__ = Job.__hash__

    scheduler = Scheduler(allocator(8), batch_size=1, token_budget=8)
    jobs = [Watched(state_of([5], 4), 0, TOKENIZER) for _ in range(500)]
    requests = [job.request for job in jobs]
    scheduler.add(jobs)
    touches.clear()
    for request in reversed(requests):
        scheduler.cancel(request)
    assert not scheduler.waiting and scheduler.ended.total() == 500
    assert max(touches.values()) < 10
