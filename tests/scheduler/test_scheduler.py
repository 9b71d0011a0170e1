"""The scheduler against a toy device, whose next token is a hash of the cache as the pages show it."""

import zlib
from collections import Counter
from functools import partial

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jetllama import SamplingParams
from jetllama.scheduler.drafts import DraftingJob
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request import Request
from jetllama.scheduler.scheduler import Scheduler
from jetllama.step import TOP_CANDIDATES, StepOutput
from jetllama.tokenization.tokenizer import ByteTokenizer

PAGE, LONGEST, STOP = 4, 32, 0
TOKENIZER = ByteTokenizer(256)


def next_token(context):
    """Often the token before last, so that drafts are often right."""
    choice = zlib.crc32(bytes(context)) % 20
    return choice if choice < 6 or len(context) < 2 else context[-2]


def solo(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens and tokens[len(request.prompt) :][
        -1:
    ] != [STOP]:
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt) :]


class Toy:
    def __init__(self, pages, batch_size, budget):
        self.scheduler = Scheduler(PageAllocator(pages, PAGE), batch_size, budget, budget)
        self.pool, self.last, self.in_flight, self.deltas = {}, {}, None, {}

    def submit(self, prompt, max_tokens, drafts=0, **options):
        params = SamplingParams(stop_token_ids=[STOP], **options)
        request = Request(prompt, params, min(max_tokens, LONGEST - len(prompt)))
        self.deltas[request] = []
        request.sink = self.deltas[request].append
        make = partial(DraftingJob, most=drafts, counts=self.scheduler.counts) if drafts else Job
        self.scheduler.waiting.extend(make(request, index, TOKENIZER) for index in range(params.n))
        return request

    def run(self, step):
        for source, target in step.preparations:
            self.pool |= {(target, i): self.pool.get((source, i)) for i in range(PAGE)}
        ends = []
        for tokens, length, pages in step.spans:
            for position, token in enumerate(tokens, length - len(tokens)):
                page = pages[position // PAGE]
                self.pool[page, position % PAGE] = self.last[-1 - token] if token < 0 else token
                ends.append((pages, position + 1))
        chosen = []
        for row in step.rows:
            pages, length = ends[row.hidden]
            context = [self.pool[pages[at // PAGE], at % PAGE] for at in range(length)]
            chosen.append(row.target if row.target >= 0 else next_token(context))
            self.last[row.slot] = chosen[-1]
        top = np.zeros((len(chosen), TOP_CANDIDATES), int)
        return StepOutput(chosen, top[:, 0], top, top)

    def step(self):
        """As the loop does it: the next step is launched before the last is read."""
        if self.in_flight and self.scheduler.waits_for_host:
            self.scheduler.record(*self.in_flight)
            self.in_flight = None
        plan = self.scheduler.plan()
        assert plan.tokens <= self.scheduler.token_budget
        launched = (plan, self.run(plan.step)) if plan.tokens else None
        if self.in_flight:
            self.scheduler.record(*self.in_flight)
        self.in_flight = launched
        return plan

    def tokens(self, request, answer=0):
        return [
            t for delta in self.deltas[request] if delta.answer == answer for t in delta.token_ids
        ]


class Machine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(LONGEST // PAGE, 20),
        batch_size=st.integers(1, 5),
        budget=st.integers(5, 24),
    )
    def start(self, pages, batch_size, budget):
        self.toy, self.cancelled = Toy(pages, batch_size, budget), set()
        self.scheduler = self.toy.scheduler

    @rule(
        shared=st.integers(0, 20),
        own=st.lists(st.integers(1, 3), min_size=1, max_size=11),
        max_tokens=st.integers(0, 30),
        n=st.integers(1, 3),
        drafts=st.sampled_from([0, 3, 9]),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    )
    def submit(self, shared, own, max_tokens, n, drafts, prompt_logprobs):
        self.toy.submit(
            [7] * shared + own, max_tokens, drafts, n=n, prompt_logprobs=prompt_logprobs
        )

    @rule(count=st.integers(1, 6))
    def step(self, count):
        for _ in range(count):
            self.toy.step()
            self.pages_balance()

    @precondition(lambda self: self.toy.deltas)
    @rule(data=st.data())
    def cancel(self, data):
        request = data.draw(st.sampled_from(list(self.toy.deltas)))
        self.scheduler.cancel(request)
        self.cancelled.add(request)

    @invariant()
    def pages_balance(self):
        pages, running = self.scheduler.pages, self.scheduler.running
        held = [page for job in running for sequence in job.sequences for page in sequence.pages]
        assert pages.holders == [held.count(page) for page in range(pages.count)]
        assert pages.free == pages.count - len(set(held))
        assert len({job.slot for job in running}) == len(running) <= self.scheduler.batch_size

    @invariant()
    def nobody_sees_anothers_pages(self):
        for request in self.toy.deltas:
            for answer in range(request.params.n):
                tokens = self.toy.tokens(request, answer)
                assert tokens == solo(request)[: len(tokens)]

    def teardown(self):
        """Nobody starves: under a steady stream of newcomers, all who came before them finish."""
        earlier = [request for request in self.toy.deltas if request not in self.cancelled]
        for _ in range(2 * LONGEST * sum(request.params.n for request in earlier)):
            if len(self.scheduler.waiting) < 2:
                self.toy.submit([5, 6], 20)
            self.toy.step()
        for request in earlier:
            assert (
                sum(delta.finish_reason is not None for delta in self.toy.deltas[request])
                == request.params.n
            )
            assert self.toy.tokens(request, request.params.n - 1) == solo(request)
            if request.params.prompt_logprobs is not None:
                assert [entry.token for entry in request.prompt_logprobs] == request.prompt[1:]


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=100, stateful_step_count=25)


def test_running_requests_get_their_token_before_a_long_prompt_gets_the_rest():
    toy = Toy(pages=20, batch_size=4, budget=8)
    toy.submit([1, 1], 20)
    toy.step()
    toy.submit([2] * 20, 1)
    assert [[len(span.tokens) for span in toy.step().step.spans] for _ in range(3)] == [
        [1, 7],
        [1, 7],
        [1, 6],
    ]


def test_the_least_recently_used_prefix_is_evicted_first():
    toy = Toy(pages=8, batch_size=1, budget=32)

    def cached(token):
        request = toy.submit([token] * 9, 1)
        toy.step(), toy.step()
        return request.cached_tokens

    assert [cached(token) for token in (1, 2, 3, 1, 4, 1, 3, 2)] == [0, 0, 0, 8, 0, 8, 8, 4]


def test_drafts_stop_while_others_wait():
    toy = Toy(pages=20, batch_size=1, budget=32)
    request = toy.submit([7, 8] * 4, 20, drafts=4)
    toy.submit([1], 1)
    while len(toy.tokens(request)) < len(solo(request)):
        toy.step()
    assert toy.scheduler.counts["draft_tokens"] == 0
    toy.submit([7, 8] * 4, 20, drafts=4)
    for _ in range(10):
        toy.step()
    assert toy.scheduler.counts["draft_tokens"] > 0


def test_drafts_that_keep_failing_become_rare():
    prompt = [token for a in range(1, 9) for b in range(1, 9) for token in (a, b, 200)]
    job = DraftingJob(Request(prompt, SamplingParams(), 200), 0, TOKENIZER, 1, Counter())
    scheduler, drafts = Scheduler(PageAllocator(200, PAGE), 1, 256, 8), 0
    scheduler.waiting.append(job)
    for _ in range(100):
        plan = scheduler.plan()
        drafts += plan.drafted
        wrong = next(t for t in (1, 2, 3) if [t] != job.guess)
        scheduler.record(plan, StepOutput([wrong] * 2, None, None, None))
    assert 3 <= drafts <= 12
