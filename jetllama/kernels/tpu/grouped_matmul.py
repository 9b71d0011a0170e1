"""The grouped matmul of a mixture of experts: each row is multiplied by its own expert's weight.

The schedule. XLA sorts the rows by expert, and pads each expert's rows to whole row tiles, so that
a tile has one expert. The grid is (channel tile, row tile, depth tile), and a table in scalar
memory says whose weight a row tile fetches. The grid has room for the most tiles that any routing
could need. Steps past the last one in use name the blocks that are in VMEM already, so they fetch
nothing, and they do no arithmetic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.backend import NO_EXPERT
from jetllama.kernels.portable.operations import split_experts
from jetllama.kernels.tpu import blockwise_matmul
from jetllama.kernels.tpu.blockwise_matmul import BlockwiseWeight, Tile
from jetllama.kernels.tpu.geometry import LANES, Ref, Scalar
from jetllama.kernels.tpu.launch import Launch
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import BLOCK
from jetllama.util.arrays import Leaf, ceil_div, pad_to, round_up

_ROW_MULTIPLE = 16  # The rows in a register of bfloat16.
_BLOCKWISE_MULTIPLE = 256  # A blockwise tile's depth and channels are multiples of this.

# Limits on a tile. They keep its buffers within half of v4's 16 MiB of VMEM, which leaves the rest
# for the compiler's own copies, such as quantized weights converted to the type of x.
_MAX_ROWS = 256
_MAX_CHANNELS = 1024
_MAX_DEPTH_BYTES = 2048  # One row of a tile of x: 1,024 columns of bfloat16, or 512 of float32.


class PlainExperts(struct.PyTreeNode):
    """Unquantized or per-channel weights, transposed and padded. In the kernel, one tile's refs."""

    values: Leaf  # [experts, in, out]
    scales: Leaf | None  # float32 [experts, 1, out]
    channels: int = struct.field(pytree_node=False)  # `out`, before padding.


Experts = PlainExperts | BlockwiseWeight  # Here both have a leading axis of experts.


class PackedExperts(struct.PyTreeNode):
    weights: Experts
    # How many experts the rows are spread over, with those that other devices hold.
    total: int = struct.field(pytree_node=False)

    def shared_among(self, devices: int) -> Self:
        """Implements `models.experts.SizedByRouting`."""
        return self.replace(total=self.total * devices)


def pack(stacked: Matrix, count: int) -> PackedExperts:
    """Lays stored weights out for the kernel."""
    return PackedExperts(_lay_out(stacked, count), total=count)


def _lay_out(stacked: Matrix, count: int) -> Experts:
    experts = split_experts(stacked, count)
    if isinstance(experts, QuantizedArray) and experts.blockwise:
        each = [jax.tree.map(lambda leaf, n=n: leaf[n], experts) for n in range(count)]
        packed = map(blockwise_matmul.pack, each)
        joined: BlockwiseWeight = jax.tree.map(
            lambda *leaves: leaves[0].__array_namespace__().stack(leaves), *packed
        )
        return joined
    values, *scales = jax.tree.leaves(experts)
    _, channels, columns = values.shape
    padded = round_up(channels, LANES)
    return PlainExperts(
        values=pad_to(values, count, padded, round_up(columns, LANES)).swapaxes(1, 2),
        scales=pad_to(scales[0], count, padded).swapaxes(1, 2) if scales else None,
        channels=channels,
    )


class _Routing(NamedTuple):
    destinations: jax.Array  # [rows]: each row's sorted index; past the end for NO_EXPERT.
    tile_experts: jax.Array  # [row tiles]
    tiles_used: jax.Array  # [1]


def _sort(experts: jax.Array, count: int, tile_rows: int) -> _Routing:
    rows = len(experts)
    max_tiles = (rows + min(rows, count) * (tile_rows - 1)) // tile_rows
    one_hot = experts[:, None] == jnp.arange(count)
    tiles_each = (one_hot.sum(0) + tile_rows - 1) // tile_rows
    ends = jnp.cumsum(tiles_each)
    destinations = (ends - tiles_each) * tile_rows + jnp.cumsum(one_hot, axis=0) - 1
    own_destinations = jnp.where(one_hot, destinations, 0).sum(1)
    tile_experts = (jnp.arange(max_tiles)[:, None] >= ends[:-1]).sum(1)
    own_destinations = jnp.where(experts == NO_EXPERT, max_tiles * tile_rows, own_destinations)
    return _Routing(own_destinations, tile_experts, tiles_used=ends[-1:])


def _largest_divisor(size: int, multiple: int, limit: int) -> int:
    return max(each for each in range(multiple, limit + 1, multiple) if size % each == 0)


def _multiply_plain(
    x: Ref,
    weight: PlainExperts,
    out: Ref,
    acc: Ref,
    precision: Any,
    depth_step: Scalar,
    depth_steps: Scalar,
) -> None:
    """Multiplies one tile in VMEM, like `blockwise_matmul.multiply_tile`."""

    @pl.when(depth_step == 0)
    def clear_acc() -> None:
        acc[...] = jnp.zeros(acc.shape, jnp.float32)

    values = weight.values[...].astype(x.dtype)
    acc[...] += jnp.dot(x[...], values, precision=precision, preferred_element_type=jnp.float32)

    @pl.when(depth_step == depth_steps - 1)
    def write_result() -> None:
        scaled = acc[...] if weight.scales is None else acc[...] * weight.scales[...]
        out[...] = scaled.astype(out.dtype)


def _kernel(
    _tile_experts: Ref,
    tiles_used: Ref,
    x: Ref,
    weight: Experts,
    out: Ref,
    scratch: Any,
    *,
    multiply: Callable[..., None],
    precision: Any,
) -> None:
    depth_step, depth_steps = pl.program_id(2), pl.num_programs(2)

    @pl.when(pl.program_id(1) < tiles_used[0])
    def in_use() -> None:
        multiply(x, weight, out, scratch, precision, depth_step, depth_steps)


def _specs(
    weights: Experts, tile: Tile, depth_steps: int
) -> tuple[pl.BlockSpec, Any, pl.BlockSpec]:
    """The block specs of x, the weights and the result."""

    def block(row: Scalar, depth: Scalar, tiles_used: Ref) -> tuple[Scalar, Scalar]:
        """The step's row and depth tiles. Steps past the tiles in use repeat the last step's."""
        last = jnp.maximum(tiles_used[0] - 1, 0)
        return jnp.minimum(row, last), jnp.where(row <= last, depth, depth_steps - 1)

    def x_index_map(_: Scalar, row: Scalar, depth: Scalar, __: Ref, used: Ref) -> Any:
        return block(row, depth, used)

    def out_index_map(channel: Scalar, row: Scalar, depth: Scalar, _: Ref, used: Ref) -> Any:
        return block(row, depth, used)[0], channel

    def weight_spec(array: Leaf) -> pl.BlockSpec:
        per_channel = array.shape[1] == 1

        def weight_index_map(
            channel: Scalar, row: Scalar, depth: Scalar, experts: Ref, used: Ref
        ) -> Any:
            row, depth = block(row, depth, used)
            return experts[row], 0 if per_channel else depth, channel

        return pl.BlockSpec(
            (None, ceil_div(array.shape[1], depth_steps), tile.channels), weight_index_map
        )

    return (
        pl.BlockSpec((tile.rows, tile.depth), x_index_map),
        jax.tree.map(weight_spec, weights),
        pl.BlockSpec((tile.rows, tile.channels), out_index_map),
    )


def matmul(
    x: jax.Array, packed: PackedExperts, experts: jax.Array, precision: Any, launch: Launch
) -> jax.Array:
    """Implements `Backend.grouped_matmul`."""
    weights = packed.weights
    if isinstance(weights, BlockwiseWeight):
        count, blocks, channels = weights.scales.shape
        columns, multiple = blocks * BLOCK, _BLOCKWISE_MULTIPLE
    else:
        count, columns, channels = weights.values.shape
        multiple = LANES
    # A row tile holds twice an expert's average rows, so few experts need two and are read twice.
    tile = Tile(
        rows=min(round_up(ceil_div(2 * len(x), packed.total), _ROW_MULTIPLE), _MAX_ROWS),
        depth=_largest_divisor(columns, multiple, _MAX_DEPTH_BYTES // x.dtype.itemsize),
        channels=_largest_divisor(channels, multiple, _MAX_CHANNELS),
    )
    multiply: Callable[..., None] = _multiply_plain
    scratch: Any = pltpu.VMEM((tile.rows, tile.channels), jnp.float32)
    if isinstance(weights, BlockwiseWeight):
        multiply = blockwise_matmul.multiply_tile
        scratch = blockwise_matmul.scratch_for(tile, weights)

    destinations, tile_experts, tiles_used = _sort(experts, count, tile.rows)
    size = len(tile_experts) * tile.rows
    sources = jnp.zeros(size, jnp.int32).at[destinations].set(jnp.arange(len(x)), mode="drop")
    x_spec, weight_specs, out_spec = _specs(weights, tile, columns // tile.depth)
    out: jax.Array = pl.pallas_call(
        partial(_kernel, multiply=multiply, precision=precision),
        jax.ShapeDtypeStruct((size, channels), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(channels // tile.channels, len(tile_experts), columns // tile.depth),
            in_specs=[x_spec, weight_specs],
            out_specs=out_spec,
            scratch_shapes=[scratch],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary"),
            disable_bounds_checks=not launch.bounds_checks,
            vmem_limit_bytes=launch.vmem_bytes,
        ),
        interpret=launch.interpret,
        name="grouped_matmul",
    )(tile_experts, tiles_used, pad_to(x, len(x), columns)[sources], weights)
    return out.at[destinations].get(mode="fill", fill_value=0)[:, : weights.channels]
