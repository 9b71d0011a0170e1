"""Ragged paged attention, as three kernels: the KV cache write, then decode, then prefill.

Each of the last two takes only its own tokens, and costs next to nothing in a step that has none.
"""

import jax
import jax.numpy as jnp

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu import cache_write, decode, prefill
from jetllama.kernels.tpu.geometry import Geometry
from jetllama.kernels.tpu.heads import from_columns, rope_cos_sin, to_columns
from jetllama.kernels.tpu.launch import Launch, padded_tokens
from jetllama.kernels.tpu.work import TokenInfo
from jetllama.util.arrays import pad_to


def _kernel_inputs(
    qkv: jax.Array, rotation: jax.Array, batch: Batch, geometry: Geometry
) -> tuple[jax.Array, jax.Array, TokenInfo]:
    """Both functions below need these. XLA computes them once."""
    size = padded_tokens(batch.size)
    columns = pad_to(to_columns(qkv, geometry), size)
    return columns, rope_cos_sin(pad_to(rotation, size), geometry), TokenInfo.of(batch, size)


def write(
    qkv: jax.Array,
    rotation: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    geometry: Geometry,
    launch: Launch,
) -> Pages:
    """Applies RoPE to the keys, and caches them with the values."""
    columns, cos_sin, tokens = _kernel_inputs(qkv, rotation, batch, geometry)
    return cache_write.write(columns, cos_sin, kv_cache, batch, tokens, geometry, launch)


def attend(
    qkv: jax.Array,
    rotation: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """Applies RoPE to the queries, and attends over a cache that has this step's tokens."""
    columns, cos_sin, tokens = _kernel_inputs(qkv, rotation, batch, geometry)
    out = decode.attend(columns, cos_sin, kv_cache, batch, tokens, geometry, launch)
    out = prefill.attend(columns, cos_sin, out, kv_cache, batch, tokens, geometry, launch)
    out = jnp.where(batch.live[:, None], out[: batch.size], 0)
    return from_columns(out, geometry)
