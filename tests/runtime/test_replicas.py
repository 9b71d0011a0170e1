"""`data_parallel`, on CPU devices and on the toy device."""

import logging

import pytest

from jetllama import ConfigError, RequestError, SamplingParams
from jetllama.errors import OverloadedError, StepError, UnavailableError
from jetllama.runtime.input_processor import Query
from jetllama.runtime.local_client import LocalClient
from jetllama.runtime.routing import USES_PER_COPY
from tests import checkpoints as ck
from tests.scheduler.toy import PAGE, Toy

pytestmark = pytest.mark.one_size_of_step
PREFIXES = [ck.random_ids(70, seed) for seed in range(6)]


def conversations(llm):
    """Six prefixes, each repeated: at once, in another order, and as a longer conversation."""
    first = [[*prefix, tail] for tail in (5, 6) for prefix in PREFIXES]
    results = llm.generate(first, ck.greedy(8))
    again = [each.prompt_token_ids + each.token_ids + [7] for each in reversed(results[:6])]
    return results + llm.generate(again[1:], SamplingParams(max_tokens=8, seed=3, n=2))


@pytest.fixture(scope="module")
def alone(tiny):
    with ck.small_llm(tiny, batch_size=8) as llm:
        return conversations(llm)


@pytest.mark.parametrize(("replicas", "each"), [(2, 1), (4, 1), (2, 2)])
def test_replicas_give_the_tokens_and_the_cache_hits_of_one(tiny, alone, replicas, each):
    with ck.small_llm(tiny, batch_size=8, data_parallel=replicas, tensor_parallel=each) as llm:
        assert conversations(llm) == alone
        loops = llm.client.loops
        assert (
            len({device for loop in loops for device in loop.layout.mesh.devices})
            == replicas * each
        )
        assert all(loop.stats().counts["prompt_tokens"] for loop in loops)
    assert all(result.cached_tokens >= 64 for result in alone[6:])
    assert alone[0].token_ids == ck.oracle_greedy(tiny, alone[0].prompt_token_ids, 8)


def test_a_failing_replica_stops_alone_and_is_sent_no_more(tiny):
    def broken(*_):
        raise RuntimeError("device lost")

    with ck.small_llm(tiny, data_parallel=2) as llm:
        healthy, doomed = llm.client.loops
        bystander = llm.stream(PREFIXES[0], ck.greedy(150))
        tokens = list(next(bystander).token_ids)
        healthy._submitted[""] += 100  # It looks busy, so the next requests go to the other.
        doomed.runner.run = broken
        for _ in range(3):
            with pytest.raises(StepError):
                llm.generate(PREFIXES[1], ck.greedy(4))
        doomed._thread.join()
        assert llm.client.stats().live_replicas == 1
        (moved,) = llm.generate(PREFIXES[1], ck.greedy(4))
        tokens += [token for delta in bystander for token in delta.token_ids]
        assert healthy.stats().counts["preemptions"] == 0
    assert moved.token_ids == ck.oracle_greedy(tiny, PREFIXES[1], 4)
    assert tokens == ck.oracle_greedy(tiny, PREFIXES[0], 150)


@pytest.mark.usefixtures("as_a_command")
def test_idle_devices_are_announced_with_flags_that_use_them(tiny, caplog):
    with caplog.at_level(logging.WARNING):
        ck.small_llm(tiny, tensor_parallel=2).close()
    assert "6 of the 8 devices are idle; --data_parallel=4 --tensor_parallel=2" in caplog.text
    with pytest.raises(ConfigError, match="needs 12 devices, and there are 8"):
        ck.small_llm(tiny, data_parallel=3, tensor_parallel=4)


class Toys:
    """Replicas whose loops never turn, so that nothing ends."""

    def __init__(self, count, capacity=float("inf")):
        self.loops = [Toy(pages=64, batch_size=2, budget=8).loop for _ in range(count)]
        for loop in self.loops:
            loop.capacity = capacity
        self.replicas = LocalClient(self.loops)

    def submit(self, *prompts, **options):
        params = SamplingParams(**options)
        requests = self.replicas.input_processor.admit(Query(prompts, params))
        self.replicas.submit(requests, lambda *_: None).result()
        return [loop.unfinished for loop in self.loops]


def test_a_prefix_that_everyone_sends_spreads_to_every_replica():
    toys = Toys(4)
    prompts = [[7] * PAGE + [number % 200] for number in range(400)]
    assert toys.submit(*prompts[:USES_PER_COPY]) == [USES_PER_COPY, 0, 0, 0]
    assert toys.submit(*prompts[USES_PER_COPY:]) == [100] * 4


def test_another_salt_is_another_prefix():
    toys = Toys(2)
    toys.submit([7] * 9, cache_salt="a")
    assert toys.submit([7] * 9, cache_salt="b") == [1, 1]


def test_a_call_is_taken_whole_or_not_at_all():
    toys = Toys(2, capacity=3)
    assert toys.submit(*[[7] * 9] * 4) == [3, 1]
    with pytest.raises(OverloadedError):
        toys.submit([1], [2], [3])
    for too_much in (lambda: toys.submit([1], n=4), lambda: toys.submit([1], [2], [3], n=2)):
        with pytest.raises(RequestError, match="limit is 3 on each of 2"):
            too_much()
    assert toys.submit([1], [2]) == [3, 3]
    toys.replicas.close()
    with pytest.raises(UnavailableError):
        toys.submit([1])
