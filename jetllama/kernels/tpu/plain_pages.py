"""Reads and writes the TPU's pages in plain XLA, in place of a kernel that has failed its test."""

import jax
import jax.numpy as jnp

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.portable.pages import PageContents
from jetllama.quantization.vectors import quantize_vectors
from jetllama.util.arrays import pad_to


class TpuPageLayout:
    """A row is a padded key and then a padded value. Each half of a key is padded on its own."""

    def page_size(self, pages: Pages) -> int:
        return int(pages.values.shape[2])

    def read(self, pages: Pages, ids: jax.Array, head_dim: int) -> PageContents:
        keys, values = jnp.split(pages.values[ids], 2, axis=-1)
        halves = [half[..., : head_dim // 2] for half in jnp.split(keys, 2, axis=-1)]
        keys, values = jnp.concatenate(halves, axis=-1), values[..., :head_dim]
        if pages.scales is None:
            return PageContents(keys, values, None, None)
        scales = pages.scales[ids]
        return PageContents(keys, values, scales[..., 0, :], scales[..., 1, :])


def write(keys: jax.Array, values: jax.Array, pages: Pages, batch: Batch) -> Pages:
    """Caches keys and values [T, K, D]."""
    count, kv_heads, page_size, width = pages.values.shape
    tokens, lanes = len(keys), width // 2
    keys = pad_to(keys.reshape(tokens, kv_heads, 2, -1), tokens, kv_heads, 2, lanes // 2)
    values = pad_to(values, tokens, kv_heads, lanes)
    rows = jnp.stack([keys.reshape(values.shape), values], axis=2)  # [T, K, 2, lanes]
    page = batch.table[batch.sequence_ids, batch.positions // page_size]
    page = jnp.where(batch.live, page, count)[:, None]  # Padding goes past the end, and is dropped.
    head, offset = jnp.arange(kv_heads), (batch.positions % page_size)[:, None]
    scales = pages.scales
    if scales is not None:
        rows, new_scales = quantize_vectors(rows)
        scales = scales.at[page, head, :, offset].set(new_scales, mode="drop")
    rows = rows.reshape(tokens, kv_heads, width)
    return Pages(pages.values.at[page, head, offset].set(rows, mode="drop"), scales)
