"""Prefill attention, with an online softmax. It is bound by the MXU and the vector unit.

A *work item* pairs an aligned tile of the batch's tokens with one sequence that has rows in it. The
whole tile is computed, and only that sequence's rows are kept. A grid step takes one item for some
KV heads, and walks the strips that the item attends to, a *block* at a time:

    | block 1 | block 2 | ... | block 0 |      oldest strips on the left

Block 0 holds the tile's own positions, so it is the one that needs a causal mask. It also takes up
the strips that do not fill a block, and going first, it has no earlier softmax to rescale. That
leaves the other blocks with one size and, unless there is a window, no mask.

The schedule. A core's blocks, over all its steps, pass through a ring of buffers. A cursor in
scalar memory runs ahead of the arithmetic, and fetches one more block each time one is begun. With
two cores, each takes every other tile and has its own list, so it knows which steps are to come.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.copies import (
    at,
    await_buffers,
    await_copies,
    buffers_for,
    heads_of_step,
    locate,
    part_of_page,
    start_copy,
)
from jetllama.kernels.tpu.geometry import (
    LANES,
    MASKED,
    STRIP,
    Geometry,
    Ref,
    Scalar,
    join_lanes,
    lane_index,
    quotient,
    reciprocal,
    remainder,
    repeat_lanes,
    row_index,
    split_lanes,
)
from jetllama.kernels.tpu.heads import join_heads, pick_halves, read_heads, swap_halves
from jetllama.kernels.tpu.launch import Launch, manual_dma_specs, tile_size
from jetllama.kernels.tpu.work import MAX_DECODE_QUERY_LEN, TokenInfo, compact

_MAX_ROWS = 1024  # Tokens times query heads, for one KV head.
_MAX_HEADS = 8  # KV heads in a grid step. They share its scalar work.
_MAX_TOKENS = 256
_OWN_STRIPS = _MAX_TOKENS // STRIP + 1  # The most strips that a tile's own positions touch.
_BLOCK_STRIPS = 4
_MAX_BLOCK_STRIPS = _OWN_STRIPS + _BLOCK_STRIPS - 1
_RING = 4


class _Work(NamedTuple):
    """The cores' lists of work items, one after the other. All have the same capacity."""

    item_count: Ref  # The length of each core's list.
    tile: Ref  # Past a list's end, its last tile repeats, so that no other tile is written.
    first_row: Ref  # The sequence's first row in the tile.
    rows: Ref
    position: Ref  # The position of that first row.
    table_offset: Ref
    table: Ref


class _Cursor(NamedTuple):
    """The next block to fetch, and the buffer that it will go into."""

    head_step: Ref
    item: Ref  # An index into the core's list.
    block: Ref
    buffer: Ref


class _Scratch(NamedTuple):
    """The last four fields are [KV heads, group * tile, lanes].

    `row_sum` and `acc` are divided by 2 ** row_max.
    """

    blocks: Pages  # [ring, strips of a block, KV heads, ...]
    semaphores: Ref  # A semaphore for each buffer.
    cursor: _Cursor
    queries: Ref
    row_max: Ref  # Equal along the lanes.
    row_sum: Ref  # Its lanes are added up only at the end.
    acc: Ref


class _Block(NamedTuple):
    """One head's keys and values in a block. For a narrow head, both are the same rows."""

    keys: jax.Array  # [slots, register_lanes]
    values: jax.Array
    key_scales: jax.Array | None = None  # [1, slots]
    value_scales: jax.Array | None = None


class _KvRange(NamedTuple):
    """The range of positions that at least one of a work item's rows attends to."""

    oldest: Scalar
    newest: Scalar

    @property
    def blocks(self) -> Scalar:
        strips = quotient(self.newest, STRIP) + 1 - quotient(self.oldest, STRIP)
        return 1 + quotient(jnp.maximum(strips - _OWN_STRIPS, 0), _BLOCK_STRIPS)

    def first_strip(self, block: Scalar) -> Scalar:
        order = jnp.where(block == 0, self.blocks, block) - 1
        return quotient(self.oldest, STRIP) + order * _BLOCK_STRIPS

    def strips(self, block: Scalar) -> Scalar:
        up_to_newest = quotient(self.newest, STRIP) + 1 - self.first_strip(block)
        return jnp.where(block == 0, up_to_newest, _BLOCK_STRIPS)

    def contains(self, positions: jax.Array) -> jax.Array:
        return jnp.logical_and(positions >= self.oldest, positions <= self.newest)


@dataclass(frozen=True)
class _WorkItem:
    geometry: Geometry
    work: _Work
    kv_cache: Pages
    scratch: _Scratch
    entry: Scalar

    @property
    def heads(self) -> int:
        return int(self.scratch.queries.shape[0])

    @property
    def tile(self) -> int:
        return int(self.scratch.queries.shape[1]) // self.geometry.group

    @property
    def kv_range(self) -> _KvRange:
        position = self.work.position[self.entry]
        return _KvRange(
            self.geometry.window_start(position), position + self.work.rows[self.entry] - 1
        )

    def fetch(self, head_step: Scalar, block: Scalar, buffer: Scalar) -> None:
        kv_range, table_offset = self.kv_range, self.work.table_offset[self.entry]
        heads = heads_of_step(self.kv_cache, head_step, self.heads)

        def start(n: int) -> None:
            strip = kv_range.first_strip(block) + n
            page, slot = locate(self.work.table, table_offset, strip, self.geometry.page_size)
            source = part_of_page(self.kv_cache, page, heads, slot, STRIP)
            start_copy(
                source, at(self.scratch.blocks, buffer, n), self.scratch.semaphores.at[buffer]
            )

        for n in range(_MAX_BLOCK_STRIPS):
            pl.when(n < kv_range.strips(block))(partial(start, n))

    def stage_queries(self, queries: Ref, cos_sin: Ref) -> None:
        geometry, scratch = self.geometry, self.scratch
        rotated = read_heads(queries, geometry, cos_sin[...] * geometry.query_scale)
        for index in range(self.heads * geometry.group):
            head, member = divmod(index, geometry.group)
            query = rotated[index]
            if geometry.narrow:  # Zeros cancel the values, which share the keys' registers.
                query = pick_halves(query, jnp.zeros_like(query))
            scratch.queries[head, pl.ds(member * self.tile, self.tile)] = query.astype(
                geometry.dtype
            )

    def add_first_block(self, buffer: Scalar) -> None:
        """There is code for each even number of strips, so that at most one is wasted."""
        strips = self.kv_range.strips(0)
        await_buffers(at(self.scratch.blocks, buffer), strips, self.scratch.semaphores.at[buffer])
        for width in range(2, _MAX_BLOCK_STRIPS + 1, 2):
            add = partial(
                self._add_strips, buffer, width, self.kv_range.first_strip(0), is_first=True
            )
            pl.when((strips + 1) & -2 == width)(partial(pl.loop(0, self.heads), add))

    def add_block(self, block: Scalar, buffer: Scalar) -> None:
        filled = at(self.scratch.blocks, buffer, pl.ds(0, _BLOCK_STRIPS))
        await_copies(filled, self.scratch.semaphores.at[buffer])
        first_strip = self.kv_range.first_strip(block)
        add = partial(self._add_strips, buffer, _BLOCK_STRIPS, first_strip, is_first=False)
        pl.loop(0, self.heads)(add)

    def _add_strips(
        self, buffer: Scalar, width: int, first_strip: Scalar, head: Scalar, *, is_first: bool
    ) -> None:
        geometry, scratch, first_slot = self.geometry, self.scratch, first_strip * STRIP
        cached = self._read(at(scratch.blocks, buffer, pl.ds(0, width), head))
        scores = geometry.dot_keys(scratch.queries[head], cached.keys)
        if cached.key_scales is not None:
            scores *= cached.key_scales
        scores = geometry.apply_softcap(scores)
        if is_first or geometry.window is not None:
            scores = self._masked(scores, first_slot)
            cached = self._without_stale_values(cached, first_slot)

        row_max = jnp.broadcast_to(scores.max(1, keepdims=True), (len(scores), LANES))
        if not is_first:
            row_max = jnp.maximum(row_max, scratch.row_max[head])
        weights = jnp.exp2(scores - repeat_lanes(row_max, width * STRIP))
        row_sum = reduce(jnp.add, split_lanes(weights))
        if cached.value_scales is not None:
            weights *= cached.value_scales
        acc = geometry.dot_values(weights, cached.values)

        if not is_first:
            rescale = jnp.exp2(scratch.row_max[head] - row_max)
            row_sum += scratch.row_sum[head] * rescale
            acc += scratch.acc[head] * repeat_lanes(rescale, geometry.register_lanes)
        scratch.row_max[head], scratch.row_sum[head], scratch.acc[head] = row_max, row_sum, acc

    def _read(self, strips: Pages) -> _Block:
        count, lanes = strips.values.shape[0], self.geometry.register_lanes
        rows = strips.values[...].reshape(count * STRIP, -1)
        keys, values = rows[:, :lanes], rows[:, -lanes:]
        if strips.scales is None:
            return _Block(keys, values)
        key_scales, value_scales = (
            join_lanes([strips.scales[n, pl.ds(half, 1)] for n in range(count)]) for half in (0, 1)
        )
        return _Block(keys, values, key_scales, value_scales)

    def _masked(self, scores: jax.Array, first_slot: Scalar) -> jax.Array:
        shape = self.tile, scores.shape[1]
        top_row = self.work.position[self.entry] - self.work.first_row[self.entry]
        distance = top_row - first_slot - (lane_index(shape) - row_index(shape))
        by_member = scores.reshape(self.geometry.group, *shape)
        return jnp.where(self.geometry.visible(distance), by_member, MASKED).reshape(scores.shape)

    def _without_stale_values(self, cached: _Block, first_slot: Scalar) -> _Block:
        """A NaN would survive a weight of zero. A stale key spoils only its own, masked, score."""
        if cached.value_scales is None:
            is_valid = self.kv_range.contains(first_slot + row_index(cached.values.shape))
            return cached._replace(values=jnp.where(is_valid, cached.values, 0))
        is_valid = self.kv_range.contains(first_slot + lane_index(cached.value_scales.shape))
        return cached._replace(value_scales=jnp.where(is_valid, cached.value_scales, 0))

    def finish(self, out: Ref) -> None:
        geometry, scratch, results = self.geometry, self.scratch, []
        for head in range(self.heads):
            for member in range(geometry.group):
                rows = head, pl.ds(member * self.tile, self.tile)
                result = scratch.acc[rows] * reciprocal(scratch.row_sum[rows].sum(1, keepdims=True))
                if geometry.narrow:  # The result is in the values' half of the lanes.
                    result = pick_halves(swap_halves(result), result)
                results.append(result)
        row = row_index(out.shape) - self.work.first_row[self.entry]
        is_own = (row >= 0) & (row < self.work.rows[self.entry])
        joined = join_heads(results, geometry, out.shape[1])
        out[...] = jnp.where(is_own, joined.astype(out.dtype), out[...])


def _kernel(
    work: _Work,
    queries: Ref,
    cos_sin: Ref,
    kv_cache: Pages,
    decode_out: Ref,  # The decode kernel's results, in the same memory as `out`.
    out: Ref,
    scratch: _Scratch,
    *,
    geometry: Geometry,
) -> None:
    core, head_step, index = (pl.program_id(axis) for axis in range(3))
    item_count, head_steps, cursor = work.item_count[core], pl.num_programs(1), scratch.cursor

    def item_at(number: Scalar) -> _WorkItem:
        return _WorkItem(geometry, work, kv_cache, scratch, _entry(work, core, number))

    def fetch_next() -> Scalar:
        """Fetches one more block. Returns the next buffer, which holds the oldest block."""
        heads, number, block, buffer = (ref[0] for ref in cursor)
        item = item_at(number)
        pl.when(heads < head_steps)(partial(item.fetch, heads, block, buffer))
        ends_item = block + 1 == item.kv_range.blocks
        ends_list = ends_item & (number + 1 == item_count)  # The list restarts for the next heads.
        cursor.block[0] = jnp.where(ends_item, 0, block + 1)
        cursor.item[0] = jnp.where(ends_list, 0, number + ends_item.astype(jnp.int32))
        cursor.head_step[0] = heads + ends_list.astype(jnp.int32)
        cursor.buffer[0] = oldest = remainder(buffer + 1, _RING)
        return oldest

    def fill_ring() -> None:
        for ref in cursor:
            ref[0] = 0

        @pl.loop(0, _RING - 1)
        def _(_: Scalar) -> None:
            fetch_next()

    entry = _entry(work, core, index)

    @pl.when((index == 0) | (work.tile[entry] != work.tile[jnp.maximum(entry - 1, 0)]))
    def _() -> None:
        out[...] = decode_out[...]

    @pl.when(index < item_count)
    def _() -> None:
        pl.when((index == 0) & (head_step == 0))(fill_ring)
        item = item_at(index)
        item.stage_queries(queries, cos_sin)
        item.add_first_block(buffer=fetch_next())

        @pl.loop(1, item.kv_range.blocks)
        def _(block: Scalar) -> None:
            item.add_block(block, buffer=fetch_next())

        item.finish(out)


def _entry(work: _Work, core: Scalar, index: Scalar) -> Scalar:
    return core * (work.tile.shape[0] // work.item_count.shape[0]) + index


def _list_work(tokens: TokenInfo, batch: Batch, tile: int, cores: int) -> _Work:
    size = len(tokens.index)
    capacity = min(batch.sequences, size // (MAX_DECODE_QUERY_LEN + 1)) + size // tile
    tiles, in_tile = tokens.index // tile, tokens.index % tile
    begins = tokens.is_prefill & ((tokens.index == tokens.first) | (in_tile == 0))
    rows = jnp.minimum(tokens.remaining, tile - in_tile)
    columns = tiles, in_tile, rows, tokens.position, tokens.table_offset

    def list_for(core: int) -> list[jax.Array]:
        chosen = begins & (tiles % cores == core)
        item_tiles, *rest = compact(chosen, capacity, *columns)
        last = jnp.maximum(item_tiles.max(), core)
        item_count = chosen.sum(keepdims=True)
        return [item_count, jnp.where(jnp.arange(capacity) < item_count, item_tiles, last), *rest]

    joined = map(jnp.concatenate, zip(*map(list_for, range(cores))))
    return _Work._make([*joined, batch.table.ravel()])


def _scratch_for(geometry: Geometry, heads: int, tile: int) -> _Scratch:
    rows = heads, geometry.group * tile
    return _Scratch(
        blocks=buffers_for(geometry, (_RING, _MAX_BLOCK_STRIPS), heads, STRIP),
        semaphores=pltpu.SemaphoreType.DMA((_RING,)),
        cursor=_Cursor._make(pltpu.SMEM((1,), jnp.int32) for _ in _Cursor._fields),
        queries=pltpu.VMEM((*rows, geometry.register_lanes), geometry.dtype),
        row_max=pltpu.VMEM((*rows, LANES), jnp.float32),
        row_sum=pltpu.VMEM((*rows, LANES), jnp.float32),
        acc=pltpu.VMEM((*rows, geometry.register_lanes), jnp.float32),
    )


def _bytes_per_head(geometry: Geometry, tile: int) -> int:
    """A KV head's VMEM: its part of the ring, its softmaxes, and 5 query or result buffers."""
    lanes = geometry.register_lanes
    row = 4 * (2 * LANES + lanes) + 5 * lanes * jnp.dtype(geometry.dtype).itemsize
    return int(_RING * _MAX_BLOCK_STRIPS * geometry.strip_bytes(1) + geometry.group * tile * row)


def attend(
    columns: jax.Array,
    cos_sin: jax.Array,
    decode_out: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    tokens: TokenInfo,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """Fills in the rows of `decode_out` that belong to prefill tokens."""
    size = len(columns)
    tile = tile_size(size, min(_MAX_ROWS // geometry.group, _MAX_TOKENS))
    fitting = launch.vmem_bytes * 3 // 5 // _bytes_per_head(geometry, tile)
    heads = geometry.heads_per_step(min(fitting, _MAX_HEADS))
    cores, head_steps = min(launch.cores, size // tile), geometry.kv_heads // heads
    lanes = geometry.padded_heads(heads) * geometry.group * geometry.head_lanes
    work = _list_work(tokens, batch, tile, cores)

    def query_index_map(
        core: Scalar, heads: Scalar, index: Scalar, work: _Work
    ) -> tuple[Scalar, ...]:
        return work.tile[_entry(work, core, index)], heads

    def rope_index_map(core: Scalar, _: Scalar, index: Scalar, work: _Work) -> tuple[Scalar, ...]:
        return 0, work.tile[_entry(work, core, index)], 0

    block = pl.BlockSpec((tile, lanes), query_index_map)
    inputs = (work, columns, cos_sin, launch.in_hbm(kv_cache))
    out: jax.Array = launch.call(
        partial(_kernel, geometry=geometry),
        name="prefill_attention",
        grid=(cores, head_steps, work.item_count.max()),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=[
            block,
            pl.BlockSpec((2, tile, geometry.register_lanes), rope_index_map),
            manual_dma_specs(kv_cache),
            block,
        ],
        out_specs=block,
        out_shape=launch.result(decode_out.shape, decode_out.dtype),
        scratch=_scratch_for(geometry, heads, tile),
        aliases={len(jax.tree.leaves(inputs)): 0},
    )(*inputs, decode_out)
    return out
