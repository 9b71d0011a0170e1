"""Paged attention in plain XLA."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.portable import decode, prefill
from jetllama.kernels.portable.blocks import PagedAttention
from jetllama.kernels.portable.pages import PORTABLE_LAYOUT, PageLayout
from jetllama.quantization.vectors import quantize_vectors


def write(kv: jax.Array, pages: Pages, batch: Batch) -> Pages:
    """Caches kv [T, K, 2, D] in pages of the portable layout."""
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


def attend(
    q: jax.Array,
    pages: Pages,
    batch: Batch,
    precision: lax.Precision | None,
    window: int | None = None,
    softcap: float | None = None,
    *,
    chunk: int | None = None,
    sinks: jax.Array | None = None,
    ahead: jax.Array | None = None,
    layout: PageLayout = PORTABLE_LAYOUT,
) -> jax.Array:
    """Attends q [T, H, D], after RoPE, to pages that already hold this step's keys and values."""
    size, _, head_dim = q.shape
    kv_heads = pages.values.shape[1]
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1, 1)
    attention = PagedAttention(
        pages, batch.table, layout, head_dim, precision, window, softcap, chunk, sinks
    )
    grouped = q.reshape(size, kv_heads, -1, head_dim)
    decoding = jnp.diff(batch.starts) == 1
    positions = jnp.where(decoding, batch.lengths - 1, -1)
    decoded = decode.attend(grouped[batch.starts[:-1]], positions, attention)
    out = jnp.where(batch.live[:, None, None, None], decoded[batch.sequence_ids], 0)
    if size > 1:
        out = prefill.attend(grouped, out, batch, attention, ahead)
    return out.reshape(q.shape)


def attend_uncached(qkv: jax.Array, precision: lax.Precision | None) -> jax.Array:
    """Takes one head at a time, since the scores of thousands of rows are large."""
    multiply = partial(jnp.matmul, precision=precision, preferred_element_type=jnp.float32)

    def attend_head(head: list[jax.Array]) -> jax.Array:
        q, k, v = head
        weights = jax.nn.softmax(multiply(q, k.T) * q.shape[1] ** -0.5)
        return multiply(weights.astype(v.dtype), v).astype(v.dtype)

    return jnp.swapaxes(lax.map(attend_head, jnp.split(qkv.swapaxes(0, 1), 3)), 0, 1)
