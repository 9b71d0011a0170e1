"""The KV cache's scheme: int8 values, and one float32 scale for each vector of the last axis."""

import jax
import jax.numpy as jnp

SCALE_BYTES = 4
_TINY = 1e-30


def vector_scales(x: jax.Array) -> jax.Array:
    """The scale that maps each float32 vector onto int8's range. The last axis is kept."""
    return jnp.maximum(jnp.abs(x).max(-1, keepdims=True), _TINY) / 127


def quantize_vectors(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scales = vector_scales(x)
    return jnp.round(x / scales).astype(jnp.int8), scales[..., 0]
