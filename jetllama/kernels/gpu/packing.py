"""The layout of weights for the GPU's matmul kernel.

A matrix's rows are its output *channels*. Its columns are cut into *steps* of up to four blocks,
and the kernel multiplies one step at a time. Steps are the outer axis, so the part of a step that a
thread block fetches is contiguous. *Levels* are the quantized values, before any scale or offset.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jetllama.quantization.array import Matrix, QuantizedArray, e2m1_values
from jetllama.quantization.schemes import BLOCK
from jetllama.util.arrays import Leaf, ceil_div, pad_to, round_up

WGMMA_CHANNELS = 64  # The channels that one tensor core instruction multiplies.
CHANNEL_TILES = (256, 128, WGMMA_CHANNELS)  # The channels that a thread block can take.
_MAX_BLOCKS_PER_STEP = 4  # As many as a 16-bit word has nibbles.
_MAX_CHANNEL_PADDING = 1 / 32  # The share of a matrix that is worth adding for a wider tile.


class GpuWeight(struct.PyTreeNode):
    """`count` matrices of one shape, padded with zeros.

    Four-bit levels are uint16 words, BLOCK to a step. Nibble j of word i is column i of block j, so
    a shift and a mask give a whole block, with each level in the thread that wgmma wants it in.
    With no offsets they are MXFP4's floats.
    """

    levels: Leaf  # [count * steps, padded channels, depth, or BLOCK for int4]
    block_scales: Leaf | None  # [count * steps, blocks in a step, padded channels]
    block_offsets: Leaf | None  # Shaped like `block_scales`. Only int4 has them.
    channel_scales: Leaf | None  # float32 [count, padded channels]
    count: int = struct.field(pytree_node=False)
    channels: int = struct.field(pytree_node=False)  # `out`, before padding.
    columns: int = struct.field(pytree_node=False)  # `in`, before padding.
    # Under expert parallelism, how many devices share the rows that a call is given.
    devices: int = struct.field(pytree_node=False, default=1)

    def shared_among(self, devices: int) -> Self:
        return self.replace(devices=devices)

    @property
    def steps(self) -> int:
        return _cut_into_steps(self.columns)[0]

    @property
    def depth(self) -> int:
        """The columns in a step."""
        return _cut_into_steps(self.columns)[1] * BLOCK

    @property
    def padded_channels(self) -> int:
        return int(self.levels.shape[1])

    @property
    def step_arrays(self) -> tuple[Leaf, ...]:
        """The arrays that have a part for each step."""
        arrays = self.levels, self.block_scales, self.block_offsets
        return tuple(array for array in arrays if array is not None)


def supports(weight: Matrix, dtype: Any, count: int = 1) -> bool:
    """Whether the kernel should multiply these `count` stacked matrices by activations of `dtype`.

    One unquantized matrix is better left to cuBLAS.
    """
    if np.dtype(dtype) not in (np.dtype(jnp.bfloat16), np.dtype(jnp.float16)):
        return False
    return isinstance(weight, QuantizedArray) or (count > 1 and weight.dtype == dtype)


def pack(weight: QuantizedArray) -> GpuWeight:
    return pack_experts(weight, count=1)


def pack_experts(stacked: Matrix, count: int) -> GpuWeight:
    """Packs `count` matrices that are stacked by rows. It takes NumPy arrays or tracers."""
    channels, columns = stacked.shape[0] // count, stacked.shape[1]
    padded_channels = _pad_channels(channels)
    steps, blocks = _cut_into_steps(columns)

    def by_step(array: Leaf, width: int) -> Leaf:
        """[count * channels, at most steps * width] to [count * steps, padded channels, width]."""
        padded = pad_to(array.reshape(count, channels, -1), count, padded_channels, steps * width)
        cut = padded.reshape(count, padded_channels, steps, width).swapaxes(1, 2)
        return cut.reshape(count * steps, padded_channels, width)

    block_scales = block_offsets = channel_scales = None
    if not isinstance(stacked, QuantizedArray):
        levels = by_step(stacked, blocks * BLOCK)
    else:
        levels = by_step(stacked.values, blocks * BLOCK * stacked.scheme.bits // 8)
        if stacked.blockwise:
            block_scales = by_step(stacked.scales, blocks).swapaxes(1, 2)
        else:
            channel_scales = pad_to(stacked.scales.reshape(count, channels), count, padded_channels)
        if stacked.scheme.bits == 4:
            levels = _interleave_nibbles(levels)
        if stacked.offsets is not None:
            block_offsets = by_step(stacked.offsets, blocks).swapaxes(1, 2)
    return GpuWeight(levels, block_scales, block_offsets, channel_scales, count, channels, columns)


def dequantize_rows(weight: GpuWeight, ids: jax.Array) -> jax.Array:
    """The rows `ids` [T] of one packed matrix, as float32 [T, in]."""

    def by_block(array: Leaf) -> jax.Array:
        return jnp.asarray(array)[:, :, ids].transpose(2, 0, 1)[..., None].astype(jnp.float32)

    levels = jnp.asarray(weight.levels)[:, ids].swapaxes(0, 1)
    levels = levels.reshape(len(ids), weight.steps, -1, BLOCK)
    if levels.dtype == jnp.uint16:
        shifts = 4 * jnp.arange(weight.depth // BLOCK, dtype=levels.dtype)
        levels = (levels >> shifts[:, None]) & 15
        if weight.block_offsets is None:
            levels = e2m1_values(levels)
    rows = levels.astype(jnp.float32)
    if weight.block_scales is not None:
        rows *= by_block(weight.block_scales)
    if weight.block_offsets is not None:
        rows += by_block(weight.block_offsets)
    rows = rows.reshape(len(ids), -1)[:, : weight.columns]
    if weight.channel_scales is not None:
        rows *= jnp.asarray(weight.channel_scales)[0, ids][:, None]
    return rows


def _cut_into_steps(columns: int) -> tuple[int, int]:
    """The fewest steps that hold the columns, and the fewest blocks that each then needs."""
    blocks = ceil_div(columns, BLOCK)
    steps = ceil_div(blocks, _MAX_BLOCKS_PER_STEP)
    return steps, ceil_div(blocks, steps)


def _pad_channels(channels: int) -> int:
    for tile in CHANNEL_TILES:
        if round_up(channels, tile) <= channels * (1 + _MAX_CHANNEL_PADDING):
            return round_up(channels, tile)
    return round_up(channels, WGMMA_CHANNELS)


def _interleave_nibbles(stored: Leaf) -> Leaf:
    """Turns a step's uint8 [..., depth / 2], two columns to a byte, into its words [..., BLOCK]."""
    leading = stored.shape[:-1]
    pairs = stored.reshape(*leading, -1, BLOCK // 2)
    even_and_odd = [
        sum(nibbles[..., j, :].astype(np.uint16) << 4 * j for j in range(pairs.shape[-2]))
        for nibbles in (pairs & 15, pairs >> 4)
    ]
    return stored.__array_namespace__().stack(even_and_odd, axis=-1).reshape(*leading, BLOCK)
