"""Matmul on quantized weights, which are never stored dequantized."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jetllama.kernels.gpu.matmul_kernel import partial_sums
from jetllama.kernels.gpu.matmul_tiling import choose_tiling, tile_rows
from jetllama.kernels.gpu.packing import GpuWeight, dequantize_rows
from jetllama.util.arrays import ceil_div, pad_to


# Under `jit`, layers of one shape share a single trace and lowering of the kernel.
@partial(jax.jit, static_argnames=("out_dtype", "interpret"))
def matmul(x: jax.Array, weight: GpuWeight, out_dtype: Any, *, interpret: Any) -> jax.Array:
    """x [T, in] times the weight's transpose: [T, out]."""
    rows = tile_rows(len(x))
    row_tiles = ceil_div(len(x), rows)
    tiling = choose_tiling(weight, rows, row_tiles)
    padded = pad_to(x, row_tiles * rows, weight.steps * weight.depth)
    sums = partial_sums(
        padded, weight, None, tiling, out_dtype, name="quantized_matmul", interpret=interpret
    )
    return sums[:, : len(x), : weight.channels].sum(axis=0, dtype=jnp.float32).astype(out_dtype)


def lookup(weight: GpuWeight, ids: jax.Array, dtype: Any) -> jax.Array:
    """The rows `ids` of a packed matrix, in plain XLA, so that a tied embedding is stored once."""
    return dequantize_rows(weight, ids).astype(dtype)
