"""The blockwise matmul's numbers, in Pallas's TPU interpreter."""

import numpy as np
import pytest
from hypothesis import given, settings
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.backend import Backend
from jetllama.kernels.tpu.backend import TpuBackend
from tests.compiling import quick_jit
from tests.kernels import cases

pytestmark = pytest.mark.slow
F32 = np.dtype("float32")
# Fresh memory is NaN, a DMA lands only when it is waited for, and a stray index raises.
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", dma_execution_mode="on_wait")


@settings(max_examples=12)
@given(cases.matmuls(schemes=("int8_blockwise", "int4_blockwise")))
def test_blockwise_matmul_matches_portable(case):
    dtype, x, weight = case
    backend = TpuBackend(dtype, STRICT)
    ours = quick_jit(backend.matmul)(x.astype(dtype), backend.pack(weight))
    expected = quick_jit(Backend(F32).matmul)(x, weight)
    assert cases.relative_error(ours, expected) < cases.tolerance(dtype)
