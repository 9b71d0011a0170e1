"""Attention for the sequences that add several tokens, a tile of queries at a time.

Axes: Q queries in a tile, G query heads for each KV head, and N tokens in a block.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.batch import Batch
from jetllama.kernels.portable.blocks import PagedAttention, SoftmaxState
from jetllama.kernels.portable.work import WorkList
from jetllama.util.arrays import ceil_div

_QUERY_TILE = 128


def _join_pages(array: jax.Array) -> jax.Array:
    """[pages, K, page_size, ...] -> [K, N, ...]"""
    return lax.collapse(array.swapaxes(0, 1), 1, 3)


def _attend_tile(
    q: jax.Array,
    positions: jax.Array,
    last: jax.Array,
    sequence: jax.Array,
    attention: PagedAttention,
) -> jax.Array:
    """q is [K, G, Q, D]. Its `positions` [Q] ascend, and then are -1 for any padding.

    Each query sees as far as its entry in `last`.
    """

    def multiply(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum(
            subscripts,
            left.astype(q.dtype),
            right.astype(q.dtype),
            precision=attention.precision,
            preferred_element_type=jnp.float32,
        )

    def add_block(block: jax.Array, state: SoftmaxState) -> SoftmaxState:
        contents, slots = attention.read_block(sequence, positions[0], block)
        keys, values, key_scales, value_scales = jax.tree.map(_join_pages, contents)
        visible = attention.sees(positions[:, None], slots.reshape(-1), last[:, None])  # [Q, N]
        products = multiply("kgqd,knd->kgqn", q, keys)
        if key_scales is not None:
            products *= key_scales[:, None, None]
            values *= value_scales[..., None]
        scores = attention.scores(products, visible)
        peak = jnp.maximum(state.peak, scores.max(-1))
        weights = jnp.exp(scores - peak[..., None])
        # A stale NaN would survive a weight of zero.
        values = jnp.where(visible.any(0)[:, None], values, 0)
        return state.add(peak, weights.sum(-1), multiply("kgqn,knd->kgqd", weights, values))

    blocks = attention.block_count(positions[0], last.max())
    state: SoftmaxState = lax.fori_loop(0, blocks, add_block, SoftmaxState.empty(q.shape))
    return state.result(attention.sinks).astype(q.dtype)


def attend(
    q: jax.Array, out: jax.Array, batch: Batch, attention: PagedAttention, ahead: jax.Array | None
) -> jax.Array:
    """Fills in those sequences' rows of `out`. Both q and `out` are [T, K, G, D]."""
    size = len(q)
    tile = min(size, _QUERY_TILE)
    counts, positions = jnp.diff(batch.starts), batch.positions
    work = WorkList(jnp.where(counts > 1, ceil_div(counts, tile), 0))

    def attend_item(item: jax.Array, out: jax.Array) -> jax.Array:
        sequence, index = work.locate(item)
        rows = batch.starts[sequence] + index * tile + jnp.arange(tile)
        rows = jnp.where(rows < batch.starts[sequence + 1], rows, size)
        tile_positions = jnp.where(rows < size, positions[rows], -1)
        last = tile_positions + (0 if ahead is None else jnp.where(rows < size, ahead[rows], 0))
        queries = jnp.moveaxis(q[rows], 0, 2)
        result = _attend_tile(queries, tile_positions, last, sequence, attention)
        return out.at[rows].set(jnp.moveaxis(result, 2, 0), mode="drop")

    return jnp.asarray(lax.fori_loop(0, work.total, attend_item, out))
