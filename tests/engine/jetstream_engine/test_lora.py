"""The optional Engine API of JetStream's last version: scripted, and under that version itself."""

import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jetllama import ConfigError
from tests import checkpoints as ck
from tests import lora_files
from tests.engine.jetstream_engine.orchestrating import create, generate, prefill
from tests.processes import ROOT

pytestmark = pytest.mark.slow
STOP = 1
LONG = [0, *ck.random_ids(290)]
FORK = [*LONG[:70], *ck.random_ids(30, seed=1)]


@pytest.fixture(scope="module")
def engine(tiny):
    return create(tiny, max_cache_length=400)


def in_chunks(engine, ids, cache=None, start=0):
    """Prefills a long prompt in chunks as JetStream does, going on from `cache` at `start`."""
    size = engine.prefill_chunk_size
    for at in range(start, len(ids), size):
        existing = cache and SimpleNamespace(cache=cache, common_prefix_tokens=np.array(ids[:at]))
        prefix, first = prefill(engine, ids[at : at + size], existing_prefix=existing)
        cache = prefix["cache"]
    return prefix, first


def first_tokens(result):
    return result.convert_to_numpy().get_result_at_slot(0).tokens.ravel().tolist()


def finish(engine, prefix, first, count=5):
    state = engine.insert(prefix, engine.init_decode_state(), 0)
    return first_tokens(first) + [generate(engine, state)[0][0] for _ in range(count)]


@pytest.mark.parametrize("sentinels", [[], [-1], [-1, -2]])
def test_chunks_give_the_tokens_of_the_whole_prompt(tiny, engine, sentinels):
    ids = LONG[1:] if sentinels == [-1] else LONG  # That sentinel asks for a BOS.
    assert engine.use_chunked_prefill
    assert finish(engine, *in_chunks(engine, sentinels + ids)) == ck.oracle_greedy(tiny, LONG, 6)


def test_a_cache_is_used_and_left_as_it_was(tiny, engine):
    prefix, _ = in_chunks(engine, LONG)
    on_device = jax.jit(lambda cache: cache)(prefix["cache"])
    on_host = jax.device_get(on_device)
    for cache in (on_device, on_host):
        assert finish(engine, *in_chunks(engine, FORK, cache, 64)) == ck.oracle_greedy(
            tiny, FORK, 6
        )
    assert jax.tree.all(jax.tree.map(np.array_equal, on_device, on_host))
    blank = on_host | {"kv_cache": jax.tree.map(np.zeros_like, on_host["kv_cache"])}
    assert finish(engine, *in_chunks(engine, FORK, blank, 64)) != ck.oracle_greedy(tiny, FORK, 6)


def test_the_cache_of_a_refusal_or_of_another_adapter_is_not_used(tiny, adapters, engine):
    refused, _ = in_chunks(engine, LONG * 2)
    parameters, config = engine.load_single_adapter(str(adapters["all"]))
    engine.apply_adapter(None, config, parameters)
    adapted, _ = in_chunks(engine, LONG)
    engine.unapply_adapter(None, config, parameters)
    for other in (refused, adapted):
        result = in_chunks(engine, FORK, other["cache"], 64)
        assert finish(engine, *result) == ck.oracle_greedy(tiny, FORK, 6)


def test_each_slot_has_its_own_adapter_or_none(tiny, adapters, engine):
    state, answers, current = engine.init_decode_state(), [], {}
    arrivals = [(0, None), (1, "all"), (2, "qv"), (3, "patterns"), (0, "one layer"), (1, None)]
    for slot, name in arrivals:
        if name:
            parameters, config = engine.load_single_adapter(str(adapters[name]))
            engine.print_stats(name)
            engine.apply_adapter(None, config, jax.tree.map(jax.numpy.array, parameters))
        prefix, first = prefill(engine, FORK[:9])
        engine.unapply_adapter(None, None, None)
        state = engine.insert(prefix, state, slot)
        current[slot] = first_tokens(first)
        answers.append((name, current[slot]))
        for _ in range(3):
            state = state.replace(lora_state={"scale_factor": None, "lora_params": {}})
            step = generate(engine, state)
            for each, tokens in current.items():
                tokens.append(step[each][0])
    for name, tokens in answers:
        assert tokens == lora_files.choices(tiny, adapters.get(name), FORK[:9], tokens)
    with pytest.raises(ConfigError, match=r"adapter_config\.json"):
        engine.load_single_adapter(str(tiny))


def test_warm_up_covers_chunks_and_adapters(tiny, adapters, caplog):
    engine = create(tiny, max_loras=1, batch_size=2)
    engine.warm_up()
    runners = [engine.runner, *engine._prefiller._runners]
    compiled = [runner.compiled for runner in runners]
    parameters, config = engine.load_single_adapter(str(adapters["qv"]))
    engine.apply_adapter(None, config, parameters)
    tokens = finish(engine, *in_chunks(engine, FORK))
    assert tokens == lora_files.choices(tiny, adapters["qv"], FORK, tokens)
    assert [runner.compiled for runner in runners] == compiled
    engine.prefill_multisampling(padded_tokens=[5], true_length=1)  # As JetStream's warm-up does.
    assert not engine.use_chunked_prefill


def test_an_empty_text_has_a_length_and_ends_once(engine):
    ids, length = engine.build_tokenizer().encode("", is_bos=False)
    prefix, first = engine.prefill(padded_tokens=ids, true_length=length)
    state = engine.insert(prefix, engine.init_decode_state(), 0)
    assert length > 0 and first_tokens(first) == [] and generate(engine, state)[0] == (STOP, 0, 1)


@pytest.mark.parametrize("step", [0, 1])
def test_logits_that_are_not_numbers_end_the_answer(tiny, tmp_path, step):
    prompt = [5, 6]
    (answer,) = ck.oracle_greedy(tiny, prompt, 1)
    folder = ck.edited_copy(tiny, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][answer if step else 6] = np.nan
    save_file(tensors, folder / "model.safetensors")
    engine = create(folder)
    prefix, first = prefill(engine, prompt)
    state = engine.insert(prefix, engine.init_decode_state(), 0)
    assert first_tokens(first) == [answer] * step and generate(engine, state)[0][:2] == (STOP, 0)


@pytest.mark.parametrize("option", ["lora+cache", "metrics", "warmup+cache", "samples"])
def test_the_last_version_gives_the_schedulers_tokens(
    tiny, adapters, last_jetstream, tmp_path, option
):
    names = ["", "all", "qv", "", "all"] if "lora" in option else ["", ""]
    asked = [(name, ids) for ids in (LONG, FORK, FORK[:9]) for name in names]
    ends_at_once = [0, 5, 6]
    stops = [STOP, *ck.oracle_greedy(tiny, ends_at_once, 1)]
    base = ck.edited_copy(tiny, tmp_path, "generation_config.json", eos_token_id=stops)
    asked += [("", ends_at_once)] * 5
    with ck.small_llm(base, lora=adapters, max_cache_length=600) as llm:
        params = ck.greedy(8, ignore_eos=False)
        expected = [
            llm.generate(ids, params, lora=name or None)[0].token_ids for name, ids in asked
        ]
    requests = [
        {"token_content": {"token_ids": ids}, "lora_adapter_id": name, "max_tokens": 8}
        for name, ids in asked
    ]
    requests.insert(0, {"text_content": {"text": ""}, "has_bos": True, "max_tokens": 8})
    answers = tmp_path / "answers.json"
    arguments = [base, adapters["all"].parent, option, json.dumps(requests), answers]
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.jetstream_engine.stock_server", *arguments],
        capture_output=True,
        text=True,
        timeout=400,
        cwd=ROOT,
        env=last_jetstream,
    )
    assert answers.exists(), done.stdout[-2000:] + done.stderr[-2000:]
    assert json.loads(answers.read_text()) == [[STOP], *expected]
