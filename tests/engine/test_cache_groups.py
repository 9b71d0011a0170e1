"""Window layers keep only their window, and evicted pages come back, on the real engine."""

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jetllama import LLM, ConfigError, EngineConfig, SamplingParams
from jetllama.analysis.chips import find_topology
from jetllama.analysis.plan import plan
from jetllama.cache_groups import CacheSizer, FullCache, WindowCache, pages_held
from jetllama.engine.loading import memory, offloading
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.kernels.cpu import limits
from tests import checkpoints as ck
from tests.engine.jetstream_engine import orchestrating
from tests.models import families

pytestmark = pytest.mark.one_size_of_step
ONE_FULL_IN_SIX = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
SMALL_CACHE = {"cache_tokens": 160, "max_cache_length": 512}


@pytest.fixture(
    scope="module",
    params=[("mistral", {}), ("gemma3_text", ONE_FULL_IN_SIX)],
    ids=["mistral", "gemma3"],
)
def windowed(request, tmp_path_factory):
    case, changes = request.param
    folder = tmp_path_factory.mktemp("windowed")
    return families.write(folder, case, max_position_embeddings=512, sliding_window=21, **changes)


def assert_oracles_choices(folder, prompt, tokens):
    logits = families.oracle_logits(folder, prompt + tokens)
    assert tokens == logits[len(prompt) - 1 : -1].argmax(1).tolist()


def layout_of(model, size, **flags):
    config = EngineConfig(model=model, size=size, random_weights=True, **flags)
    return ModelLoader.open(config).planner(jax.devices("cpu")[:1])(config)


@pytest.mark.parametrize("flags", [{}, {"portable_kernels": True, "tensor_parallel": 2}], ids=str)
def test_500_tokens_run_in_a_cache_of_160(windowed, flags):
    prompts = [ck.random_ids(400), ck.random_ids(30, seed=1)]
    with ck.small_llm(windowed, **SMALL_CACHE, **flags) as llm:
        assert llm.layout.cache_bytes <= 160 / llm.layout.page_size * llm.layout.page_bytes
        for prompt, result in zip(prompts, llm.generate(prompts, ck.greedy(100))):
            assert len(result.token_ids) == 100
            assert_oracles_choices(windowed, prompt, result.token_ids)
        assert ck.is_idle(llm)


def test_prefixes_beams_and_drafts_pass_the_window(windowed):
    prompt = ck.random_ids(100)
    with ck.small_llm(windowed, draft_checkpoint_path=windowed) as llm:
        (first,) = llm.generate([prompt], ck.greedy(50))
        longer = prompt + first.token_ids + ck.random_ids(9, seed=1)
        (second,) = llm.generate([longer], ck.greedy(50))
        counts = ck.counts_of(llm)
        (beam,) = llm.generate([prompt], SamplingParams(num_beams=3, max_tokens=40))
    assert_oracles_choices(windowed, prompt, first.token_ids)
    assert_oracles_choices(windowed, longer, second.token_ids)
    assert counts["prefix_hit_tokens"] == 144
    assert counts["accepted_draft_tokens"] == counts["draft_tokens"] > 40  # It drafts for itself.
    assert beam.token_ids == ck.oracle_greedy(windowed, prompt, 40, num_beams=3, eos_token_id=1)


@pytest.mark.slow
def test_jetstreams_slots_keep_a_window_in_a_ring(windowed):
    engine = orchestrating.create(windowed, max_cache_length=400, batch_size=2)
    assert min(group.pages for group in engine.layout.cache_groups) <= 8
    prompts = [ck.random_ids(270), ck.random_ids(7, seed=1)]
    state = engine.init_decode_state()
    for slot, prompt in enumerate(prompts):
        state = engine.insert(orchestrating.prefill(engine, prompt), state, slot)
    steps = [orchestrating.generate(engine, state) for _ in range(90)]
    for slot, prompt in enumerate(prompts):
        assert_oracles_choices(windowed, prompt, [step[slot][0] for step in steps])


@pytest.mark.parametrize(
    "flags",
    [{}, {"portable_kernels": True, "tensor_parallel": 2, "quantize_kv_cache": True}],
    ids=str,
)
def test_evicted_conversations_come_back_with_the_same_logprobs(windowed, flags):
    firsts = [ck.random_ids(200, seed) for seed in range(10)]
    params = ck.greedy(8, logprobs=2)

    def second_turns(**cache):
        with ck.small_llm(windowed, batch_size=1, **flags, **cache) as llm:
            llm.generate(firsts, params)
            results = llm.generate([prompt + [5] * 20 for prompt in firsts], params)
            return [result.outputs[0].logprobs for result in results], ck.counts_of(llm)

    expected, _ = second_turns(cache_tokens=4096)
    found, counts = second_turns(cache_tokens=128, kv_offloading_size=0.05)
    assert found == expected
    assert counts["prefix_hit_tokens"] == 10 * 192 and counts["pages_restored"] >= 10


@pytest.mark.parametrize("topology", ["v5e-4", "h100"])
@pytest.mark.parametrize("batch_size", [1, 16, 256])
def test_gemma_3_plans_little_more_cache_than_its_layers_need(topology, batch_size, monkeypatch):
    monkeypatch.setattr("jetllama.engine.loading.memory.fits_full_batch", lambda *_: False)
    monkeypatch.setattr("jetllama.engine.loading.memory.remedies", lambda *_: [])  # Nor compiles.
    config = EngineConfig(model="gemma-3", size="4b", batch_size=batch_size, max_cache_length=32768)
    report = plan(config, topology)
    needed = batch_size * (5 * 32768 + 29 * 1024) * 4 * 2 * 256 * 2
    assert 1 <= report.cache_bytes * report.devices / needed <= 1.15


def test_a_windowed_model_is_longer_by_default_in_the_same_memory():
    layout = layout_of("gemma-3", "4b")
    assert (layout.length, layout.pages * layout.page_size) == (131072, 65536)
    assert layout.cache_bytes <= layout.pages * layout.page_bytes


def test_when_memory_cuts_the_cache_each_of_the_batch_keeps_its_window():
    config = EngineConfig(model="gemma-3", size="4b", random_weights=True)
    planner = ModelLoader.open(config).planner(jax.devices("cpu")[:1])
    layout = memory.fit(config, planner, 14 << 30, whole=False)
    assert layout.pages * layout.page_size < min(65536, layout.length)
    assert min(group.pages for group in layout.cache_groups) * layout.page_size > 16 * 1024


def test_a_cache_larger_than_the_batch_can_fill_is_kept_for_prefixes():
    layout = layout_of("llama-3", "8b", batch_size=4, max_cache_length=2048, cache_tokens=1000000)
    assert [group.pages * layout.page_size for group in layout.cache_groups] == [1000000]


@given(
    windows=st.lists(st.none() | st.integers(1, 300), min_size=1, max_size=8),
    length=st.integers(2, 2000),
    sequences=st.integers(1, 9),
    extra=st.integers(0, 3000),
)
def test_any_budget_is_divided_within_itself_and_serves_whom_it_promises(
    windows, length, sequences, extra
):
    specs = tuple(WindowCache(window) if window else FullCache() for window in windows)
    sizer = CacheSizer(specs, page_size=16, length=length, step_tokens=64)
    for budget in (sizer.least_budget + extra, sizer.budget_for(sequences)):
        groups = sizer.groups(budget, sequences)
        assert budget - 1 < sum(g.pages * len(g.layers) for g in groups) / len(specs) <= budget
        served = sequences if budget >= sizer.budget_for(sequences) else 1
        assert all(g.pages >= served * pages_held(g.spec, length, 16) for g in groups)


@pytest.mark.parametrize(("host_gib", "expected_gib"), [(1024, 32), (64, 16)])
def test_an_accelerator_offloads_by_default_and_a_cpu_does_not(monkeypatch, host_gib, expected_gib):
    monkeypatch.setattr(limits, "memory_bytes", lambda: host_gib << 30)
    assert layout_of("llama-3", "8b").host_pages == 0
    config = EngineConfig(model="llama-3", size="8b", random_weights=True)
    layout = ModelLoader.open(config).planner(find_topology("v5e-8").devices)(config)
    assert layout.host_pages * offloading.bytes_per_host_page(layout) == expected_gib << 30


def test_more_offloading_than_the_host_has_memory_is_refused():
    with pytest.raises(ConfigError, match=r"kv_offloading_size.* is in GiB"):
        LLM(model="llama-3", size="8b", random_weights=True, kv_offloading_size=4_000_000)
