"""A model with recurrent layers, on the real engine. Its state is a kind of cache."""

from types import SimpleNamespace

import pytest

from jetllama import ConfigError, SamplingParams
from tests import checkpoints as ck
from tests.engine.jetstream_engine import orchestrating
from tests.models import families

pytestmark = pytest.mark.one_size_of_step
PARAMS = ck.greedy(40, logprobs=2)
PROMPTS = [ck.random_ids(length, seed=length) for length in (70, 3, 48, 33)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("recurrent"), "qwen3_5_text")


@pytest.fixture(scope="module")
def alone(folder):
    """Each prompt's answer from one chunk, with nothing else running or cached."""
    with ck.small_llm(folder, max_batch_tokens=128) as llm:
        return [llm.generate([prompt], PARAMS)[0].outputs[0] for prompt in PROMPTS]


def answers(llm, prompts, params=PARAMS):
    return [result.outputs[0] for result in llm.generate(prompts, params)]


def test_an_answer_is_that_of_transformers(folder, alone):
    for prompt, answer in zip(PROMPTS, alone):
        assert answer.token_ids == ck.oracle_choices(folder, prompt, answer.token_ids)


def test_it_is_identical_in_a_batch_in_chunks_and_from_a_snapshot(folder, alone):
    with ck.small_llm(folder, max_batch_tokens=7) as llm:
        assert answers(llm, PROMPTS) == alone
        assert ck.counts_of(llm)["prefix_hit_tokens"] == 0
        assert answers(llm, PROMPTS) == alone
        assert ck.counts_of(llm)["prefix_hit_tokens"] >= 48 + 32 + 16
        assert ck.is_idle(llm)


def test_it_is_identical_after_preemption(folder, alone):
    with ck.small_llm(folder, max_cache_length=112, cache_tokens=192) as llm:
        assert answers(llm, PROMPTS) == alone
        assert ck.counts_of(llm)["preemptions"] > 0


def test_it_is_identical_from_a_snapshot_in_the_hosts_memory(folder, alone):
    flags = {"batch_size": 1, "max_cache_length": 112, "kv_offloading_size": 0.01}
    with ck.small_llm(folder, **flags) as llm:
        answers(llm, [PROMPTS[0], *(ck.random_ids(60, seed) for seed in range(9))])
        assert answers(llm, PROMPTS[:1]) == alone[:1]
        counts = ck.counts_of(llm)
    assert counts["prefix_hit_tokens"] == 48 and counts["pages_restored"] == 3 + 1


def test_the_next_turn_starts_from_the_end_of_the_answer(folder, alone):
    longer = PROMPTS[0] + alone[0].token_ids + [5] * 9
    with ck.small_llm(folder) as llm:
        answers(llm, PROMPTS[:1])
        (second,) = answers(llm, [longer])
        assert ck.counts_of(llm)["prefix_hit_tokens"] == 96
    assert second.token_ids == ck.oracle_choices(folder, longer, second.token_ids)


def test_a_shared_system_prompt_gets_a_snapshot_once_it_is_seen_to_be_shared(folder):
    prompts = [ck.random_ids(50) + ck.random_ids(40, seed) for seed in (1, 2, 3)]
    with ck.small_llm(folder, max_batch_tokens=128) as llm:
        results = [llm.generate([prompt], ck.greedy(1))[0] for prompt in prompts]
    assert [result.cached_tokens for result in results] == [0, 0, 48]


def test_beams_each_keep_their_own_state(folder):
    with ck.small_llm(folder) as llm:
        (beam,) = llm.generate([PROMPTS[3]], SamplingParams(num_beams=4, max_tokens=24))
    assert beam.token_ids == ck.oracle_greedy(folder, PROMPTS[3], 24, num_beams=4, eos_token_id=1)


def test_drafts_are_refused_by_name(folder, tiny):
    with pytest.raises(ConfigError, match=r"recurrent layers cannot.*speculative_tokens"):
        ck.small_llm(folder, speculative_tokens=3)
    with pytest.raises(ConfigError, match="draft_checkpoint_path has recurrent layers"):
        ck.small_llm(tiny, draft_checkpoint_path=folder)


@pytest.mark.slow
@pytest.mark.parametrize("common", [48, 30], ids=["the whole entry", "a part of it"])
def test_jetstream_goes_on_from_a_cached_prefix(folder, common):
    engine = orchestrating.create(folder, batch_size=2)
    prefix, _ = orchestrating.prefill(engine, PROMPTS[2])
    existing = SimpleNamespace(cache=prefix["cache"], common_prefix_tokens=PROMPTS[2][:common])
    result = orchestrating.prefill(engine, PROMPTS[3], existing_prefix=existing)
    state = engine.insert(result, engine.init_decode_state(), 1)
    tokens = [orchestrating.generate(engine, state)[1][0] for _ in range(20)]
    assert tokens == ck.oracle_choices(folder, PROMPTS[2][:common] + PROMPTS[3], tokens)
