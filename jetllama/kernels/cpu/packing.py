"""Lays a weight out as native/panels.h and native/formats.h read it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jetllama.kernels.cpu import arena, limits
from jetllama.quantization import schemes
from jetllama.quantization.array import Matrix, QuantizedArray, e2m1_values, stack_rows
from jetllama.quantization.schemes import BLOCK, Scheme
from jetllama.util.arrays import Leaf, ceil_div, pad_to, round_up

PANEL = 32
_FLOAT16_RUN = 16  # `Float16::kRun` in native/formats.h.
_INT8_BIAS = np.uint32(0x80808080)  # Adds 128 to each of a word's bytes, or takes it away again.
_EACH_BYTE = 0x01010101
# A block of int5 has eight words of levels in five lines. A word's place is one or more pieces:
# (word, its lowest bit, how many bits, line, their lowest bit there), the same in each byte.
_FIVE_BIT_PIECES = (
    *((word, 0, 5, word, 0) for word in range(5)),
    *((word, 0, 3, word - 5, 5) for word in (5, 6, 7)),
    (5, 3, 2, 3, 5),
    (6, 3, 2, 4, 5),
    (7, 3, 1, 3, 7),
    (7, 4, 1, 4, 7),
)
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
    schemes.INT5_BLOCKS_F16,
    schemes.MXFP4,
)


class PackedWeight(struct.PyTreeNode):
    words: Leaf  # uint32 [panels, lines, PANEL]
    format: str | Scheme = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)


def _interleave_nibbles(words: Leaf) -> Leaf:
    """Reorders each word's nibbles to 0 4 1 5 2 6 3 7, so that one mask gives four in a row."""
    for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        moved = (words ^ (words >> shift)) & mask
        words = words ^ moved ^ (moved << shift)
    return words


def _move_bits(words: Leaf, source: int, count: int, target: int) -> Leaf:
    """In each byte, moves `count` bits from bit `source` to bit `target`, and clears the rest."""
    return (words >> source & (2**count - 1) * _EACH_BYTE) << target


def _five_bit_lines(words: Leaf) -> Leaf:
    """Packs blocks of int8 [..., 8 words], from -16 to 15, as levels in [..., 5 lines]."""
    levels = words ^ 16 * _EACH_BYTE  # In the low five bits, this adds 16.
    lines: list[Leaf] = [0] * 5
    for word, word_bit, count, line, line_bit in _FIVE_BIT_PIECES:
        lines[line] |= _move_bits(levels[..., word], word_bit, count, line_bit)
    return words.__array_namespace__().stack(lines, axis=-1)


def _five_bit_values(lines: Leaf) -> Leaf:
    """The float32 values [..., BLOCK] that `_five_bit_lines` packed."""
    levels: list[Leaf] = [0] * 8
    for word, word_bit, count, line, line_bit in _FIVE_BIT_PIECES:
        levels[word] |= _move_bits(lines[..., line], line_bit, count, word_bit)
    return jnp.stack(levels, axis=-1).view(jnp.uint8).astype(jnp.float32) - 16


def _lines(weight: Matrix) -> Leaf:
    """The weight as uint32 words [rows, blocks, lines]. A block's scale, if any, comes last."""
    rows, columns = weight.shape
    blockwise = isinstance(weight, QuantizedArray) and weight.blockwise
    values = weight.values if isinstance(weight, QuantizedArray) else weight
    values = values if blockwise else pad_to(values, rows, round_up(columns, BLOCK))
    words = values.ravel().view(np.uint32).reshape(rows, ceil_div(columns, BLOCK), -1)
    if isinstance(weight, QuantizedArray) and weight.scheme == schemes.INT5_BLOCKS_F16:
        words = _five_bit_lines(words)
    elif isinstance(weight, QuantizedArray) and weight.scheme.element == "int8":
        words = words ^ _INT8_BIAS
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


def _format(weight: Matrix) -> str | Scheme:
    kind = weight.scheme if isinstance(weight, QuantizedArray) else weight.dtype.name
    # With float32 scales, these two formats are the same.
    return schemes.INT8_BLOCKWISE if kind == schemes.INT8_BLOCKS_F16 else kind


def _mxfp4_panels(weight: QuantizedArray) -> tuple[Leaf, Leaf]:
    """As `_panels`. A block's scales take only half a line, which keeps it at 4.5 bits a weight."""
    xp, blocks = weight.values.__array_namespace__(), weight.scales.shape[1]
    rows = round_up(weight.shape[0], PANEL)
    nibbles = _interleave_nibbles(pad_to(weight.values, rows).ravel().view(np.uint32))
    halved = (pad_to(weight.scales, rows).astype(np.float32) / 2).astype(weight.scales.dtype)
    parts = [
        xp.moveaxis(part.reshape(rows // PANEL, PANEL, blocks, -1), 1, 3)
        .ravel()
        .view(np.uint32)
        .reshape(rows // PANEL, blocks, -1)
        for part in (nibbles, halved)
    ]
    words = xp.concatenate(parts, axis=2).reshape(rows // PANEL, -1)
    lines = pad_to(words, len(words), round_up(words.shape[1], PANEL)).reshape(
        len(words), -1, PANEL
    )
    return lines, np.ones((len(words), 1, PANEL), np.float32).view(np.uint32)


def _panels(weight: Matrix) -> tuple[Leaf, Leaf]:
    """Views [panels, lines, PANEL] of the weight's blocks, and of the scales that end a panel."""
    if isinstance(weight, QuantizedArray) and weight.scheme == schemes.MXFP4:
        return _mxfp4_panels(weight)
    rows = weight.shape[0]
    per_channel = isinstance(weight, QuantizedArray) and not weight.blockwise
    scales = weight.scales if per_channel else np.ones((rows, 1), np.float32)
    blocks, ends = (
        pad_to(part, round_up(rows, PANEL)).reshape(-1, PANEL, part.shape[1]).swapaxes(1, 2)
        for part in (_lines(weight).reshape(rows, -1), scales.view(np.uint32))
    )
    return _in_float16_runs(blocks) if _format(weight) == "float16" else blocks, ends


def _copy_to_arena(parts: list[tuple[Leaf, Leaf]]) -> Leaf:
    """Joins the parts' panels. Transposing them takes most of a load's time, so it uses all cores."""
    counts = [len(blocks) for blocks, _ in parts]
    words = arena.allocate((sum(counts), parts[0][0].shape[1] + 1, PANEL))
    cores = limits.thread_count()
    with ThreadPoolExecutor(cores) as threads:
        copies = [
            threads.submit(np.concatenate, sources, 1, out=target)
            for part, whole in zip(parts, np.split(words, np.cumsum(counts)))
            for target, *sources in zip(*(np.array_split(each, cores) for each in (whole, *part)))
        ]
    for copy in copies:
        copy.result()
    return words


def pack(*parts: Matrix) -> PackedWeight:
    """Packs the parts, stacked by rows."""
    if any(part.shape[0] % PANEL for part in parts[:-1]):
        parts = (stack_rows(parts),)
    panels = [_panels(part) for part in parts]
    if isinstance(panels[0][0], np.ndarray):
        words = _copy_to_arena(panels)
    else:  # A trace, which needs only the result's shape.
        words = jnp.concatenate([jnp.concatenate(each, 1) for each in panels])
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    return PackedWeight(words, _format(parts[0]), shape)


def pack_experts(stacked: Matrix, count: int) -> PackedWeight:
    """Each expert starts on a panel of its own. The result's `shape` is one expert's."""
    rows, columns = stacked.shape[0] // count, stacked.shape[1]

    def pad_to_panels(leaf: Leaf) -> Leaf:
        by_expert = pad_to(leaf.reshape(count, rows, -1), count, round_up(rows, PANEL))
        return by_expert.reshape(-1, leaf.shape[1])

    return pack(jax.tree.map(pad_to_panels, stacked)).replace(shape=(rows, columns))


def _elements(words: Leaf, dtype: Any) -> Leaf:
    """The values in the words, as float32."""
    unbiased = words ^ _INT8_BIAS if np.dtype(dtype) == np.int8 else words
    return unbiased.view(dtype).astype(jnp.float32)


def _nibbles(words: Leaf) -> Leaf:
    """Blocks of words [rows, blocks, 4] as [rows, blocks, BLOCK]. See `_interleave_nibbles`."""
    shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)
    return (words[..., None] >> shifts & 15).reshape(*words.shape[:2], BLOCK)


def _unpack_mxfp4(words: Leaf, ids: Leaf, blocks: int) -> Leaf:
    """The float32 rows `ids`, with their padding. See `_mxfp4_panels`."""
    panels = words[ids // PANEL].reshape(len(ids), -1)[:, : blocks * 9 * PANEL // 2]
    nibbles, halved = jnp.split(panels.reshape(len(ids), blocks, -1), [4 * PANEL], axis=2)
    own = jnp.arange(len(ids)), ..., ids % PANEL
    values = e2m1_values(_nibbles(nibbles.reshape(len(ids), blocks, 4, PANEL)[own]))
    return (2 * values * halved.view(jnp.bfloat16)[own][..., None]).reshape(len(ids), -1)


def _unpack_blocks(lines: Leaf, scheme: Scheme) -> Leaf:
    """The float32 values [rows, blocks, BLOCK] of words [rows, blocks, lines]."""
    words, last = lines[..., :-1], lines[..., -1:]
    if scheme == schemes.INT5_BLOCKS_F16:
        return _five_bit_values(words) * last.view(jnp.float32)
    if not scheme.has_offsets:
        return _elements(words, scheme.element) * last.view(jnp.float32)
    scales, offsets = jnp.split(last.view(scheme.scale_type).astype(jnp.float32), 2, axis=-1)
    return _nibbles(words).astype(jnp.float32) * scales + offsets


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
    if kind == schemes.MXFP4:
        return _unpack_mxfp4(weight.words, ids, ceil_div(columns, BLOCK))[:, :columns]
    words = weight.words[ids // PANEL, :, ids % PANEL]
    if isinstance(kind, Scheme) and kind.block:
        lines = words[:, :-1].reshape(len(ids), ceil_div(columns, BLOCK), -1)
        return _unpack_blocks(lines, kind).reshape(len(ids), -1)[:, :columns]
    values = _elements(words, kind.element if isinstance(kind, Scheme) else kind)
    return values[:, :columns] * words[:, -1:].view(jnp.float32)
