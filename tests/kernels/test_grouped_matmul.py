"""Each backend's grouped matmul, against NumPy."""

from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.select import select_backend
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from tests.kernels import cases

F32, BF16 = np.dtype("float32"), np.dtype("bfloat16")
COUNT = 5
UNCHOSEN = 3
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", num_cores_or_threads=2)
BACKENDS = {
    "cpu": partial(select_backend, "cpu"),
    "portable": partial(select_backend, "cpu", portable=True),
    "tpu": partial(TpuBackend, interpret=STRICT),
}


@cache
def operands(scheme, dtype, rows, columns, channels):
    """One expert has most of the rows, one has none and holds NaN, and some rows are padding."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)).astype(BF16).astype(F32)
    experts = rng.choice([NO_EXPERT, 0, 1, 2, 4], rows, p=[0.1, 0.1, 0.6, 0.1, 0.1])
    stacked = rng.standard_normal((COUNT * channels, columns), F32).astype(dtype)
    if scheme:
        stacked = quantize(stacked, STORED_SCHEMES[scheme])
    plain = np.asarray(stacked.dequantize() if scheme else stacked, F32).reshape(
        COUNT, channels, -1
    )
    expected = np.stack([plain[expert] @ row for row, expert in zip(x, experts)])
    expected[experts == NO_EXPERT] = 0
    (stacked.scales if scheme else stacked)[UNCHOSEN * channels :][:channels] = np.nan
    return x, stacked, experts.astype(np.int32), expected


def run(backend, x, stacked, experts):
    packed = backend.pack_experts(stacked, COUNT)
    return jax.jit(backend.grouped_matmul)(x.astype(backend.activation_dtype), packed, experts)


@pytest.mark.parametrize("scheme", [None, *STORED_SCHEMES])
@pytest.mark.parametrize("name", BACKENDS)
def test_each_row_is_multiplied_by_its_own_expert(name, scheme):
    x, stacked, experts, expected = operands(scheme, F32, rows=70, columns=100, channels=45)
    ours = run(BACKENDS[name](F32), x, stacked, experts)
    assert cases.relative_error(ours, expected) < cases.tolerance(F32)
    assert not np.asarray(ours)[experts == NO_EXPERT].any()


@pytest.mark.parametrize("scheme", ["int8_per_channel", "int4_blockwise"])
@pytest.mark.parametrize("name", BACKENDS)
def test_several_tiles_each_way_in_bfloat16(name, scheme):
    x, stacked, experts, expected = operands(scheme, BF16, rows=9, columns=1500, channels=1500)
    ours = run(BACKENDS[name](BF16), x, stacked, experts)
    assert cases.relative_error(ours, expected) < cases.tolerance(BF16)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_batch_of_nothing_but_padding_gives_zeros(name):
    x, stacked, experts, _ = operands(None, F32, rows=8, columns=32, channels=8)
    assert not np.asarray(
        run(BACKENDS[name](F32), x, stacked, np.full_like(experts, NO_EXPERT))
    ).any()


def test_on_cpu_a_row_has_exactly_the_result_of_a_plain_matmul():
    backend = BACKENDS["cpu"](BF16)
    x, stacked, experts, _ = operands("int8_per_channel", BF16, rows=70, columns=100, channels=45)
    alone = jax.jit(backend.matmul)(x, backend.pack(stacked[45:90, :]))
    grouped = run(backend, x, stacked, experts)
    np.testing.assert_array_equal(grouped[experts == 1], alone[experts == 1])


@pytest.mark.parametrize("scheme", [None, *STORED_SCHEMES])
def test_the_tpu_kernel_lowers_to_mosaic(scheme):
    """Lowering checks the kernel's blocks and operations. Only libtpu can go on to compile it."""
    x, stacked, experts, _ = operands(scheme, BF16, rows=64, columns=2048, channels=384)
    backend = TpuBackend(BF16)
    lower = jax.export.export(jax.jit(backend.grouped_matmul), platforms=["tpu"])
    chip = jax.sharding.AbstractDevice("TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        exported = lower(x.astype(BF16), backend.pack_experts(stacked, COUNT), experts)
    assert "tpu_custom_call" in exported.mlir_module()
