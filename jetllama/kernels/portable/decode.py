"""Attention for the sequences that add one token, over a flat list of (sequence, block) items.

Axes: W items in one pass of the loop, P pages in a block, G query heads for each KV head, and
N tokens in a page.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.portable.blocks import PagedAttention, SoftmaxState
from jetllama.kernels.portable.work import WorkList
from jetllama.util.arrays import ceil_div

_ITEMS_PER_SEQUENCE = 2
_MIN_ITEMS = 8


def _sum_each(arrays: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    """One reduction with a result for each array, which stands in for a matmul with the cache.

    XLA stores what it gathers for a matmul. It gathers inside a reduction of up to four results,
    which then reads the pages once and writes no copy of them.
    """
    zeros = [jnp.float32(0)] * len(arrays)
    return list(lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), axes))


def _products_with_keys(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """[G, W, K, D] and [W, P, K, N, D] -> [G, W, P, K, N]"""
    return jnp.stack(_sum_each([head[:, None, :, None] * keys for head in queries], (4,)))


def _weighted_values(weights: jax.Array, values: jax.Array) -> jax.Array:
    """[G, W, P, K, N] and [W, P, K, N, D] -> [G, W, K, D]"""
    if len(weights) > 1:
        return jnp.stack(_sum_each([head[..., None] * values for head in weights], (1, 3)))
    # For a reduction with only one result, XLA would store the products transposed.
    halves = [weights[0, ..., None] * half for half in jnp.split(values, 2, axis=-1)]
    return jnp.concatenate(_sum_each(halves, (1, 3)), axis=-1)[None]


def _add_by_sequence(
    state: SoftmaxState, owned: jax.Array, peak: jax.Array, total: jax.Array, out: jax.Array
) -> SoftmaxState:
    """Adds each item's sums to its sequence's. `owned` is [S, W].

    A scatter would add in another order on each run on a GPU, so this is a matmul. That would
    spread one sequence's NaN to all the others, so a NaN travels in the total instead.
    """
    finite = jnp.isfinite(out)
    total = jnp.where(finite.all(-1), total, jnp.nan)
    total = jnp.where(owned[..., None], total[:, None], 0).sum(2)
    out = jnp.einsum(
        "sw,gwkd->gskd",
        owned.astype(jnp.float32),
        jnp.where(finite, out, 0),
        precision=lax.Precision.HIGHEST,
    )
    return state.add(peak, total, out)


def attend(q: jax.Array, positions: jax.Array, attention: PagedAttention) -> jax.Array:
    """q [S, K, G, D] has one query for each sequence. One at position -1 gives zeros."""
    sequences = len(q)
    queries = jnp.moveaxis(q, 2, 0)  # [G, S, K, D]
    work = WorkList(jnp.where(positions >= 0, attention.block_count(positions, positions), 0))
    most_items = sequences * ceil_div(attention.table.shape[1], attention.block_pages)
    width = min(max(_ITEMS_PER_SEQUENCE * sequences, _MIN_ITEMS), most_items)

    def add_items(index: jax.Array, state: SoftmaxState) -> SoftmaxState:
        # The last pass is filled up with its last item, which then sees nothing.
        items = index * width + jnp.arange(width)
        owners, blocks = work.locate(jnp.minimum(items, work.total - 1))
        cached, slots = attention.read_block(owners, positions[owners], blocks)
        seeing = jnp.where(items < work.total, positions[owners], -1)
        visible = attention.sees(seeing[:, None, None], slots)[:, :, None]  # [W, P, 1, N]

        keys = cached.keys.astype(jnp.float32)
        products = _products_with_keys(queries[:, owners].astype(jnp.float32), keys)
        if cached.key_scales is not None:
            products *= cached.key_scales
        scores = attention.scores(products, visible)  # [G, W, P, K, N]

        owned = jnp.arange(sequences)[:, None] == owners
        item_peaks = scores.max((2, 4))
        peak = jnp.where(owned[..., None], item_peaks[:, None], -jnp.inf).max(2)  # [G, S, K]
        peak = jnp.maximum(state.peak, peak)
        weights = jnp.exp(scores - peak[:, owners, None, :, None])
        total = weights.sum((2, 4))

        # A stale NaN would survive a weight of zero.
        values = cached.values.astype(jnp.float32)
        if cached.value_scales is None:
            values = jnp.where(visible[..., None], values, 0)
        else:
            weights *= jnp.where(visible, cached.value_scales, 0)
        return _add_by_sequence(state, owned, peak, total, _weighted_values(weights, values))

    passes = ceil_div(work.total, width)
    state: SoftmaxState = lax.fori_loop(0, passes, add_items, SoftmaxState.empty(queries.shape))
    sinks = None if attention.sinks is None else jnp.moveaxis(attention.sinks, 0, 2)
    return jnp.moveaxis(state.result(sinks), 0, 2).astype(q.dtype)
