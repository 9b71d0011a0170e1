"""Rounds float weights to a scheme."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jetllama.quantization.array import QuantizedArray, pack_nibbles
from jetllama.quantization.schemes import BLOCK, MXFP4, Scheme
from jetllama.util.arrays import HostArray, pad_to, round_up

_TINY = 1e-30
_CHUNK_VALUES = 1 << 19  # Weights quantized at a time, to bound memory and stay in CPU cache.
_SMALL_SEARCH_BLOCKS = 1 << 11  # The smaller of the int4 search's two compiled sizes.


class QuantizedRows(NamedTuple):
    """The arrays of some rows of a QuantizedArray."""

    values: HostArray
    scales: HostArray
    offsets: HostArray | None = None


def _max_value(scheme: Scheme) -> float:
    if scheme.is_integer:
        return float(2 ** ((scheme.used_bits or scheme.bits) - 1) - 1)
    return float(jnp.finfo(np.dtype(scheme.element)).max)


def _per_channel(rows: HostArray, scheme: Scheme) -> QuantizedRows:
    element = np.dtype(scheme.element)
    peaks = np.maximum(np.maximum(rows.max(1), -rows.min(1)), _TINY)
    scales = peaks[:, None] / _max_value(scheme)
    scaled = rows / scales
    rounded = np.rint(scaled, out=scaled) if element.kind == "i" else scaled
    return QuantizedRows(rounded.astype(element), scales)


def _blocks(rows: HostArray) -> HostArray:
    return pad_to(rows, len(rows), round_up(rows.shape[1], BLOCK)).reshape(len(rows), -1, BLOCK)


def _symmetric_blocks(rows: HostArray, scheme: Scheme) -> QuantizedRows:
    blocks, largest = _blocks(rows), _max_value(scheme)
    least = max(_TINY, float(ml_dtypes.finfo(scheme.scale_type).smallest_subnormal))
    scales = np.maximum(np.abs(blocks).max(-1) / largest, least).astype(scheme.scale_type)
    values = (blocks / scales[..., None].astype(np.float32)).clip(-largest, largest)
    if np.dtype(scheme.element).kind == "i":
        np.rint(values, out=values)
    return QuantizedRows(values.astype(scheme.element).reshape(len(rows), -1), scales)


@partial(jax.jit, static_argnames="scale_type")
def search_int4(
    blocks: jax.Array, scale_type: str, importance: jax.Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each column of [BLOCK, n], finds the grid of 16 levels with the least weighted error.

    Each candidate rounds to a grid, then refits scale and offset by least squares. Unless
    `importance` is given, large weights count for more, because they move the output most.
    """
    low, high = blocks.min(0), blocks.max(0)
    if importance is None:
        importance = jnp.abs(blocks) + jnp.sqrt(jnp.mean(blocks**2, 0))
    weights = importance + 1e-15
    weights /= weights.sum(0)
    mean = (weights * blocks).sum(0)

    def levels(scale: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round((blocks - offset) / jnp.maximum(scale, _TINY)), 0, 15)

    def stored(x: jax.Array) -> jax.Array:
        kind = ml_dtypes.finfo(scale_type)
        return jax.lax.reduce_precision(x, kind.nexp, kind.nmant)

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


def _int4_blocks(rows: HostArray, scheme: Scheme) -> QuantizedRows:
    blocks = _blocks(rows).reshape(-1, BLOCK)
    count = len(blocks)
    # Padding to fixed sizes saves compiles, and a small matrix need not search a whole chunk.
    size = (
        _SMALL_SEARCH_BLOCKS
        if count <= _SMALL_SEARCH_BLOCKS
        else round_up(count, _CHUNK_VALUES // BLOCK)
    )
    found = search_int4(pad_to(blocks, size).T, scheme.scale_type)
    levels, scales, offsets = (np.asarray(x)[..., :count] for x in found)
    packed = (levels[0::2] | levels[1::2] << 4).T.reshape(len(rows), -1)
    scales, offsets = (
        x.astype(scheme.scale_type).reshape(len(rows), -1) for x in (scales, offsets)
    )
    return QuantizedRows(packed, scales, offsets)


def _mxfp4_blocks(rows: HostArray) -> QuantizedRows:
    """Each block's scale is the least power of two under which its largest weight fits."""
    blocks, element = _blocks(rows), ml_dtypes.float4_e2m1fn
    needed = np.maximum(np.abs(blocks).max(-1) / float(ml_dtypes.finfo(element).max), _TINY)
    scales = np.exp2(np.ceil(np.log2(needed)))
    nibbles = (blocks / scales[..., None]).astype(element).view(np.uint8)
    return QuantizedRows(pack_nibbles(nibbles.reshape(len(rows), -1)), scales)


def round_rows(rows: HostArray, scheme: Scheme) -> QuantizedRows:
    if scheme == MXFP4:
        return _mxfp4_blocks(rows)
    if scheme.block is None:
        return _per_channel(rows, scheme)
    return _int4_blocks(rows, scheme) if scheme.has_offsets else _symmetric_blocks(rows, scheme)


def abstract_quantized(shape: tuple[int, ...], scheme: Scheme) -> QuantizedArray:
    """The shapes and types of a quantized matrix, with no data."""
    rows, columns = shape
    padded = round_up(columns, scheme.block or 1)
    stored_type = scheme.element if scheme.bits == 8 else "uint8"
    values = jax.ShapeDtypeStruct((rows, padded * scheme.bits // 8), stored_type)
    scales = jax.ShapeDtypeStruct((rows, padded // (scheme.block or padded)), scheme.scale_type)
    return QuantizedArray(values, scales, scales if scheme.has_offsets else None, scheme, columns)


def build_in_chunks(
    shape: tuple[int, ...], scheme: Scheme, make: Callable[[slice], QuantizedRows]
) -> QuantizedArray:
    """Builds a quantized matrix from the rows that `make` gives, in chunks, on all cores."""
    rows, columns = shape
    shapes = abstract_quantized(shape, scheme)
    result: QuantizedArray = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), shapes)
    step = max(1, _CHUNK_VALUES // round_up(columns, BLOCK))

    def fill(start: int) -> None:
        chunk = slice(start, min(start + step, rows))
        for target, part in zip(jax.tree.leaves(result), jax.tree.leaves(make(chunk))):
            target[chunk] = part

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(fill, range(0, rows, step)))
    return result


def quantize(matrix: HostArray, scheme: Scheme) -> QuantizedArray:
    return build_in_chunks(
        matrix.shape, scheme, lambda rows: round_rows(np.asarray(matrix[rows], np.float32), scheme)
    )
