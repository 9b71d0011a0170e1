"""Many adapters in one engine."""

import numpy as np
import pytest

from jetllama import ConfigError, RequestError
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.runtime.loop import EngineLoop
from jetllama.runtime.lora_registry import LoraRegistry
from jetllama.scheduler.lora_slots import LoraSlots
from jetllama.step import Adapter
from tests import checkpoints as ck
from tests import lora_files
from tests.kernels import interpreting

PROMPT = ck.random_ids(40)


@pytest.fixture(scope="module")
def llm(tiny, adapters):
    with ck.small_llm(tiny, lora=adapters, max_loras=2, speculative_tokens=2) as llm:
        yield llm


@pytest.fixture(scope="module")
def smol_adapters(smol, tmp_path_factory):
    yield lora_files.write_each(smol, tmp_path_factory.mktemp("smol"), spread=0.15)
    lora_files.oracle.cache_clear()


def test_on_trained_weights_logits_match_peft(smol, smol_adapters):
    ids = ck.random_ids(32, vocab=20000)
    for kind in ("all", "patterns"):
        expected = lora_files.logits(smol, smol_adapters[kind], ids)
        assert np.abs(expected - ck.oracle_logits(smol, ids)).max() > 1
        assert np.abs(ck.our_logits(smol, ids, smol_adapters[kind]) - expected).max() < 1e-3


@pytest.mark.parametrize("devices", [1, 3])
def test_a_crowded_mix_gives_each_its_solo_tokens(smol, smol_adapters, devices):
    flags = {"batch_size": 5, "max_cache_length": 64, "cache_tokens": 176, "max_batch_tokens": 16}
    names = [None, *smol_adapters]
    with ck.small_llm(
        smol, lora=smol_adapters, max_loras=3, tensor_parallel=devices, **flags
    ) as llm:
        prompt = llm.tokenizer.encode(ck.QUESTIONS[1] + " Once upon a time, there was a")
        results = llm.generate([prompt] * 10, ck.greedy(36), lora=names * 2)
        assert ck.counts_of(llm)["preemptions"] > 0
    answers = [result.token_ids for result in results]
    assert answers[:5] == answers[5:] and len({tuple(answer) for answer in answers}) == 5
    for name, answer in zip(names, answers):
        assert answer == lora_files.choices(smol, smol_adapters.get(name), prompt, answer)


def test_after_warm_up_no_mix_compiles_and_no_prefix_is_crossed(tiny, adapters, llm):
    llm.warm_up()
    compiled = llm.client.stats().programs
    for name in [None, *adapters]:
        first, second = (llm.generate(PROMPT, ck.greedy(8), lora=name)[0] for _ in range(2))
        assert (first.cached_tokens, second.cached_tokens) == (0, 32)
        expected = lora_files.choices(tiny, adapters.get(name), PROMPT, first.token_ids)
        assert first.token_ids == second.token_ids == expected
    assert llm.client.stats().programs == compiled


def test_beams_go_through_the_adapter(tiny, adapters, llm):
    params = ck.greedy(5, num_beams=3)
    with ck.small_llm(adapters["all"]) as merged:
        expected = merged.generate([5, 6, 7], params)[0].token_ids
    assert llm.generate([5, 6, 7], params, lora="all")[0].token_ids == expected


def test_a_name_can_be_unloaded_and_reused_under_a_running_request(tiny, adapters, llm):
    prompt = ck.random_ids(40, seed=1)
    llm.load_lora("moving", adapters["all"])
    stream = llm.stream(prompt, ck.greedy(100), lora="moving")
    old = list(next(stream).token_ids)
    with pytest.raises(ConfigError, match="already loaded"):
        llm.load_lora("moving", adapters["qv"])
    llm.unload_lora("moving")
    with pytest.raises(
        RequestError, match="'moving' is not served here; the adapters are: all, qv"
    ):
        llm.generate(prompt, lora="moving")
    llm.load_lora("moving", adapters["qv"])
    (new,) = llm.generate(prompt, ck.greedy(8), lora="moving")
    old += [token for delta in stream for token in delta.token_ids]
    assert new.cached_tokens == 0
    assert new.token_ids == lora_files.choices(tiny, adapters["qv"], prompt, new.token_ids)
    assert old == lora_files.choices(tiny, adapters["all"], prompt, old)


def test_a_wrong_lora_is_an_error_and_never_the_base(tiny, llm):
    for lora, words in ((["all"], "1 names, for 2"), (3, "must be an adapter's name")):
        with pytest.raises(RequestError, match=words):
            llm.generate([[5], [6]], lora=lora)
    with ck.small_llm(tiny) as plain:
        with pytest.raises(RequestError, match="not served here"):
            plain.generate([5], lora="all")
        with pytest.raises(ConfigError, match="adapters are off"):
            plain.load_lora("all", "anywhere")


def test_the_least_recently_used_adapter_that_nobody_holds_makes_way():
    a, b, c, d = (Adapter(name, b"", {}) for name in "abcd")
    lora_slots, loads = LoraSlots(3), []
    held = {adapter: lora_slots.hold(adapter, loads) for adapter in (a, b, c)}
    assert (
        lora_slots.has_room_for(a)
        and lora_slots.has_room_for(None)
        and not lora_slots.has_room_for(d)
    )
    for adapter in (b, c):
        lora_slots.release(held[adapter])
    lora_slots.release(lora_slots.hold(b, loads))
    assert lora_slots.hold(d, loads) == held[c]
    assert [load.adapter for load in loads] == [a, b, c, d]


def test_adapters_are_loaded_again_after_a_failed_step(tiny, adapters, monkeypatch):
    with ck.small_llm(tiny, lora=adapters) as llm:
        (before,) = llm.generate(PROMPT, ck.greedy(4), lora="all")
        with monkeypatch.context() as patch, pytest.raises(Exception, match="step failed"):
            ck.before_each_step(patch, lambda *_: 1 / 0)
            llm.generate(PROMPT, lora="all")
        assert llm.generate(PROMPT, ck.greedy(4), lora="all")[0].token_ids == before.token_ids


@pytest.mark.slow
def test_the_tpu_backend_generates_the_same_tokens(tiny, adapters):
    config = ck.small_config(tiny, batch_size=1, lora=adapters)
    loader = ModelLoader.open(config)
    library = LoraRegistry(config, loader.checkpoint.config, loader.dtype("cpu"))
    loop = EngineLoop(interpreting.load(loader), loader.tokenizer())
    (tokens,) = ck.run_on(loop, [PROMPT[:14]], ck.greedy(3), lora="all", loras=library)
    assert tokens == lora_files.choices(tiny, adapters["all"], PROMPT[:14], tokens)
