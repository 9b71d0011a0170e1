"""Any order of arrivals, departures and failures, through the real loop over the toy device."""

from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jetllama import RequestError
from jetllama.cache_groups import ChunkCache, StateCache, least_pages, pages_held
from jetllama.errors import StepError
from jetllama.scheduler.costs import Costs
from tests.scheduler.toy import ADAPTERS, LONGEST, PAGE, REGEX, TILE, Toy, solo, spec_of

PROMPTS = st.builds(
    lambda shared, own: [7] * shared + own,
    shared=st.integers(0, 20),
    own=st.lists(st.integers(1, 4), min_size=1, max_size=11),
)


@st.composite
def cache_sizes(draw):
    """Each cache group's kind and pages. Some have no more than one sequence needs."""
    kinds = [[None], [None], [6], [5, None], [None, 2, 9], [None, ChunkCache(7)]]
    sizes = {}
    for kind in draw(st.sampled_from([*kinds, *2 * [[None, StateCache()]]])):
        least = pages_held(spec_of(kind), LONGEST, PAGE)
        sizes[kind] = draw(
            st.integers(6, 15) if kind == StateCache() else st.integers(least, 3 * least)
        )
    return sizes


def search_alone(request):
    """The answers of a beam search that has an engine, and all the pages it wants, to itself."""
    params = request.params
    toy = Toy(pages=64, batch_size=params.num_beams, budget=LONGEST)
    alone = toy.submit(request.prompt, request.max_tokens, num_beams=params.num_beams, n=params.n)
    toy.finish()
    return [toy.tokens(alone, answer) for answer in range(params.n)]


class Machine(RuleBasedStateMachine):
    @initialize(
        pages=cache_sizes(),
        host_pages=st.sampled_from([0, 3, 30]),
        costs=st.sampled_from([Costs(), Costs(attention=0.5, restore=8)]),
        batch_size=st.integers(1, 5),
        budget=st.integers(5, 24),
        rows=st.sampled_from([5, None]),
        drafts=st.sampled_from([3, 9, 0]),
    )
    def start(self, pages, host_pages, costs, batch_size, budget, rows, drafts):
        drafts = 0 if StateCache() in pages else drafts
        self.toy = Toy(pages, batch_size, budget, drafts, rows, host_pages=host_pages, costs=costs)
        self.scheduler = self.toy.scheduler
        self.takes_images = budget >= max(
            batch_size, (rows or budget) * bool(drafts)
        ) + TILE and all(
            kind != StateCache() and count >= least_pages(spec_of(kind), LONGEST, PAGE, TILE)
            for kind, count in pages.items()
        )
        self.expected = {}  # Each request's answers.
        self.cancelled = set()

    @rule(
        prompt=PROMPTS,
        max_tokens=st.integers(0, 30),
        n=st.integers(1, 3),
        extra=st.sampled_from(
            [{}, {"regex": REGEX}, {"logit_bias": {9: 1}}, {"priority": 1}, {"cache_salt": "a"}]
        ),
        prompt_logprobs=st.sampled_from([None, None, 0]),
        adapter=st.sampled_from([None, None, *ADAPTERS]),
    )
    def submit(self, prompt, max_tokens, n, extra, prompt_logprobs, adapter):
        request = self.toy.submit(
            prompt, max_tokens, adapter, n=n, prompt_logprobs=prompt_logprobs, **extra
        )
        self.expected[request] = [solo(request)] * n

    @rule(
        prompt=PROMPTS, max_tokens=st.integers(1, 12), beams=st.integers(2, 3), n=st.integers(1, 2)
    )
    def submit_a_search(self, prompt, max_tokens, beams, n):
        with suppress(RequestError):  # It is too wide for this batch or this cache.
            request = self.toy.submit(prompt, max_tokens, num_beams=beams, n=n)
            self.expected[request] = search_alone(request)

    @precondition(lambda self: self.takes_images)
    @rule(
        before=st.sampled_from([0, 1, 7]),
        images=st.lists(st.integers(0, 3), min_size=1, max_size=3),
        after=st.lists(st.integers(1, 2), max_size=4),
        max_tokens=st.integers(1, 8),
        n=st.integers(1, 2),
    )
    def submit_images(self, before, images, after, max_tokens, n):
        prompt = [7] * (before + TILE * len(images)) + after
        starts = range(before, LONGEST, TILE)
        request = self.toy.submit(prompt, max_tokens, n=n, images=dict(zip(starts, images)))
        self.expected[request] = [solo(request)] * n

    @precondition(lambda self: self.expected)
    @rule(data=st.data(), more=st.lists(st.integers(1, 4), max_size=3))
    def go_on_with_a_conversation(self, data, more):
        earlier = data.draw(st.sampled_from(list(self.expected)))
        prompt = [*earlier.prompt, *self.toy.tokens(earlier), *more][: LONGEST - 1]
        request = self.toy.submit(prompt, 3, earlier.lora)
        self.expected[request] = [solo(request)]

    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            self.toy.step()
            self.pages_balance()

    @precondition(lambda self: self.expected)
    @rule(data=st.data())
    def cancel(self, data):
        request = data.draw(st.sampled_from(list(self.expected)))
        self.toy.loop.cancel(request)
        self.cancelled.add(request)

    # A third failure in a row would stop the engine.
    @precondition(lambda self: self.scheduler.running and self.toy.runner.failures < 2)
    @rule(where=st.sampled_from(["launch", "read"]))
    def fail_a_step(self, where):
        self.toy.runner.next_failure = where
        self.step(2)

    @invariant()
    def pages_balance(self):
        pages = self.scheduler.pages
        running = self.scheduler.running
        sequences = [sequence for job in running for sequence in job.sequences if sequence.tables]
        for group, pools in enumerate(zip(pages.pools, pages.host_pools)):
            on_device, on_host = [], []
            for sequence in sequences:
                table = sequence.tables[group]
                for index in range(sequence.dropped[group], len(table)):
                    is_away = (group, index) in sequence.restores
                    in_a_run = index > sequence.dropped[group] and table[index] == table[index - 1]
                    if not (in_a_run and pages.groups[group].has_states and not sequence.restores):
                        (on_host if is_away else on_device).append(table[index])
            reserved = sum(sequence.reserved[group] for sequence in sequences)
            for pool, held, promised in zip(pools, (on_device, on_host), (reserved, 0)):
                assert pool.holders == [held.count(page) for page in range(pool.count)]
                assert 0 <= pool.free == pool.count - len(set(held)) - promised
        assert len({job.slot for job in running}) == len(running) <= self.scheduler.batch_size

    @invariant()
    def nobody_sees_anothers_pages(self):
        for request, answers in self.expected.items():
            for answer, expected in enumerate(answers):
                tokens = self.toy.tokens(request, answer)
                assert tokens == expected[: len(tokens)]

    @invariant()
    def only_a_failed_step_fails_requests_and_only_those_that_ran(self):
        for request, error in self.toy.errors.items():
            assert self.toy.runner.failures and isinstance(error, StepError)
            assert self.toy.states[request].started_at is not None

    def _owed(self):
        gone = self.cancelled | self.toy.errors.keys()
        return [request for request in self.expected if request not in gone]

    def teardown(self):
        """Nobody starves: under a steady stream of newcomers, all who came before them finish."""
        toy = self.toy
        for _ in range(2 * LONGEST * sum(request.params.n for request in self._owed())):
            if all(toy.finished(request) == request.params.n for request in self._owed()):
                break
            if len(self.scheduler.waiting) < 2:
                toy.submit([5, 6], 20)
            toy.step()
        for request in self._owed():
            assert toy.finished(request) == request.params.n
            answers = [toy.tokens(request, answer) for answer in range(request.params.n)]
            assert answers == self.expected[request]
            if request.params.prompt_logprobs is not None:
                assert [
                    entry.token for entry in self.toy.prefills[request].prompt_logprobs
                ] == request.prompt[1:]
        toy.finish()
        pages = self.scheduler.pages
        assert all(pool.free == pool.count for pool in [*pages.pools, *pages.host_pools])


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=300, stateful_step_count=25)
