"""Matmul on blockwise weights, dequantized a tile at a time in VMEM. XLA would do that in HBM.

The schedule. One pipeline walks over (row tile, channel tile, depth tile), depth fastest. While a
step multiplies one tile, the next two are on their way from HBM: with only one, a step of a few
rows is too short to hide a DMA's latency. Steps add into a float32 accumulator, which the last step
along the depth writes out. Tiles are wide and shallow, so x is read few times, and a few rows are
written once.

A step goes through its tile in subtiles of 256 channels, in one of two ways. *Levels* are the
quantized values, before any scale or offset.

- `_scale_weights` turns levels into weights, and multiplies by those. That takes about ten vector
  operations for each register of weights, which the MXU's own time hides when there are many rows.
- `_scale_products` gives the MXU the bare levels, and scales what comes out, block by block. That
  takes three operations for each register and two more for every 8 rows, so it suits few rows.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.tpu.geometry import LANES, SUBLANES, Ref, Scalar
from jetllama.kernels.tpu.launch import Launch
from jetllama.quantization.array import QuantizedArray
from jetllama.quantization.schemes import BLOCK
from jetllama.util.arrays import Leaf, ceil_div, pad_to, round_up

_SUBTILE = 256  # Channels. The widest MXU, v6e's, takes this many at once.
_MIN_DEPTH = SUBLANES * BLOCK  # This depth's scales fill a register's sublanes.
_SPAN = 128  # The columns of x that `_scale_products` gives the MXU at once.
_FEW_ROWS = 16  # Up to this many rows, `_scale_products` is the faster way.
_BUFFERS = 3

# Limits on a tile. They keep the kernel within v4's 16 MiB of VMEM, and bound its unrolled code.
_MAX_ROWS = 512
_MAX_CHANNELS = 4096
_MAX_DEPTH = 2048
_MAX_PRODUCTS = 512 << 20
_MAX_X_BYTES = 512 << 10
_MAX_LEVEL_BYTES = 1 << 20
_MAX_RESULT_BYTES = 8 << 20  # The accumulator and the result's two buffers together.
_MIN_STEPS = 4  # Nothing hides the first tile's DMA or the last one's arithmetic.

# In bfloat16, 0x4300 is 128, and its last bit is worth 1. So 0x4300 | level is 128 + level.
_BIAS, _BIAS_PAIR, _LEVEL_PAIR = 128, 0x4300_4300, 0x000F_000F
_SHIFTS = (0, 4, 8, 12)


class BlockwiseWeight(struct.PyTreeNode):
    """A QuantizedArray, transposed and padded with zeros. In the kernel, the refs of one tile."""

    levels: jax.Array  # 8-bit [in, out], or for int4 uint8 [in / 2, out] in `_pack_nibbles`'s order
    scales: jax.Array  # [in / BLOCK, out]. Float16, which the chip lacks, is here as int16 bits.
    offsets: jax.Array | None  # Laid out like `scales`. Only int4 has offsets.
    channels: int = struct.field(pytree_node=False)  # `out`, before padding.


def pack(weight: QuantizedArray) -> BlockwiseWeight:
    """Lays a stored weight out for the kernel."""
    channels, blocks = weight.scales.shape
    padded_blocks = round_up(blocks, _MIN_DEPTH // BLOCK)

    def pad(array: jax.Array) -> jax.Array:
        return pad_to(array, round_up(channels, _SUBTILE), array.shape[1] // blocks * padded_blocks)

    def by_block(array: jax.Array) -> jax.Array:
        return pad(array.view(jnp.int16) if array.dtype == jnp.float16 else array).T

    values, scales = pad(weight.values), by_block(weight.scales)
    if weight.offsets is None:
        return BlockwiseWeight(values.T, scales, None, channels)
    return BlockwiseWeight(_pack_nibbles(values).T, scales, by_block(weight.offsets), channels)


def _pack_nibbles(stored: Leaf) -> Leaf:
    """Reorders uint8 [out, in / 2], so that `_load_levels` needs no shuffle.

    The kernel reads four bytes along `in` as one word. A register of bfloat16 holds 16 rows:
    sublane s has row 2s in its low half and row 2s + 1 in its high half. Eight words hold four such
    registers, which is 64 columns of the weight. For j from 0 to 3, word s has column 16j + 2s at
    bit 4j, and column 16j + 2s + 1 at bit 16 + 4j.
    """
    pairs = stored.reshape(len(stored), -1, len(_SHIFTS), SUBLANES)  # [out, in / 64, j, s]
    bytes_of_words = [
        columns[:, :, j] | columns[:, :, j + 1] << 4
        for columns in (pairs & 15, pairs >> 4)
        for j in (0, 2)
    ]
    return stored.__array_namespace__().stack(bytes_of_words, axis=-1).reshape(stored.shape)


class Tile(NamedTuple):
    rows: int
    depth: int  # Columns of x in a tile. It divides the total.
    channels: int  # The last tile may overhang. What it computes there is never written.


def _choose_tile(x: jax.Array, weight: BlockwiseWeight, out_dtype: Any, cores: int) -> Tile:
    """The widest tile within the limits that gives each core as many, and then the deepest."""
    blocks, channels = weight.scales.shape
    columns = blocks * BLOCK
    rows = _even_share(len(x), ceil_div(len(x), _MAX_ROWS), SUBLANES)

    bytes_per_channel = rows * (4 + 2 * jnp.dtype(out_dtype).itemsize)
    widest = min(_MAX_CHANNELS, _MAX_RESULT_BYTES // bytes_per_channel // _SUBTILE * _SUBTILE)
    width = _even_share(channels, round_up(ceil_div(channels, widest), cores), _SUBTILE)

    levels_per_byte = columns // len(weight.levels)
    deepest = min(
        _MAX_DEPTH,
        _MAX_PRODUCTS // (rows * width),
        _MAX_X_BYTES // (rows * x.dtype.itemsize),
        _MAX_LEVEL_BYTES * levels_per_byte // width,
        columns * channels // (width * _MIN_STEPS),
    )
    depths = range(_MIN_DEPTH, deepest + 1, _MIN_DEPTH)
    depth = max((each for each in depths if columns % each == 0), default=_MIN_DEPTH)
    return Tile(rows, depth, width)


def _even_share(size: int, parts: int, multiple: int) -> int:
    return round_up(ceil_div(size, parts), multiple)


class Scratch(NamedTuple):
    """Float32 buffers. A load can repeat a row of 32-bit values for free, but not of bfloat16."""

    acc: Ref  # [rows, channels]
    scales: Ref  # [blocks, channels]
    offsets: Ref | None  # [blocks, channels]: the offsets, less what the levels' bias adds.


def scratch_for(tile: Tile, weight: BlockwiseWeight) -> Scratch:
    by_block = pltpu.VMEM((tile.depth // BLOCK, tile.channels), jnp.float32)
    return Scratch(
        acc=pltpu.VMEM((tile.rows, tile.channels), jnp.float32),
        scales=by_block,
        offsets=None if weight.offsets is None else by_block,
    )


def _load_levels(weight: BlockwiseWeight, first_channel: jax.Array) -> jax.Array:
    """Loads a subtile [depth, _SUBTILE]: 8 bits as they are, or int4 as bfloat16 plus _BIAS."""
    stored: jax.Array = weight.levels[:, pl.ds(first_channel, _SUBTILE)]
    if weight.offsets is None:
        return stored
    words = pltpu.bitcast(stored, jnp.uint32).reshape(-1, SUBLANES, _SUBTILE)
    registers = [(words >> shift) & _LEVEL_PAIR | _BIAS_PAIR for shift in _SHIFTS]
    pairs = jnp.concatenate(registers, axis=1).reshape(-1, _SUBTILE)
    return jnp.asarray(pltpu.bitcast(pairs, jnp.bfloat16))


def _load_floats(ref: Ref) -> jax.Array:
    """Loads scales or offsets as float32. Only shifting float16's bits would lose subnormals."""
    stored: jax.Array = ref[...]
    if stored.dtype != jnp.int16:
        return stored.astype(jnp.float32)
    bits = stored.astype(jnp.int32)
    exponent = bits >> 10 & 31
    whole = (bits & 1023) + jnp.where(exponent > 0, 1024, 0)
    unit = pltpu.bitcast(jnp.maximum(exponent, 1) + (127 - 25) << 23, jnp.float32)
    return jnp.asarray(jnp.where(bits < 0, -whole, whole).astype(jnp.float32) * unit)


def _load_repeated(ref: Ref, first_channel: jax.Array, times: int) -> jax.Array:
    """Loads a subtile with each block's row repeated: [blocks * times, _SUBTILE].

    Only a load of one register's width does the repeating itself; a wider one adds two shuffles.
    """

    def lanes_from(start: jax.Array) -> jax.Array:
        lanes = pl.ds(start, LANES)
        rows = [ref[block : block + 1, lanes] for block in range(ref.shape[0])]
        return jnp.concatenate([jnp.broadcast_to(row, (times, LANES)) for row in rows])

    return jnp.concatenate([lanes_from(first_channel + n) for n in range(0, _SUBTILE, LANES)], 1)


def _add_subtiles(acc: Ref, product: Callable[[jax.Array], jax.Array]) -> None:
    """Adds each subtile's product to `acc`, unrolled so that unpacking overlaps MXU work."""

    def add(subtile: jax.Array, _: None) -> None:
        first_channel = pl.multiple_of(subtile * _SUBTILE, _SUBTILE)
        acc[:, pl.ds(first_channel, _SUBTILE)] += product(first_channel)

    lax.fori_loop(0, acc.shape[1] // _SUBTILE, add, None, unroll=True)


def _scale_weights(x: Ref, weight: BlockwiseWeight, scratch: Scratch, precision: Any) -> None:
    """Adds x @ (levels * scales + offsets) to the accumulator."""

    def product(first_channel: jax.Array) -> jax.Array:
        subtile = _load_levels(weight, first_channel).astype(jnp.float32)
        subtile *= _load_repeated(scratch.scales, first_channel, BLOCK)
        if scratch.offsets is not None:
            subtile += _load_repeated(scratch.offsets, first_channel, BLOCK)
        return jnp.dot(
            x[...], subtile.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32
        )

    _add_subtiles(scratch.acc, product)


def _scale_products(x: Ref, weight: BlockwiseWeight, scratch: Scratch) -> None:
    """Adds, for each block, (x @ levels) * scale + sum(x) * offset to the accumulator.

    The MXU sums over a span of four blocks. To keep their products apart, it is given four copies
    of the rows, each with zeros outside one block:

        x0  0  0  0       levels0       x0 @ levels0
         0 x1  0  0   @   levels1   =   x1 @ levels1
         0  0 x2  0       levels2       x2 @ levels2
         0  0  0 x3       levels3       x3 @ levels3
    """
    rows, depth = x.shape
    spans = [slice(start, start + _SPAN) for start in range(0, depth, _SPAN)]
    diagonals = [_block_diagonal(x[:, span].astype(jnp.float32)) for span in spans]
    block_sums = jnp.concatenate(diagonals).sum(axis=1, keepdims=True)  # [blocks * rows, 1]
    diagonals = [diagonal.astype(x.dtype) for diagonal in diagonals]

    def product(first_channel: jax.Array) -> jax.Array:
        levels = _load_levels(weight, first_channel).astype(x.dtype)
        by_span = [
            jnp.dot(diagonal, levels[span], preferred_element_type=jnp.float32)
            for diagonal, span in zip(diagonals, spans)
        ]
        by_block = jnp.concatenate(by_span) * _load_repeated(scratch.scales, first_channel, rows)
        if scratch.offsets is not None:
            by_block += block_sums * _load_repeated(scratch.offsets, first_channel, rows)
        return by_block.reshape(-1, rows, _SUBTILE).sum(axis=0)

    _add_subtiles(scratch.acc, product)


def _block_diagonal(span: jax.Array) -> jax.Array:
    """Stacks four copies of [rows, _SPAN], each with zeros outside one block."""
    column = lax.broadcasted_iota(jnp.int32, span.shape, 1)
    masks = [(start <= column) & (column < start + BLOCK) for start in range(0, _SPAN, BLOCK)]
    return jnp.concatenate([jnp.where(mask, span, 0) for mask in masks])


def multiply_tile(
    x: Ref,
    weight: BlockwiseWeight,
    out: Ref,
    scratch: Scratch,
    precision: Any,
    depth_step: Scalar,
    depth_steps: Scalar,
) -> None:
    """Multiplies one tile, which is in VMEM."""

    @pl.when(depth_step == 0)
    def clear_acc() -> None:
        scratch.acc[...] = jnp.zeros(scratch.acc.shape, jnp.float32)

    scales = _load_floats(weight.scales)
    scratch.scales[...] = scales
    if weight.offsets is not None and scratch.offsets is not None:
        scratch.offsets[...] = _load_floats(weight.offsets) - _BIAS * scales

    # Taking the bias out of a sum costs 5 of float32's 24 bits, which only bfloat16 can spare.
    if x.shape[0] <= _FEW_ROWS and x.dtype == jnp.bfloat16:
        _scale_products(x, weight, scratch)
    else:
        _scale_weights(x, weight, scratch, precision)

    @pl.when(depth_step == depth_steps - 1)
    def write_result() -> None:
        out[...] = scratch.acc[...].astype(out.dtype)


def _trace_as_tpu() -> AbstractContextManager[None]:
    """Traces as for a TPU v4, for the interpreter: `emit_pipeline` refuses to trace for a CPU."""
    chip = jax.sharding.AbstractDevice("TPU v4", num_cores=1, platform="tpu")
    mesh = jax.sharding.get_abstract_mesh().update(abstract_device=chip)
    return jax.sharding.use_abstract_mesh(mesh)


def _kernel(
    x: Ref,
    weight: BlockwiseWeight,
    out: Ref,
    scratch: Scratch,
    *,
    tile: Tile,
    precision: Any,
    interpreted: bool,
) -> None:
    """One core's part of the pipeline, over whole arrays."""
    rows, columns = x.shape
    depth_steps = columns // tile.depth
    buffering = pl.Buffered(_BUFFERS)

    def weight_spec(array: Ref) -> pl.BlockSpec:
        shape = (array.shape[0] // depth_steps, tile.channels)
        return pl.BlockSpec(shape, lambda i, j, k: (k, j), pipeline_mode=buffering)

    def step(x: Ref, weight: BlockwiseWeight, out: Ref) -> None:
        multiply_tile(x, weight, out, scratch, precision, pl.program_id(2), pl.num_programs(2))

    pipeline = pltpu.emit_pipeline(
        step,
        grid=(rows // tile.rows, ceil_div(out.shape[1], tile.channels), depth_steps),
        in_specs=[
            pl.BlockSpec((tile.rows, tile.depth), lambda i, j, k: (i, k), pipeline_mode=buffering),
            jax.tree.map(weight_spec, weight),
        ],
        out_specs=[pl.BlockSpec((tile.rows, tile.channels), lambda i, j, k: (i, j))],
        core_axis=0,
        dimension_semantics=(pltpu.PARALLEL, pltpu.PARALLEL, pltpu.ARBITRARY),
        trace_scopes=False,
    )
    with _trace_as_tpu() if interpreted else nullcontext():
        pipeline(x, weight, out)


def matmul(
    x: jax.Array, weight: BlockwiseWeight, out_dtype: Any, precision: Any, launch: Launch
) -> jax.Array:
    """x [T, in] times the weight: [T, out]."""
    blocks, channels = weight.scales.shape
    tile = _choose_tile(x, weight, out_dtype, launch.cores)
    padded = pad_to(x, round_up(len(x), tile.rows), blocks * BLOCK)
    whole = pl.BlockSpec(memory_space=pl.ANY)
    out: jax.Array = pl.pallas_call(
        partial(_kernel, tile=tile, precision=precision, interpreted=bool(launch.interpret)),
        jax.ShapeDtypeStruct((len(padded), channels), out_dtype),
        grid=(launch.cores,),
        in_specs=[whole, jax.tree.map(lambda _: whole, weight)],
        out_specs=whole,
        scratch_shapes=[scratch_for(tile, weight)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",), disable_bounds_checks=not launch.bounds_checks
        ),
        interpret=launch.interpret,
        name="blockwise_matmul",
    )(padded, weight)
    return out[: len(x), : weight.channels]
