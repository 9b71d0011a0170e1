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


def attend(
    qkv: jax.Array,
    rotation: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    geometry: Geometry,
    launch: Launch,
) -> tuple[jax.Array, Pages]:
    """Implements `Backend.attend`."""
    size = padded_tokens(batch.size)
    columns = pad_to(to_columns(qkv, geometry), size)
    cos_sin = rope_cos_sin(pad_to(rotation, size), geometry)
    tokens = TokenInfo.of(batch, size)
    kv_cache = cache_write.write(columns, cos_sin, kv_cache, batch, tokens, geometry, launch)
    out = decode.attend(columns, cos_sin, kv_cache, batch, tokens, geometry, launch)
    out = prefill.attend(columns, cos_sin, out, kv_cache, batch, tokens, geometry, launch)
    out = jnp.where(batch.live[:, None], out[: batch.size], 0)
    return from_columns(out, geometry), kv_cache
