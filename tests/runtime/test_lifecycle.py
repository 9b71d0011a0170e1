"""New weights, new adapters, and sleep, against engines that were started on those weights."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

from jetllama import AsyncLLM, ConfigError, JetllamaError, SamplingParams
from jetllama.engine import new_weights
from jetllama.runtime import lifecycle
from jetllama.runtime.loop import LONGEST_STEP_SECONDS
from tests import checkpoints as ck
from tests.converting import convert
from tests.models import families
from tests.processes import eventually

pytestmark = pytest.mark.one_size_of_step
PROMPT = ck.random_ids(70)
PARAMS = ck.greedy(6, logprobs=2)
UP = "model.layers.1.mlp.up_proj.weight"


def arrays_of(folder):
    return load_file(folder / "model.safetensors")


def retrained(folder, target):
    rng = np.random.default_rng(0)
    tensors = {
        k: v * rng.uniform(0.5, 1.5, v.shape).astype(v.dtype) for k, v in arrays_of(folder).items()
    }
    save_file(tensors, ck.edited_copy(folder, target) / "model.safetensors")
    return target


def trainers_mesh(axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices()[4:6]), ("x",), axis_types=(axis_type,))


def sharded(arrays, axis_type=AxisType.Auto):
    """Over other devices than the engine's, and in another way."""
    mesh = trainers_mesh(axis_type)
    return {
        label: jax.device_put(array, NamedSharding(mesh, P() if len(array) % 2 else P("x")))
        for label, array in arrays.items()
    }


def answer(llm, **options):
    return llm.generate(PROMPT, PARAMS, **options)[0].outputs[0]


def fresh_answer(folder, **flags):
    with ck.small_llm(folder, **flags) as llm:
        return answer(llm)


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture(scope="module")
def newer(tiny, tmp_path_factory):
    return retrained(tiny, tmp_path_factory.mktemp("newer"))


@pytest.fixture
def llm(tiny):
    with ck.small_llm(tiny) as running:
        yield running


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"quantize_weights": True, "quantize_kv_cache": True},
        {"tensor_parallel": 2, "quantize_weights": True},
        {"portable_kernels": True},
        {"portable_kernels": True, "tensor_parallel": 4, "dtype": "bfloat16"},
        {"portable_kernels": True, "tensor_parallel": 2, "quantize_weights": True},
        {"data_parallel": 2},
    ],
    ids=str,
)
def test_an_update_equals_a_fresh_engine_whatever_becomes_of_the_arrays(tiny, newer, flags):
    expected = fresh_answer(newer, **flags)
    with ck.small_llm(tiny, **flags) as llm:
        old = answer(llm)
        assert old != expected and llm.generate(PROMPT, PARAMS)[0].cached_tokens
        for version, form in ((1, dict), (3, sharded), (5, jax.device_put)):
            arrays = form(arrays_of(newer))
            assert llm.update_weights(arrays) == version
            for array in arrays.values():
                array.delete() if isinstance(array, jax.Array) else array.fill(np.nan)
            first, second = llm.generate([PROMPT, PROMPT[::-1]], PARAMS)
            assert (first.outputs[0], first.cached_tokens) == (expected, 0)
            assert first.weight_version == second.weight_version == version
            llm.update_weights(tiny)
            assert answer(llm) == old


@pytest.mark.parametrize("case", ["gpt2", "gpt_oss", "qwen3_5_moe_text", "gemma3"])
def test_fused_tied_and_stacked_tensors_are_packed_on_the_devices(tmp_path, case):
    folder = families.write(tmp_path / "old", case)
    newer, flags = (
        retrained(folder, tmp_path / "new"),
        {"portable_kernels": True, "tensor_parallel": 2},
    )
    with ck.small_llm(folder, **flags) as llm:
        answer(llm)
        llm.update_weights(sharded(arrays_of(newer)))
        assert answer(llm) == fresh_answer(newer, **flags)


def test_a_trainers_explicit_mesh_and_transfer_guard_do_not_reach_the_engine(tiny, newer):
    expected = fresh_answer(newer, portable_kernels=True)
    arrays = sharded(arrays_of(newer), AxisType.Explicit)
    with (
        jax.set_mesh(trainers_mesh(AxisType.Explicit)),
        jax.transfer_guard("disallow_explicit"),
        ck.small_llm(tiny, portable_kernels=True) as llm,
    ):
        llm.update_weights(arrays)
        llm.sleep(offload_weights=True)
        llm.wake_up()
        assert answer(llm) == expected


def test_a_prefix_in_the_hosts_memory_is_dropped_too(tiny, newer):
    flags = {"cache_tokens": 256, "kv_offloading_size": 0.01, "batch_size": 1}
    with ck.small_llm(tiny, **flags) as llm:
        llm.generate([PROMPT, *(ck.random_ids(200, seed) for seed in (1, 2))], PARAMS)
        assert ck.counts_of(llm)["pages_offloaded"]
        llm.update_weights(newer)
        assert answer(llm) == fresh_answer(newer, **flags)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_refused_update_changes_nothing(llm, newer, tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(new_weights, "has_room_for_more_weights", lambda layout: has_room)
    old, arrays = answer(llm), arrays_of(newer)
    broken = ck.edited_copy(newer, tmp_path / "broken")
    save_file(arrays | {UP: arrays[UP] * np.inf}, broken / "model.safetensors")
    one_bad = [arrays[UP].astype("bfloat16") for _ in range(2)]
    one_bad[0][3, 5], one_bad[1][-1, -1] = np.nan, -np.inf
    for source, message in (
        ({k: v for k, v in arrays.items() if k != UP}, f"no tensor {UP}"),
        (arrays | {"value_head.weight": arrays[UP]}, "have value_head.weight"),
        (arrays | {UP: arrays[UP].T}, f"{UP} has shape"),
        (arrays | {UP: arrays[UP].astype(np.int8)}, f"{UP} is int8"),
        (arrays | {UP: arrays[UP].astype(float) * 1e300}, f"{UP} holds values that are not finite"),
        *((arrays | {UP: each}, f"{UP} holds values that are not finite") for each in one_bad),
        ({"model": arrays}, "flat dict"),
        (broken, f"{UP} holds values that are not finite"),
        (ck.edited_copy(newer, tmp_path / "other", rms_norm_eps=0.1), "`norm_epsilon` is 0.1"),
        (convert(newer, tmp_path / "int8", quantize_type="int8_per_channel"), "not quantized as"),
    ):
        with pytest.raises(ConfigError, match=message):
            llm.update_weights(source)
        (result,) = llm.generate(PROMPT, PARAMS)
        assert (result.outputs[0], result.weight_version) == (old, 0)
        assert bool(result.cached_tokens) == has_room
    llm.update_weights(arrays)
    assert answer(llm) == fresh_answer(newer)


def test_no_concurrent_request_mixes_two_versions(tiny, newer):
    expected = [fresh_answer(tiny), fresh_answer(newer)]
    seen, done = [], threading.Event()

    def ask():
        while not done.is_set():
            results = llm.generate([PROMPT] * 3, PARAMS)
            (version,) = {each.weight_version for each in results}
            assert [each.outputs[0] for each in results] == [expected[version % 2]] * 3
            seen.append(version)

    with ck.small_llm(tiny, data_parallel=2) as llm, ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask) for _ in range(4)]
        try:
            for version in range(1, 7):
                llm.update_weights(newer if version % 2 else tiny)
                eventually(
                    lambda wanted=version: wanted in seen or any(each.done() for each in askers)
                )
        finally:
            done.set()
        for each in askers:
            each.result()


@contextmanager
def update_behind_a_stream(llm, newer, monkeypatch):
    """Gives a stream, the update that waits for it, and the semaphore that each step takes."""
    may_step = threading.Semaphore(2)
    ck.before_each_step(monkeypatch, lambda *_: may_step.acquire())
    stream = llm.stream(PROMPT[:5], ck.greedy(100))
    next(stream)
    (loop,) = llm.client.loops
    pause, was_asked_to_pause = loop.pause, threading.Event()

    def pause_and_tell():
        drained = pause()
        was_asked_to_pause.set()
        return drained

    monkeypatch.setattr(loop, "pause", pause_and_tell)
    with ThreadPoolExecutor() as threads:
        update = threads.submit(llm.update_weights, newer)
        try:
            eventually(was_asked_to_pause.is_set)
            yield stream, update, may_step
        finally:
            may_step.release(1000)


def test_each_answer_that_is_held_counts_as_waiting(llm, newer, monkeypatch):
    with update_behind_a_stream(llm, newer, monkeypatch) as (_, _, may_step):
        held = ck.admit(llm.client.input_processor, PROMPT, SamplingParams(n=3, max_tokens=2))
        llm.client.submit([held], lambda *_: None).result()
        may_step.release(2)
        eventually(lambda: llm.client.stats().waiting == 3)


def test_a_running_request_ends_first_and_one_that_is_held_can_be_cancelled(
    llm, newer, monkeypatch
):
    with update_behind_a_stream(llm, newer, monkeypatch) as (stream, update, may_step):
        held = ck.admit(llm.client.input_processor, PROMPT)
        outputs = []
        llm.client.submit([held], lambda *output: outputs.append(output)).result()
        llm.client.cancel(held)
        assert not update.done()
        may_step.release(1000)
        assert update.result() == 1
    assert list(stream)[-1].weight_version == 0
    eventually(lambda: ck.is_idle(llm))
    assert not outputs


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_stalled_replica_refuses_a_change_and_the_other_goes_on(tiny, newer, monkeypatch, sleeps):
    stuck, may_go_on = threading.Event(), threading.Event()

    def stall_once(*_):
        if not stuck.is_set():
            stuck.set()
            may_go_on.wait(30)

    monkeypatch.setattr(lifecycle, "_SECONDS_BETWEEN_STALL_CHECKS", 0.01)
    with ck.small_llm(tiny, data_parallel=2) as llm, ThreadPoolExecutor() as threads:
        ck.before_each_step(monkeypatch, stall_once)
        stalled = threads.submit(answer, llm)
        stuck.wait()
        llm.client.loops[0]._turn_started_at -= LONGEST_STEP_SECONDS
        with pytest.raises(JetllamaError, match="stalled, so nothing was changed"):
            llm.sleep() if sleeps else llm.update_weights(newer)
        served = answer(llm)
        assert not stalled.done()
        may_go_on.set()
        assert stalled.result() == served


def test_an_update_fails_if_the_engine_stops_while_it_waits(llm, newer, monkeypatch):
    with (
        ThreadPoolExecutor() as threads,
        update_behind_a_stream(llm, newer, monkeypatch) as (stream, update, may_step),
    ):
        threads.submit(llm.close)
        eventually(lambda: not llm.client.loops[0].live)
        may_step.release(1000)
        for wait in (update.result, lambda: list(stream)):
            with pytest.raises(JetllamaError, match="has stopped"):
                wait()


@pytest.mark.parametrize("portable", [False, True])
def test_fifty_updates_leak_nothing_and_compile_nothing(tiny, newer, portable):
    arrays, compiles = sharded(arrays_of(newer)), []

    def note(event, *_, **__):
        compiles.extend([event] * ("compile" in event))

    with ck.small_llm(tiny, portable_kernels=portable) as llm:
        llm.update_weights(arrays)
        answer(llm)
        before = live_bytes(), llm.client.stats().programs
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            for _ in range(50):
                llm.update_weights(arrays)
            answer(llm)
            assert not compiles and (live_bytes(), llm.client.stats().programs) == before
            jax.jit(lambda x: x + 1)(0)
            assert compiles
        finally:
            jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("offload_weights", [False, True])
def test_sleep_frees_the_cache_and_refuses_every_other_call(tiny, adapters, offload_weights):
    flags = {"lora": {"a": adapters["all"]}, "draft_checkpoint_path": tiny, "tensor_parallel": 2}
    with ck.small_llm(tiny, **flags) as llm:
        expected, awake = answer(llm, lora="a"), live_bytes()
        llm.sleep(offload_weights=offload_weights)
        freed = llm.layout.cache_bytes + llm.layout.weight_bytes * offload_weights
        assert awake - live_bytes() >= 2 * freed
        for call in (
            lambda: answer(llm),
            lambda: llm.stream("Hi"),
            lambda: llm.update_weights(tiny),
            lambda: llm.load_lora("b", adapters["qv"]),
            lambda: llm.unload_lora("a"),
            llm.warm_up,
            llm.sleep,
        ):
            with pytest.raises(JetllamaError, match="asleep; call wake_up"):
                call()
        llm.wake_up()
        assert answer(llm, lora="a") == expected


def test_an_adapter_is_loaded_and_replaced_from_arrays(tiny, adapters):
    def factors(kind):
        return load_file(adapters[kind] / "adapter_model.safetensors")

    with ck.small_llm(tiny, lora={kind: adapters[kind] for kind in ("all", "one layer")}) as llm:
        for kind, alpha, form in (("all", 24, sharded), ("one layer", 80, dict)):
            llm.update_lora("actor", form(factors(kind)), alpha=alpha)
            assert answer(llm, lora="actor") == answer(llm, lora=kind)
        llm.update_lora("mixed ranks", factors("patterns"), alpha=16)
        with pytest.raises(ConfigError, match="not finite"):
            llm.update_lora("actor", {k: v * np.nan for k, v in factors("all").items()}, alpha=1)
        with pytest.raises(ConfigError, match="`alpha`"):
            llm.update_lora("actor", factors("all"))
        assert answer(llm, lora="actor") == answer(llm, lora="one layer")


def test_the_async_api_has_all_three(tiny, newer):
    async def run():
        async with AsyncLLM(tiny, dtype="float32", **ck.SMALL) as llm:
            await llm.sleep()
            with pytest.raises(JetllamaError, match="asleep"):
                await llm.generate(PROMPT, PARAMS)
            await llm.wake_up()
            await llm.update_weights(arrays_of(newer))
            return (await llm.generate(PROMPT, PARAMS))[0].outputs[0]

    assert asyncio.run(run()) == fresh_answer(newer)
