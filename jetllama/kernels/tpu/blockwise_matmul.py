"""Matmul on blockwise weights, dequantized a tile at a time in VMEM. XLA would do it in HBM."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.arrays import Array, pad_to, round_up
from jetllama.quantization.array import BLOCK, QuantizedArray

_DEPTH, _WIDTH = 256, 128  # The smallest tile: 8 blocks, and a vector register's lanes.
_ROWS = 512


class BlockwiseWeight(struct.PyTreeNode):
    """A QuantizedArray's arrays, transposed and padded to whole tiles."""

    arrays: tuple[Array, ...]  # values [in or in / 2, out], scales [blocks, out], and maybe offsets
    channels: int = struct.field(pytree_node=False)


def pack(weight: QuantizedArray) -> BlockwiseWeight:
    channels, blocks = weight.scales.shape
    padded = round_up(blocks, _DEPTH // BLOCK)
    arrays = (
        pad_to(array.T, array.shape[1] // blocks * padded, round_up(channels, _WIDTH))
        for array in jax.tree.leaves(weight)
    )
    return BlockwiseWeight(tuple(arrays), channels)


def _kernel(x: Any, arrays: tuple[Any, ...], out: Any, *, precision: Any) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        out[...] = jnp.zeros(out.shape)

    stored = arrays[0][...].astype(jnp.int32)
    scales, *offsets = (array[...].astype(jnp.float32)[:, None] for array in arrays[1:])
    for half, levels in enumerate([stored & 15, stored >> 4] if offsets else [stored]):
        tile = levels.astype(jnp.float32).reshape(len(scales), -1, out.shape[1]) * scales
        tile = (tile + offsets[0] if offsets else tile).reshape(stored.shape).astype(x.dtype)
        out[...] += jnp.dot(x[half], tile, precision=precision, preferred_element_type=jnp.float32)


def matmul(x: jax.Array, weight: BlockwiseWeight, precision: Any, interpret: Any) -> jax.Array:
    """float32 [T, out]."""
    blocks, channels = weight.arrays[1].shape
    per_byte = blocks * BLOCK // len(weight.arrays[0])
    rows = min(_ROWS, round_up(len(x), 8))
    # With two values to a byte, x's even columns meet the low halves and its odd ones the high.
    halves = pad_to(x, round_up(len(x), rows), blocks * BLOCK)
    halves = jnp.stack([halves[:, start::per_byte] for start in range(per_byte)])
    depth = next(n * _DEPTH for n in (4, 2, 1) if blocks * BLOCK % (n * _DEPTH) == 0)
    width = next(n * _WIDTH for n in (4, 2, 1) if channels % (n * _WIDTH) == 0)
    steps = blocks * BLOCK // depth
    out: jax.Array = pl.pallas_call(
        partial(_kernel, precision=precision),
        jax.ShapeDtypeStruct((halves.shape[1], channels), jnp.float32),
        grid=(halves.shape[1] // rows, channels // width, steps),
        in_specs=[
            pl.BlockSpec((per_byte, rows, depth // per_byte), lambda i, j, k: (0, i, k)),
            tuple(
                pl.BlockSpec((len(a) // steps, width), lambda i, j, k: (k, j))
                for a in weight.arrays
            ),
        ],
        out_specs=pl.BlockSpec((rows, width), lambda i, j, k: (i, j)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name="blockwise_matmul",
    )(halves, weight.arrays)
    return out[: len(x), : weight.channels]
