"""Lays a weight out as native/matmul.h reads it."""

import mmap
import threading
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jetllama.quantization import schemes
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import BLOCK, Scheme
from jetllama.util.arrays import Leaf, ceil_div, pad_to, round_up

PANEL = 32
_FLOAT16_RUN = 16  # `Float16::kRun` in native/formats.h.
# The weight formats, in the order of `Format` in native/formats.h.
FORMATS: tuple[str | Scheme, ...] = (
    "float32",
    "bfloat16",
    "float16",
    schemes.INT8_PER_CHANNEL,
    schemes.INT8_BLOCKWISE,
    schemes.INT4_BLOCKWISE,
    schemes.FP8_E4M3,
    schemes.FP8_E5M2,
    schemes.INT4_BLOCKS_F16,
    schemes.FP8_BLOCKS,
)


class PackedWeight(struct.PyTreeNode):
    words: Leaf  # uint32 [panels, lines, PANEL]
    format: str | Scheme = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)


class _Arena:
    """Packs weights end to end on huge pages, which JAX then uses without a copy.

    Decoding reads every weight once a token, and on small pages much of that time goes to address
    translation. A chunk is unmapped when its last array is freed.
    """

    _CHUNK = 256 << 20

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = np.empty(0, np.uint8)

    def join(self, parts: list[Leaf]) -> Leaf:
        size = sum(part.nbytes for part in parts)  # A multiple of 128, so alignment holds.
        with self._lock:
            if size > len(self._free):
                chunk = mmap.mmap(-1, max(size, self._CHUNK), flags=mmap.MAP_PRIVATE)
                with suppress(AttributeError, OSError):  # Only Linux has MADV_HUGEPAGE.
                    chunk.madvise(mmap.MADV_HUGEPAGE)
                self._free = np.frombuffer(chunk, np.uint8)
            taken, self._free = self._free[:size], self._free[size:]
        return np.concatenate(parts, 1, out=taken.view(np.uint32).reshape(len(parts[0]), -1, PANEL))


_ARENA = _Arena()


def _interleave_nibbles(words: Leaf) -> Leaf:
    """Reorders each word's nibbles to 0 4 1 5 2 6 3 7, so that one mask gives four in a row."""
    for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        moved = (words ^ (words >> shift)) & mask
        words = words ^ moved ^ (moved << shift)
    return words


def _lines(weight: Matrix) -> Leaf:
    """The weight as uint32 words [rows, blocks, lines]. A block's scale, if any, comes last."""
    rows, columns = weight.shape
    blockwise = isinstance(weight, QuantizedArray) and weight.blockwise
    values = weight.values if isinstance(weight, QuantizedArray) else weight
    values = values if blockwise else pad_to(values, rows, round_up(columns, BLOCK))
    words = values.ravel().view(np.uint32).reshape(rows, ceil_div(columns, BLOCK), -1)
    if not blockwise:
        return words
    if weight.offsets is None:
        last = weight.scales.astype(np.float32).view(np.uint32)
    else:
        words = _interleave_nibbles(words)
        scales, offsets = (
            x.view(np.uint16).astype(np.uint32) for x in (weight.scales, weight.offsets)
        )
        last = scales | offsets << 16
    return words.__array_namespace__().concatenate([words, last[..., None]], axis=-1)


def _in_float16_runs(panels: Leaf) -> Leaf:
    """Reorders each run of channels' pairs: all the first values, and then all the second."""
    halves = panels.ravel().view(np.uint16).reshape(-1, _FLOAT16_RUN, 2)
    return halves.swapaxes(1, 2).ravel().view(np.uint32).reshape(panels.shape)


def pack(weight: Matrix) -> PackedWeight:
    rows = weight.shape[0]
    kind = weight.scheme if isinstance(weight, QuantizedArray) else weight.dtype.name
    if kind == schemes.INT8_BLOCKS_F16:  # With float32 scales, the two formats are the same.
        kind = schemes.INT8_BLOCKWISE
    per_channel = isinstance(weight, QuantizedArray) and not weight.blockwise
    scales = weight.scales if per_channel else np.ones((rows, 1), np.float32)
    panels = [
        pad_to(part, round_up(rows, PANEL)).reshape(-1, PANEL, part.shape[1]).swapaxes(1, 2)
        for part in (_lines(weight).reshape(rows, -1), scales.view(np.uint32))
    ]
    if kind == "float16":
        panels[0] = _in_float16_runs(panels[0])
    traced = not isinstance(panels[0], np.ndarray)  # A trace needs only the result's shape.
    return PackedWeight(
        jnp.concatenate(panels, 1) if traced else _ARENA.join(panels), kind, weight.shape
    )


def pack_experts(stacked: Matrix, count: int) -> PackedWeight:
    """Each expert starts on a panel of its own. The result's `shape` is one expert's."""
    rows, columns = stacked.shape[0] // count, stacked.shape[1]

    def pad_to_panels(leaf: Leaf) -> Leaf:
        by_expert = pad_to(leaf.reshape(count, rows, -1), count, round_up(rows, PANEL))
        return by_expert.reshape(-1, leaf.shape[1])

    return pack(jax.tree.map(pad_to_panels, stacked)).replace(shape=(rows, columns))


def _unpack_blocks(lines: Leaf, scheme: Scheme) -> Leaf:
    """The float32 values [rows, blocks, BLOCK] of words [rows, blocks, lines]."""
    words, last = lines[..., :-1], lines[..., -1:]
    if not scheme.has_offsets:
        return words.view(scheme.element).astype(jnp.float32) * last.view(jnp.float32)
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)  # See `_interleave_nibbles`.
    levels = (words[..., None] >> shifts & 15).reshape(*lines.shape[:2], BLOCK)
    scales, offsets = jnp.split(last.view(scheme.scale_type).astype(jnp.float32), 2, axis=-1)
    return levels.astype(jnp.float32) * scales + offsets


def _unpack_float16(words: Leaf, ids: Leaf) -> Leaf:
    """The float16 rows `ids`, with their padding. See `_in_float16_runs`."""
    in_run = ids % _FLOAT16_RUN
    first = ids % PANEL - in_run + in_run // 2
    pairs = [words[ids // PANEL, :-1, at] for at in (first, first + _FLOAT16_RUN // 2)]
    bits = jnp.stack(pairs, axis=-1) >> (ids % 2 * 16).astype(np.uint32)[:, None, None]
    return bits.astype(np.uint16).view(np.float16).reshape(len(ids), -1)


def unpack_rows(weight: PackedWeight, ids: Leaf) -> Leaf:
    """The rows `ids` of a packed weight, as float32."""
    kind, columns = weight.format, weight.shape[1]
    if kind == "float16":
        return _unpack_float16(weight.words, ids)[:, :columns].astype(jnp.float32)
    words = weight.words[ids // PANEL, :, ids % PANEL]
    if isinstance(kind, Scheme) and kind.block:
        lines = words[:, :-1].reshape(len(ids), ceil_div(columns, BLOCK), -1)
        return _unpack_blocks(lines, kind).reshape(len(ids), -1)[:, :columns]
    values = words.view(kind.element if isinstance(kind, Scheme) else kind)[:, :columns]
    return values.astype(jnp.float32) * words[:, -1:].view(jnp.float32)
