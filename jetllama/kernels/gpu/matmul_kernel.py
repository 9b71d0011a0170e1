"""The kernel behind both the dense and the grouped matmul. It dequantizes in registers.

It computes the transpose, W x^T, since only wgmma's left operand can come from registers, and only
its right one can be as narrow as 8. A thread block takes one tile of rows and channels, and one
split of the steps. TMA copies bring each step's x, levels and scales into a ring of stages in
shared memory, while the warpgroups multiply earlier steps, each for its own channels.

All synchronization is in `_Ring`, apart from the one wait in `_multiply_step`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.gpu.matmul_tiling import Tiling
from jetllama.kernels.gpu.packing import GpuWeight
from jetllama.quantization.schemes import BLOCK

Ref: TypeAlias = Any
Scalar: TypeAlias = Any  # A Python integer, or a traced one.

# Thread blocks go through all channels for this many row tiles, whose x then stays in L2.
_ROW_TILES_PER_BAND = 16
# For each type, the bits and the value of the number whose last bit is worth 1.
_UNIT_BIAS = {jnp.bfloat16: (0x4300, 128), jnp.float16: (0x6400, 1024)}


@dataclass(frozen=True)
class _Ring:
    """Stages of shared memory, which the first warpgroup fills and all of them read."""

    buffers: Sequence[Ref]  # Each is [stages, ...].
    loaded: Ref  # A barrier for each stage, at which each copy arrives.
    consumed: Ref  # A barrier for each stage, at which each warpgroup arrives.
    sources: Callable[[Scalar], Sequence[Ref]]  # What a step copies into each buffer.
    steps: Scalar
    stages: int

    def run(self, consume: Callable[..., None]) -> None:
        """Calls `consume` with each step's buffers. It must have done reading when it returns."""
        is_producer = lax.axis_index("warpgroup") == 0

        @pl.when(is_producer)
        def fill() -> None:
            pl.loop(0, jnp.minimum(self.stages, self.steps))(self._fetch)

        @pl.loop(0, self.steps)
        def run_step(step: Scalar) -> None:
            stage = lax.rem(step, self.stages)
            plgpu.barrier_wait(self.loaded.at[stage])
            consume(*(buffer.at[stage] for buffer in self.buffers))
            pl.when(step + self.stages < self.steps)(partial(self._release, stage))
            # The stage to refill is the step before's, which the other warpgroup has likely left.
            ahead = step - 1 + self.stages
            pl.when(is_producer & (step > 0) & (ahead < self.steps))(partial(self._refill, ahead))

    def _fetch(self, step: Scalar) -> None:
        stage = lax.rem(step, self.stages)
        for source, buffer in zip(self.sources(step), self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.loaded.at[stage])

    def _release(self, stage: Scalar) -> None:
        """The fence orders this warpgroup's loads before the TMA copy that will overwrite them."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.consumed.at[stage])

    def _refill(self, step: Scalar) -> None:
        """Fetches a step, once every warpgroup has released the one that was in its stage."""
        plgpu.barrier_wait(self.consumed.at[lax.rem(step, self.stages)])
        self._fetch(step)


def _block_levels(levels: jax.Array, block: int, dtype: Any) -> jax.Array:
    """One block of a step's levels, exactly, in `dtype`. Each route avoids slow conversions."""
    if levels.dtype == jnp.uint16:
        half = jnp.float16 if dtype == jnp.float16 else jnp.bfloat16
        bits, bias = _UNIT_BIAS[half]
        nibbles = lax.shift_right_logical(levels, jnp.uint16(4 * block)) & jnp.uint16(15)
        return (lax.bitcast_convert_type(nibbles | jnp.uint16(bits), half) - bias).astype(dtype)
    levels = levels[:, block * BLOCK : (block + 1) * BLOCK]
    if levels.dtype == jnp.int8:
        levels = levels.astype(jnp.bfloat16)
    elif levels.dtype.itemsize == 1:
        levels = levels.astype(jnp.float16)
    return levels.astype(dtype)


def _block_of_e2m1(levels: jax.Array, block: int, dtype: Any) -> jax.Array:
    """One block of MXFP4's floats. Put in a float16's bits, each is 2 ** -14 of its value."""
    nibbles = lax.shift_right_logical(levels, jnp.uint16(4 * block))
    sign = lax.shift_left(nibbles & jnp.uint16(8), jnp.uint16(12))
    size = lax.shift_left(nibbles & jnp.uint16(7), jnp.uint16(9))
    return (lax.bitcast_convert_type(sign | size, jnp.float16) * 2**14).astype(dtype)


def _multiply_step(
    acc: Ref,
    channels: pl.Slice | slice,
    x: Ref,
    levels: Ref,
    scales: Ref | None = None,
    offsets: Ref | None = None,
) -> None:
    """Adds one step's product to acc [channels, rows], a block of columns at a time."""
    # Scales of another type than x's are applied in float32, so that only the weight is rounded.
    dtype = x.dtype if scales is None or scales.dtype == x.dtype else jnp.float32

    def for_each_column(ref: Ref, block: int) -> jax.Array:
        return lax.broadcast_in_dim(ref[block, channels].astype(dtype), (acc.shape[0], BLOCK), (0,))

    step_levels = levels[channels, :]
    is_mxfp4 = step_levels.dtype == jnp.uint16 and offsets is None
    for block in range(x.shape[1] // BLOCK):
        weights = (_block_of_e2m1 if is_mxfp4 else _block_levels)(step_levels, block, dtype)
        if scales is not None:
            weights *= for_each_column(scales, block)
        if offsets is not None:
            weights += for_each_column(offsets, block)
        x_block = x.at[:, pl.ds(block * BLOCK, BLOCK)]
        plgpu.wgmma(acc, weights.astype(x.dtype), x_block.transpose((1, 0)))
    # wgmma is asynchronous. Until this wait, it may still be reading x and the weights' registers.
    plgpu.wgmma_wait(0)


def _kernel(
    x: Ref,
    weight: GpuWeight,
    tile_experts: Ref | None,
    out: Ref,
    buffers: Sequence[Ref],
    loaded: Ref,
    consumed: Ref,
    *,
    tiling: Tiling,
) -> None:
    tiles = x.shape[0] // tiling.rows, weight.padded_channels // tiling.channels
    row_tile, channel_tile = plgpu.planar_snake(
        lax.axis_index("tile"), tiles, 0, min(_ROW_TILES_PER_BAND, tiles[0])
    )
    rows = pl.ds(row_tile * tiling.rows, tiling.rows)
    channels = pl.ds(channel_tile * tiling.channels, tiling.channels)
    share = tiling.channels // tiling.warpgroups
    own_channels = pl.ds(lax.axis_index("warpgroup") * share, share)
    out_channels = pl.ds(channels.start + own_channels.start, share)
    split = lax.axis_index("split")
    first_step = lax.div(split * weight.steps, tiling.splits)
    steps = lax.div((split + 1) * weight.steps, tiling.splits) - first_step
    expert = 0 if tile_experts is None else tile_experts[row_tile]

    def sources(step: Scalar) -> list[Ref]:
        columns = pl.ds((first_step + step) * weight.depth, weight.depth)
        index = expert * weight.steps + first_step + step
        levels, *by_block = weight.step_arrays
        return [
            x.at[rows, columns],
            levels.at[index, channels],
            *(array.at[index, :, channels] for array in by_block),
        ]

    def accumulate(acc: Ref) -> Any:
        ring = _Ring(buffers, loaded, consumed, sources, steps, tiling.stages)
        ring.run(partial(_multiply_step, acc, own_channels))
        return acc[...]

    @pl.when(expert != NO_EXPERT)
    def multiply_tile() -> None:
        accumulator = plgpu.WGMMAAccumulatorRef((share, tiling.rows), jnp.float32)
        product = pl.run_scoped(accumulate, accumulator)
        if weight.channel_scales is not None:
            scales = _load_by_channel(weight.channel_scales.at[expert, out_channels])
            product *= lax.broadcast_in_dim(scales, product.shape, (0,))
        _store_transposed(out.at[split, rows, out_channels], product.astype(out.dtype))


def _load_by_channel(ref: Ref) -> Any:
    """Loads a vector from global memory, into the threads that hold those channels' products."""
    load: Any = plgpu.load
    index = inspect.signature(load).parameters.get("idx")  # JAX 0.10 needs it, and 0.12 has none.
    whole = [()] if index and index.default is index.empty else []
    return load(ref, *whole, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def _store_transposed(ref: Ref, product: jax.Array) -> None:
    """Stores product [channels, rows] to global memory [rows, channels], straight from registers.

    A warp writes runs of 8 channels, which L2 joins. Going by shared memory would cost a stage.
    """
    product = plgpu.layout_cast(product, plgpu.Layout.WGMMA_TRANSPOSED)
    if store := getattr(plgpu, "store", None):  # Newer JAX allows such short runs only if asked.
        store(ref.transpose((1, 0)), product, optimized=False)
    else:
        ref.transpose((1, 0))[...] = product


def _stage_buffers(weight: GpuWeight, tiling: Tiling, dtype: Any) -> list[Any]:
    """Shared memory for x and for each of the weight's `step_arrays`."""

    def swizzled(rows: int, columns: int, dtype: Any, tile_columns: int) -> Any:
        swizzle = plgpu.find_swizzle(tile_columns * dtype.itemsize * 8)
        tile = plgpu.TilingTransform((8, swizzle // dtype.itemsize))
        transforms = tile, plgpu.SwizzleTransform(swizzle)
        return plgpu.SMEM((tiling.stages, rows, columns), dtype, transforms=transforms)

    levels, *by_block = weight.step_arrays
    width = levels.shape[2]
    return [
        swizzled(tiling.rows, weight.depth, dtype, tile_columns=BLOCK),
        swizzled(tiling.channels, width, levels.dtype, tile_columns=width),
        *(
            plgpu.SMEM((tiling.stages, array.shape[1], tiling.channels), array.dtype)
            for array in by_block
        ),
    ]


def partial_sums(
    x: jax.Array,
    weight: GpuWeight,
    tile_experts: jax.Array | None,
    tiling: Tiling,
    out_dtype: Any,
    *,
    name: str,
    interpret: Any,
) -> jax.Array:
    """Multiplies x, padded to whole tiles and steps. Gives [splits, rows, padded channels].

    Row tile n meets the matrix tile_experts[n]. With NO_EXPERT, its results are left unwritten.
    Several splits are float32, unless `out_dtype` is bfloat16. That has the same range, and their
    roundings together err by as much as one more rounding of the total.
    """
    buffers = _stage_buffers(weight, tiling, x.dtype)
    tiles = len(x) // tiling.rows * (weight.padded_channels // tiling.channels)
    out: jax.Array = plgpu.kernel(
        partial(_kernel, tiling=tiling),
        out_type=jax.ShapeDtypeStruct(
            (tiling.splits, len(x), weight.padded_channels),
            out_dtype if tiling.splits == 1 or out_dtype == jnp.bfloat16 else jnp.float32,
        ),
        scratch_types=[
            buffers,
            plgpu.Barrier(num_arrivals=len(buffers), num_barriers=tiling.stages),
            plgpu.Barrier(num_arrivals=tiling.warpgroups, num_barriers=tiling.stages),
        ],
        grid=(tiling.splits, tiles),
        grid_names=("split", "tile"),
        num_threads=tiling.warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(x, weight, tile_experts)
    return out
