"""The blockwise matmul's results, in Pallas's TPU interpreter."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from tests.kernels import cases

pytestmark = pytest.mark.slow
F32, BF16 = np.dtype("float32"), np.dtype("bfloat16")
INT8, INT4 = "int8_blockwise", "int4_blockwise"


def error_of(x, weight, dtype, *, precise=False, cores=1):
    """The relative error against the portable backend in float32. x must be exact in `dtype`."""
    # Fresh memory is NaN, a DMA lands only when it is waited for, and a stray index raises.
    strict = pltpu.InterpretParams(
        uninitialized_memory="nan", dma_execution_mode="on_wait", num_cores_or_threads=cores
    )
    backend = TpuBackend(dtype, strict)
    ours = jax.jit(partial(backend.matmul, precise=precise))(x.astype(dtype), backend.pack(weight))
    assert ours.dtype == (F32 if precise else dtype)
    return cases.relative_error(ours, jax.jit(PortableBackend(F32).matmul)(x, weight))


def random_operands(scheme, rows, columns, channels):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)).astype(BF16).astype(F32)
    return x, quantize(rng.standard_normal((channels, columns), F32), STORED_SCHEMES[scheme])


@settings(max_examples=12)
@given(cases.matmuls(schemes=(INT8, INT4), dtypes=cases.TPU_DTYPES))
def test_blockwise_matmul_matches_portable(case):
    dtype, x, weight = case
    assert error_of(x, weight, dtype) < cases.tolerance(dtype)


@pytest.mark.parametrize("scheme", [INT8, INT4])
def test_few_rows_lose_nothing_to_bfloat16_even_beside_an_outlier(scheme):
    """With few rows the weights are never rounded, and the int4 levels' bias has to cancel."""
    x, weight = random_operands(scheme, rows=8, columns=2048, channels=300)
    x[:, 77] *= 1024
    assert error_of(x, weight, BF16, precise=True) < cases.tolerance(F32)


@pytest.mark.parametrize(
    ("scheme", "dtype", "shape", "cores"),
    [
        pytest.param(INT4, BF16, (530, 512, 40), 1, id="two row tiles"),
        pytest.param(INT8, F32, (400, 512, 2100), 1, id="the last channel tile overhangs"),
        pytest.param(INT4, BF16, (3, 768, 700), 2, id="two cores"),
        pytest.param(INT4, F32, (24, 256, 100), 2, id="one core has nothing to do"),
    ],
)
def test_every_tile_is_multiplied_once(scheme, dtype, shape, cores):
    x, weight = random_operands(scheme, *shape)
    assert error_of(x, weight, dtype, cores=cores) < cases.tolerance(dtype)
