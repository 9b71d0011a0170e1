"""The byte counter on programs whose traffic is known, and the portable backend's budgets."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.gpu import traffic
from benchmarks.gpu.arithmetic import UnknownValueError
from benchmarks.gpu.launches import CacheUse
from jetllama.analysis.chips import h100_devices
from jetllama.api.config import EngineConfig
from jetllama.engine.layout import Layout, nbytes
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.models.presets import find_preset
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import FP8_BLOCKS, INT4_BLOCKWISE, INT8_BLOCKWISE

pytestmark = pytest.mark.optimized
ROW = 4 << 16  # The bytes of one row of TABLE.
TABLE = jax.ShapeDtypeStruct((64, 1 << 16), np.float32)


@pytest.fixture(scope="module")
def h100():
    pytest.importorskip("jax_plugins.xla_cuda13")
    return h100_devices(1)[0]


def total(tallies):
    result = traffic.Tally()
    for tally in tallies.values():
        result.add(tally)
    return result


def compile_for(device, function, *arguments, donate=()):
    sharding = NamedSharding(Mesh([device], ("card",)), PartitionSpec())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), arguments
    )
    return jax.jit(function, donate_argnums=donate).lower(*shapes).compile().as_text()


def count(text, **inputs):
    return total(traffic.count_program(text, inputs, CacheUse(0, 0)))


def rows_moved(tally):
    return round(tally.read / ROW, 2), round(tally.written / ROW, 2)


def test_a_gather_reads_only_the_rows_that_it_takes(h100):
    text = compile_for(h100, lambda table, ids: 2 * table[ids], TABLE, np.zeros(3, np.int32))
    assert rows_moved(count(text)) == (3, 3)


def test_an_update_is_cheap_only_in_place(h100):
    def update(table, ids):
        return table.at[ids].set(1.0)

    ids = np.zeros(3, np.int32)
    assert rows_moved(count(compile_for(h100, update, TABLE, ids, donate=0))) == (0, 3)
    assert rows_moved(count(compile_for(h100, update, TABLE, ids))) == (64, 67)


def test_a_loop_is_charged_for_as_many_trips_as_its_inputs_ask(h100):
    def repeat(table, counts):
        trips = jnp.cumsum(counts)[counts[0]] // 2
        return lax.fori_loop(0, trips, lambda _, table: jnp.sin(table), table)

    text = compile_for(h100, repeat, TABLE, np.zeros(40, np.int32), donate=0)
    for first, trips in ((0, 0), (3, 4), (35, 332)):
        counts = np.array([first, *range(1, 40)], np.int32)
        assert rows_moved(count(text, counts=counts)) == pytest.approx((64 * trips,) * 2, abs=0.1)
    with pytest.raises(UnknownValueError, match="depends on counts"):
        count(text)


def test_only_the_branch_that_is_taken_is_charged(h100):
    def choose(table, flags):
        return lax.cond(flags.sum() > 0, lambda: table[flags].max(0), lambda: table[flags[0]])

    text = compile_for(h100, choose, TABLE, np.zeros(4, np.int32))
    taken, skipped = (count(text, flags=np.full(4, flag, np.int32)) for flag in (1, 0))
    assert (rows_moved(taken), rows_moved(skipped)) == ((4, 1), (1, 1))


# The weight is as large as the cache, so its size alone cannot tell the two apart.
MOSAIC_CALLS = """HloModule step

ENTRY %main (kv_cache_0__values: s8[100,80], weight: s8[100,80], new: s8[50]) -> s8[30] {
  %kv_cache_0__values.1 = s8[100,80]{1,0} parameter(0)
  %weight.1 = s8[100,80]{1,0} parameter(1)
  %new.1 = s8[50]{0} parameter(2)
  %write = (s8[7]{0}, s8[100,80]{1,0}) custom-call(%new.1, %kv_cache_0__values.1), \
custom_call_target="mosaic_gpu_v2", output_to_operand_aliasing={{1}: (1, {})}
  %written = s8[100,80]{1,0} get-tuple-element(%write), index=1
  %flat = s8[8000]{0} bitcast(%written)
  ROOT %attend = s8[30]{0} custom-call(%flat, %weight.1), custom_call_target="mosaic_gpu_v2"
}
"""


def test_a_mosaic_kernel_is_charged_for_its_share_of_the_cache():
    tallies = traffic.count_program(MOSAIC_CALLS, {}, CacheUse(read=0.25, written=0.01))
    assert tallies == {
        "write (s8[7], s8[100,80])": traffic.Tally(1, read=50, written=7 + 80),
        "attend s8[30]": traffic.Tally(1, read=2000 + 8000, written=30),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kv_heads", [8, 32])
def test_a_portable_layer_moves_little_more_than_its_floor(h100, kv_heads):
    """The int8 step has the lowest floor, and the lengths are as uneven as they can be."""
    config = EngineConfig(
        batch_size=64, max_cache_length=8192, portable_kernels=True, **traffic.STEPS["int8"]
    )
    model = replace(find_preset("llama-3", "8b"), layers=1, vocab=256, kv_heads=kv_heads)
    layout, lengths = Layout.of(config, model, None, [h100]), [8192] * 7 + [128] * 57
    moved = total(traffic.count_forward(layout, lengths)).moved
    assert 1 < moved / traffic.floor_bytes(layout, lengths) < 1.8


@pytest.mark.slow
def test_the_int8_step_on_the_gpus_kernels_moves_little_more_than_its_floor(h100):
    """Of the three steps, it has the lowest floor and so the least to spare."""
    config = EngineConfig(batch_size=64, max_cache_length=2048, **traffic.STEPS["int8"])
    step = traffic.count_step(config, find_preset("llama-3", "8b"), [1024] * 64, compiled_layers=2)
    assert step.backend == "gpu" and 1 < step.moved / step.floor < 1.15


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA stores the dequantized weight")
@pytest.mark.parametrize(
    "scheme", [INT4_BLOCKWISE, INT8_BLOCKWISE, FP8_BLOCKS], ids=lambda scheme: scheme.name
)
def test_a_portable_matmul_stores_no_dequantized_weight(h100, scheme):
    """XLA cuts these 152 blocks into 16 parts, which it can do only because they are padded."""
    backend = PortableBackend(np.dtype("bfloat16"))
    weight = jax.eval_shape(backend.pack, abstract_quantized((896, 4864), scheme))
    x = jax.ShapeDtypeStruct((8, 4864), backend.dtype)
    assert 1 < count(compile_for(h100, backend.matmul, x, weight)).moved / nbytes(weight) < 1.8
