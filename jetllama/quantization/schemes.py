"""The weight schemes. Each turns float32 rows into (values, scales, offsets)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.arrays import Array, pad_to, round_up
from jetllama.quantization.array import BLOCK, QuantizedArray

Parts = tuple[Array, Array, Array | None]
DEFAULT_SCHEME = "int8_per_channel"
_TINY = 1e-30
_CHUNK_VALUES = 1 << 19  # Quantized at a time, which bounds memory and stays in cache.


def _per_channel(rows: Array, dtype: Any, largest: float) -> Parts:
    scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)), _TINY)[:, None] / largest
    scaled = rows / scales
    rounded = np.rint(scaled, out=scaled) if dtype == np.int8 else scaled
    return rounded.astype(dtype), scales, None


def _blocks(rows: Array) -> Array:
    return pad_to(rows, len(rows), round_up(rows.shape[1], BLOCK)).reshape(len(rows), -1, BLOCK)


def _int8_blockwise(rows: Array) -> Parts:
    blocks = _blocks(rows)
    scales = (np.maximum(np.abs(blocks).max(-1), _TINY) / 127).astype(jnp.bfloat16)
    values = np.rint(blocks / scales[..., None].astype(np.float32)).clip(-127, 127)
    return values.astype(np.int8).reshape(len(rows), -1), scales, None


@jax.jit
def _search_int4(blocks: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each column of [BLOCK, n], the grid of 16 levels with the least weighted error.

    Each candidate rounds to a grid, then refits scale and offset by least squares. Large weights
    count for more, because they move the output most.
    """
    low, high = blocks.min(0), blocks.max(0)
    weights = jnp.abs(blocks) + jnp.sqrt(jnp.mean(blocks**2, 0)) + 1e-15
    weights /= weights.sum(0)
    mean = (weights * blocks).sum(0)

    def levels(scale: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round((blocks - offset) / jnp.maximum(scale, _TINY)), 0, 15)

    def stored(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)

    def candidate(best: jax.Array, margins: jax.Array) -> tuple[jax.Array, None]:
        step = (high - low) / (15 + margins.sum())
        q = levels(step, low + margins[0] * step)
        q_mean = (weights * q).sum(0)
        spread = (weights * (q - q_mean) ** 2).sum(0)
        scale = stored((weights * (q - q_mean) * blocks).sum(0) / jnp.maximum(spread, 1e-6))
        offset = stored(mean - scale * q_mean)
        error = (weights * (q * scale + offset - blocks) ** 2).sum(0)
        return jnp.where(error < best[0], jnp.stack([error, scale, offset]), best), None

    edges = (-0.4, -0.1, 0.15, 0.45)  # How far past each end level the extreme weights lie.
    margins = jnp.array([(below, above) for below in edges for above in edges])
    (_, scale, offset), _ = jax.lax.scan(candidate, jnp.full((3, len(low)), jnp.inf), margins)
    return levels(scale, offset).astype(jnp.uint8), scale, offset


def _int4_blockwise(rows: Array) -> Parts:
    blocks = _blocks(rows).reshape(-1, BLOCK)
    count = len(blocks)
    padded = pad_to(blocks, round_up(count, _CHUNK_VALUES // BLOCK))  # One shape, one compile.
    levels, scales, offsets = (np.asarray(x)[..., :count] for x in _search_int4(padded.T))
    packed = (levels[0::2] | levels[1::2] << 4).T.reshape(len(rows), -1)
    scales, offsets = (x.astype(jnp.bfloat16).reshape(len(rows), -1) for x in (scales, offsets))
    return packed, scales, offsets


SCHEMES: dict[str, Callable[[Array], Parts]] = {
    "int8_per_channel": partial(_per_channel, dtype=np.int8, largest=127),
    "int8_blockwise": _int8_blockwise,
    "int4_blockwise": _int4_blockwise,
    "fp8_e4m3": partial(_per_channel, dtype=jnp.float8_e4m3fn, largest=448),
    "fp8_e5m2": partial(_per_channel, dtype=jnp.float8_e5m2, largest=57344),
}


def abstract_quantized(shape: tuple[int, ...], scheme: str) -> QuantizedArray:
    """The shapes and types of a quantized matrix, with no data."""
    rows, columns = shape
    parts = SCHEMES[scheme](np.zeros((1, columns), np.float32))
    values, scales, offsets = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype), parts
    )
    return QuantizedArray(values, scales, offsets, scheme, columns)


def quantize(matrix: Array, scheme: str) -> QuantizedArray:
    rows, columns = matrix.shape
    step = max(1, _CHUNK_VALUES // round_up(columns, BLOCK))
    whole: Any = None
    for start in range(0, rows, step):
        parts = SCHEMES[scheme](np.asarray(matrix[start : start + step], np.float32))
        whole = whole or jax.tree.map(lambda x: np.empty((rows, x.shape[1]), x.dtype), parts)
        for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(parts)):
            target[start : start + step] = part
    values, scales, offsets = whole
    return QuantizedArray(values, scales, offsets, scheme, columns)


def vector_scales(x: jax.Array) -> jax.Array:
    """What each float32 vector of the last axis is divided by, to fill int8. The axis is kept."""
    return jnp.maximum(jnp.abs(x).max(-1, keepdims=True), _TINY) / 127


def quantize_vectors(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The KV cache's scheme: int8 values, and one float32 scale for each vector of the last axis."""
    x = x.astype(jnp.float32)
    scales = vector_scales(x)
    return jnp.round(x / scales).astype(jnp.int8), scales[..., 0]
