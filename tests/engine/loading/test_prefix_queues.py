"""The prompts that JetStream queues outside the cache: where they lie, and what they cost."""

import time
from dataclasses import replace

import jax
import numpy as np
import pytest

from jetllama import ConfigError, EngineConfig
from jetllama.engine.jetstream_engine.importing import import_jetstream
from jetllama.engine.layout import nbytes
from jetllama.engine.loading import memory
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.loading.prefix_queues import Role
from tests import checkpoints as ck
from tests.processes import eventually

BIG = EngineConfig(
    model="llama-3", size="8b", random_weights=True, batch_size=128, max_cache_length=2048
)
# The 8B model and its KV cache fit four such devices, but not with the queue too.
DEVICE_MEMORY = 16 << 30


def planner(role):
    return ModelLoader.open(BIG).planner(jax.devices("cpu")[:4], role)


def test_the_plan_counts_a_full_queue_and_every_remedy_allows_for_it():
    layout = planner(Role.GENERATE)(BIG)
    assert layout.prefix_bytes == (128 // 3 + 2) * layout.cache_bytes // 128
    assert memory.fit(BIG, planner(Role.INTERLEAVED), DEVICE_MEMORY, whole=True).has_full_cache
    with pytest.raises(ConfigError, match=r"44 prompts queued by JetStream 2\.75 GiB"):
        memory.fit(BIG, planner(Role.GENERATE), DEVICE_MEMORY, whole=True)
    smaller, _, shorter = memory.remedies(BIG, planner(Role.GENERATE), DEVICE_MEMORY)
    for remedy in (smaller, shorter):
        name, value = remedy.removeprefix("--").split("=")
        assert memory.fits_full_batch(
            planner(Role.GENERATE)(replace(BIG, **{name: int(value)})), DEVICE_MEMORY
        )


def engine_on(folder, devices, **flags):
    from jetllama.engine.jetstream_engine import JetStreamEngine

    config = ck.small_config(folder, tensor_parallel=len(devices), **flags)
    return JetStreamEngine.create(config, devices)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.2.2", "later"])
def test_a_moved_prefix_is_split_over_the_generate_devices_as_planned(tiny, version):
    prefill, generate = engine_on(tiny, jax.devices()[:1]), engine_on(tiny, jax.devices()[1:3])
    ids = ck.random_ids(200)
    result = prefill.prefill(padded_tokens=np.array(ids), true_length=len(ids))
    moved = jax.device_put(
        result if version == "0.2.2" else result[0], generate.get_prefix_destination_sharding()
    )
    kv_cache = (moved[0] if version == "0.2.2" else moved).kv_cache
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(kv_cache))
    assert (
        held
        == nbytes(kv_cache) / 2
        == generate.layout.prefix_bytes / generate.layout.queued_prefixes
    )
    _, tokens = generate.generate(None, generate.insert(moved, generate.init_decode_state(), 0))
    expected = ck.oracle_greedy(tiny, ids, 2)[0 if version == "0.2.2" else 1]
    assert tokens.convert_to_numpy().data[0, 0] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("split", "slots"), [(False, 9), (True, 9), (True, 2)])
def test_a_burst_fills_jetstreams_queues_as_far_as_planned(tiny, monkeypatch, split, slots):
    """The first insert is held up, so that everything behind it waits."""
    from jetllama.server.grpc.orchestrator import JetStreamClient

    generate = engine_on(tiny, jax.devices()[:1], batch_size=slots)
    prefill = engine_on(tiny, jax.devices()[1:2]) if split else generate
    made, released = [], []
    real_prefill, real_insert = prefill.prefill, generate.insert

    def counted_prefill(**arguments):
        result = real_prefill(**arguments)
        made.append(result)
        return result

    def held_insert(*arguments, **options):
        eventually(lambda: released, 300)
        return real_insert(*arguments, **options)

    monkeypatch.setattr(prefill, "prefill", counted_prefill)
    monkeypatch.setattr(generate, "insert", held_insert)
    planned = Role.INTERLEAVED.queued_prefixes(slots)
    if split:  # The prefix that is being moved is counted on both sides.
        planned = Role.PREFILL.queued_prefixes(slots) + Role.GENERATE.queued_prefixes(slots) - 1
    driver = JetStreamClient(prefill, generate, max_queue=32)
    try:
        for _ in range(20):
            request = import_jetstream("core.orchestrator").ActiveRequest(
                max_tokens=2, return_channel=None, prefill_content=[5, 6]
            )
            driver._driver.place_request_on_prefill_queue(request)
        eventually(lambda: len(made) >= planned, 120)
        time.sleep(1)  # Long enough for many more, if anything had room for them.
        assert len(made) == planned
    finally:
        released.append(True)
        driver.close()
