"""Blockwise weights in the one form that XLA's GPU compiler dequantizes inside a matmul.

From any other it first stores the whole matrix as floats, as JAX 0.10 does from this one too.
The form is narrow, and tests/benchmarks/test_gpu_traffic.py guards it:

- The arithmetic is in the activations' 16-bit type, with no shift, stack or slice.
- Scales and offsets are broadcast straight from the program's arguments.
- XLA may cut a matmul's columns into a power of two of parts, and the cuts must fall between axes.
  So the axis of blocks is stored as [2, 2, ..., the rest].
"""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import BLOCK, MXFP4, Scheme
from jetllama.util.arrays import Leaf, pad_to, round_up

_NIBBLE_MASKS = np.array([0x0F, 0xF0], np.uint8)
_NIBBLE_SCALES = np.array([1, 1 / 16])
_MAX_PARTS = 64
_MIN_BLOCKS_PER_PART = 8  # Padding to whole parts adds less than one block in this many.


class BlockwiseWeight(struct.PyTreeNode):
    values: Leaf  # [rows, *blocks, bytes of a block]
    scales: Leaf  # [rows, *blocks]
    offsets: Leaf | None
    scheme: Scheme = struct.field(pytree_node=False)
    columns: int = struct.field(pytree_node=False)

    def unpack(self) -> QuantizedArray:
        """The same weights in the usual layout, with their padding as further columns."""
        flat = jax.tree.map(lambda leaf: leaf.reshape(len(leaf), -1), self)
        columns = BLOCK * flat.scales.shape[1]
        return QuantizedArray(flat.values, flat.scales, flat.offsets, self.scheme, columns)

    def dequantize(self) -> jax.Array:
        """Returns [rows, columns and their padding], in the type of the scales."""

        def through_float32() -> jax.Array:  # A CPU has no arithmetic in 16 bits.
            return self.unpack().dequantize().astype(self.scales.dtype)

        return jnp.asarray(
            lax.platform_dependent(cuda=self.dequantize_in_16_bits, default=through_float32)
        )

    def dequantize_in_16_bits(self) -> jax.Array:
        """What `dequantize` does on a GPU."""
        levels, dtype = jnp.asarray(self.values), self.scales.dtype
        if self.scheme.bits == 4:
            nibbles = levels[..., None] & _NIBBLE_MASKS
            levels = nibbles.astype(dtype) * _NIBBLE_SCALES.astype(dtype)

        def spread(per_block: jax.Array) -> jax.Array:
            return lax.broadcast_in_dim(per_block, levels.shape, tuple(range(per_block.ndim)))

        weights = levels.astype(dtype) * spread(self.scales)
        if self.offsets is not None:
            weights += spread(self.offsets)
        return weights.reshape(len(weights), -1)


def _block_axes(blocks: int) -> list[int]:
    """Sizes whose product is `blocks`, or a little more."""
    parts = 1
    while parts < _MAX_PARTS and 2 * parts * _MIN_BLOCKS_PER_PART <= blocks:
        parts *= 2
    rest = round_up(blocks, parts)
    halves: list[int] = []
    while rest % 2 == 0 and 2 ** len(halves) < _MAX_PARTS:
        halves.append(2)
        rest //= 2
    return [*halves, rest]


def supports(weight: Matrix) -> TypeGuard[QuantizedArray]:
    return isinstance(weight, QuantizedArray) and weight.blockwise and weight.scheme != MXFP4


def pack(weight: QuantizedArray, dtype: Any) -> BlockwiseWeight:
    """Scales and offsets are rounded to `dtype`, as the weights that they make will be."""
    rows, blocks = weight.scales.shape
    axes = _block_axes(blocks)

    def split(by_block: Leaf) -> Leaf:
        padded = pad_to(by_block, rows, int(np.prod(axes)))
        return padded.reshape(rows, *axes, *by_block.shape[2:])

    return BlockwiseWeight(
        values=split(weight.values.reshape(rows, blocks, -1)),
        scales=split(weight.scales.astype(dtype)),
        offsets=None if weight.offsets is None else split(weight.offsets.astype(dtype)),
        scheme=weight.scheme,
        columns=weight.columns,
    )
