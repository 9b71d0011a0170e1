"""The grouped matmul of a mixture of experts: each row is multiplied by its own expert's weight.

XLA sorts the rows by expert, and pads each expert's rows to whole tiles, so that a tile has one
expert. The grid has room for the most tiles that any routing could need. A thread block whose tile
is not in use reads and writes nothing.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.gpu.matmul_kernel import partial_sums
from jetllama.kernels.gpu.matmul_tiling import MAX_ROWS, choose_tiling, tile_rows
from jetllama.kernels.gpu.packing import GpuWeight
from jetllama.util.arrays import ceil_div, pad_to


def _sort_into_tiles(experts: jax.Array, count: int, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each row's sorted index, and each tile's expert, for tiles of `rows` rows.

    A row with NO_EXPERT gets an index past the end, and a tile that is not in use gets NO_EXPERT.
    """
    max_tiles = (len(experts) + min(len(experts), count) * (rows - 1)) // rows
    chosen = experts[:, None] == jnp.arange(count)
    tiles_each = ceil_div(chosen.sum(axis=0), rows)
    ends = jnp.cumsum(tiles_each)
    indices = (ends - tiles_each) * rows + jnp.cumsum(chosen, axis=0) - 1
    destinations = jnp.where(chosen, indices, max_tiles * rows).min(axis=1)
    tile_experts = (jnp.arange(max_tiles)[:, None] >= ends).sum(axis=1)
    return destinations, jnp.where(tile_experts < count, tile_experts, NO_EXPERT)


# Under `jit`, layers of one shape share a single trace and lowering of the kernel.
@partial(jax.jit, static_argnames="interpret")
def matmul(x: jax.Array, weights: GpuWeight, experts: jax.Array, *, interpret: Any) -> jax.Array:
    """Implements `Backend.grouped_matmul`."""
    # A tile holds twice an expert's average rows, so few experts need two and are read twice.
    own_rows = ceil_div(len(x), weights.devices)
    rows = tile_rows(min(ceil_div(2 * own_rows, weights.count), len(x), MAX_ROWS))
    likely_tiles = max(min(own_rows, weights.count), ceil_div(own_rows, rows))
    tiling = choose_tiling(weights, rows, likely_tiles)

    destinations, tile_experts = _sort_into_tiles(experts, weights.count, rows)
    sources = jnp.zeros(len(tile_experts) * rows, jnp.int32)
    sources = sources.at[destinations].set(jnp.arange(len(x)), mode="drop")
    sorted_x = pad_to(x, len(x), weights.steps * weights.depth)[sources]
    sums = partial_sums(
        sorted_x, weights, tile_experts, tiling, x.dtype, name="grouped_matmul", interpret=interpret
    )
    own_sums = sums.at[:, destinations].get(mode="fill", fill_value=0)
    return own_sums[:, :, : weights.channels].sum(axis=0, dtype=jnp.float32).astype(x.dtype)
