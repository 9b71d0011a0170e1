"""The grouped matmul of a mixture of experts, in plain XLA.

It does not use `lax.ragged_dot`. For a GPU, XLA expands that to a masked matmul of every row with
every expert, which also reads the experts that no row has chosen.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.portable.operations import matmul
from jetllama.kernels.portable.work import WorkList
from jetllama.quantization.array import Matrix
from jetllama.util.arrays import ceil_div, round_up

# Each tile of rows reads its expert again, so a tile has room for several times an even share.
_SHARES_PER_TILE = 4
_MIN_TILE = 64
_MAX_TILE = 256  # From about here on, multiplying takes an accelerator longer than reading.


def grouped_matmul(
    x: jax.Array, weights: Matrix, experts: jax.Array, precision: lax.Precision | None
) -> jax.Array:
    """Sorts the rows by expert, and multiplies a tile of one expert's rows at a time.

    `weights` are as `operations.split_experts` gives them.
    """
    count, channels, _ = jax.tree.leaves(weights)[0].shape
    size = len(x)
    roomy = round_up(ceil_div(_SHARES_PER_TILE * size, count), _MIN_TILE)
    tile = min(size, roomy, _MAX_TILE)
    order = jnp.argsort(jnp.where(experts == NO_EXPERT, count, experts))
    group_sizes = jnp.sum(jnp.arange(count)[:, None] == experts, axis=1)
    ends = jnp.cumsum(group_sizes)
    work = WorkList(ceil_div(group_sizes, tile))

    def multiply_tile(item: jax.Array, out: jax.Array) -> jax.Array:
        expert, index = work.locate(item)
        ranks = ends[expert] - group_sizes[expert] + index * tile + jnp.arange(tile)
        rows = jnp.where(ranks < ends[expert], order[ranks], size)
        weight = jax.tree.map(lambda leaf: jnp.asarray(leaf)[expert], weights)
        product = matmul(jnp.asarray(x)[rows], weight, True, precision)
        return out.at[rows].set(product, mode="drop")

    # In float32, since XLA's CPU compiler converts a whole array of 16-bit floats to change a part.
    zeros = jnp.zeros((size, channels), jnp.float32)
    return jnp.asarray(lax.fori_loop(0, work.total, multiply_tile, zeros), x.dtype)
