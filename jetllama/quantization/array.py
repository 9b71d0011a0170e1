"""A quantized matrix, in the backend-neutral layout that checkpoints store."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax import struct

from jetllama.quantization.schemes import BLOCK, MXFP4, Scheme
from jetllama.util.arrays import HostArray, Leaf, ceil_div, concatenate


def e2m1_values(nibbles: jax.Array) -> jax.Array:
    """The float32 values of nibbles that have a sign, two bits of exponent and one of mantissa."""
    size = (nibbles & 7).astype(jnp.int32)
    halves = jnp.where(size < 2, size, (2 + size % 2) << jnp.maximum(size // 2 - 1, 0))
    return jnp.where(nibbles < 8, 0.5, -0.5) * halves.astype(jnp.float32)


def e8m0_values(exponents: HostArray) -> HostArray:
    """The float32 powers of two that bytes stand for as MXFP4's scales. 255 stands for NaN."""
    return np.asarray(exponents.view(ml_dtypes.float8_e8m0fnu), np.float32)


class QuantizedArray(struct.PyTreeNode):
    """Element [n, k] is values[n, k] * scale + offset, where each row or block has its own two.

    Blockwise values are padded to whole blocks of BLOCK. Four-bit values are two to a byte, the
    even column in the low half. Those of int4 are unsigned.
    """

    values: Leaf  # [rows, columns]
    scales: Leaf  # float32 [rows, 1], or [rows, blocks] of the scheme's `scale_type`
    offsets: Leaf | None  # Shaped like `scales`. Only int4 has them.
    scheme: Scheme = struct.field(pytree_node=False)
    columns: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.columns

    @property
    def blockwise(self) -> bool:
        return self.scheme.block is not None

    def __getitem__(self, index: tuple[slice, slice]) -> "QuantizedArray":
        """Slices rows and columns. Blockwise columns must start on a block's edge."""
        rows, columns = index
        start, stop, _ = columns.indices(self.columns)
        values, scales = slice(start, stop), slice(None)
        if self.blockwise:
            assert start % BLOCK == 0, "a shard starts inside a block"
            scales = slice(start // BLOCK, ceil_div(stop, BLOCK))
            width = self.values.shape[1] // self.scales.shape[1]
            values = slice(scales.start * width, scales.stop * width)
        return self.replace(
            values=self.values[rows, values],
            scales=self.scales[rows, scales],
            offsets=None if self.offsets is None else self.offsets[rows, scales],
            columns=stop - start,
        )

    def dequantize(self) -> jax.Array:
        """Returns float32 [rows, columns]."""
        values, rows = jnp.asarray(self.values), self.shape[0]
        if self.scheme.bits == 4:
            values = jnp.stack([values & 15, values >> 4], axis=-1)
        if self.scheme == MXFP4:
            values = e2m1_values(values)
        groups = values.astype(jnp.float32).reshape(rows, self.scales.shape[1], -1)
        groups *= self.scales[..., None].astype(jnp.float32)
        if self.offsets is not None:
            groups += self.offsets[..., None].astype(jnp.float32)
        return jnp.asarray(groups.reshape(rows, -1)[:, : self.columns])


Matrix: TypeAlias = Leaf | QuantizedArray


def stack_rows(parts: Sequence[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    return jax.tree.map(lambda *leaves: concatenate(leaves), *parts)


def take_rows(matrix: Matrix, rows: Leaf) -> Matrix:
    return jax.tree.map(lambda leaf: leaf[rows], matrix)


def pack_nibbles(levels: HostArray) -> HostArray:
    """Packs uint8 [rows, columns], from 0 to 15, into the `values` of an int4 matrix."""
    return np.asarray(levels[:, 0::2] | levels[:, 1::2] << 4)
