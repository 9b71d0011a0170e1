"""Paged attention in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.portable.pages import PORTABLE_LAYOUT, PageLayout
from jetllama.quantization.vectors import quantize_vectors
from jetllama.util.arrays import ceil_div

_QUERY_TILE = 128
_PAGES_PER_BLOCK = 8
_SoftmaxState = tuple[jax.Array, jax.Array, jax.Array]


def write(kv: jax.Array, pages: Pages, batch: Batch) -> Pages:  # kv: [T, K, 2, D]
    count, kv_heads, _, size, _ = pages.values.shape
    page = jnp.where(batch.live, batch.table[batch.sequence_ids, batch.positions // size], count)
    # With every leading axis indexed, XLA scatters in place and does not transpose the cache.
    slot = batch.positions % size
    index = page[:, None, None], jnp.arange(kv_heads)[:, None], jnp.arange(2), slot[:, None, None]
    if pages.scales is None:
        return Pages(pages.values.at[index].set(kv.view(pages.values.dtype), mode="drop"), None)
    values, scales = quantize_vectors(kv)
    return Pages(
        pages.values.at[index].set(values, mode="drop"),
        pages.scales.at[index].set(scales, mode="drop"),
    )


def _read(pages: Pages, ids: jax.Array, head_dim: int, layout: PageLayout) -> jax.Array:
    """ids [B, n] -> [B, K, tokens, 2, D]"""
    keys, values, key_scales, value_scales = layout.read(pages, ids, head_dim)
    kv = jnp.stack([keys, values], axis=-2).astype(jnp.float32)
    if key_scales is not None and value_scales is not None:
        kv *= jnp.stack([key_scales, value_scales], axis=-1)[..., None]
    return lax.collapse(kv.swapaxes(1, 2), 2, 4)


def _online_softmax(
    q: jax.Array,  # [B, Q, K, group, D]
    positions: jax.Array,  # [B, Q]; -1 for padding, which attends to nothing
    table: jax.Array,  # [B, pages]
    pages: Pages,
    precision: lax.Precision | None,
    window: int | None,
    softcap: float | None,
    layout: PageLayout,
) -> jax.Array:
    """Attends a block of pages at a time. Each of the B rows starts at its own window's start."""
    page_size = layout.page_size(pages)
    block = _PAGES_PER_BLOCK * page_size
    window_start = (
        jnp.zeros_like(positions) if window is None else jnp.maximum(positions - window + 1, 0)
    )
    first_page = window_start[:, :1] // page_size  # [B, 1]. A row's first query is its earliest.
    block_count = (positions - first_page * page_size).max() // block + 1

    def add_block(index: jax.Array, state: _SoftmaxState) -> _SoftmaxState:
        row_max, row_sum, out = state
        page = first_page + index * _PAGES_PER_BLOCK
        ids = jnp.take_along_axis(table, page + jnp.arange(_PAGES_PER_BLOCK), 1, mode="clip")
        slots = (page * page_size + jnp.arange(block))[:, None]  # [B, 1, block]
        visible = (window_start[..., None] <= slots) & (slots <= positions[..., None])
        # A stale NaN would survive a weight of zero.
        kv = jnp.where(
            visible.any(1)[:, None, :, None, None], _read(pages, ids, q.shape[-1], layout), 0
        )
        scores = jnp.einsum("bqkgd,bktd->bqkgt", q, kv[..., 0, :], precision=precision)
        if softcap is not None:
            scores = softcap * jnp.tanh(scores / softcap)
        scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        block_out = jnp.einsum("bqkgt,bktd->bqkgd", weights, kv[..., 1, :], precision=precision)
        return (
            new_max,
            row_sum * rescale + weights.sum(-1, keepdims=True),
            out * rescale + block_out,
        )

    zeros = jnp.zeros_like(q[..., :1])
    start = zeros - 1e30, zeros, jnp.zeros_like(q)
    _, row_sum, out = lax.fori_loop(0, block_count, add_block, start)
    return jnp.asarray(out / jnp.maximum(row_sum, 1e-30))


def attend(
    q: jax.Array,
    pages: Pages,
    batch: Batch,
    precision: lax.Precision | None,
    window: int | None = None,
    softcap: float | None = None,
    *,
    layout: PageLayout = PORTABLE_LAYOUT,
) -> jax.Array:
    """Attends for all one-token sequences as one batch, and for longer ones a tile at a time."""
    size, _, head_dim = q.shape
    grouped = q.astype(jnp.float32).reshape(size, pages.values.shape[1], -1, head_dim)
    grouped *= head_dim**-0.5
    counts, positions = jnp.diff(batch.starts), batch.positions

    def attend_rows(out: jax.Array, sequences: jax.Array, rows: jax.Array) -> jax.Array:
        row_positions = jnp.where(rows < size, positions[rows], -1)
        table = batch.table[sequences]
        result = _online_softmax(
            grouped[rows], row_positions, table, pages, precision, window, softcap, layout
        )
        return out.at[rows].set(result, mode="drop")

    (singles,) = jnp.nonzero(counts == 1, size=min(size, batch.sequences), fill_value=-1)
    rows = jnp.where(singles >= 0, batch.starts[singles], size)
    out = attend_rows(jnp.zeros_like(grouped), singles, rows[:, None])

    tile = min(size, _QUERY_TILE)
    tiles = jnp.where(counts > 1, ceil_div(counts, tile), 0)
    ends = jnp.cumsum(tiles)

    def attend_tile(index: jax.Array, out: jax.Array) -> jax.Array:
        sequence = jnp.sum(ends <= index)
        rows = batch.starts[sequence] + (index - (ends - tiles)[sequence]) * tile + jnp.arange(tile)
        rows = jnp.where(rows < batch.starts[sequence + 1], rows, size)
        return attend_rows(out, sequence[None], rows[None])

    if size > 1:
        out = lax.fori_loop(0, ends[-1], attend_tile, out)
    return out.reshape(q.shape).astype(q.dtype)
