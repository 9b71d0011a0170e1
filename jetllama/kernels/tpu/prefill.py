"""Attention for prompts, with an online softmax. It is bound by the MXU and the vector unit.

A *visit* is an aligned tile of the batch's tokens with one sequence that has rows in it. The whole
tile is computed, and only that sequence's rows are kept. A grid step takes one visit for some KV heads,
and walks the strips that the visit sees, a *block* at a time:

    | block 1 | block 2 | ... | block 0 |      oldest strips on the left

Block 0 holds the tile's own positions, so it is the one that needs a causal mask. It also takes up
the strips that do not fill a block, and going first, it has no earlier softmax to rescale. That leaves
the other blocks with one size and, unless there is a window, no mask.

The schedule. A core's blocks, over all its steps, pass through a ring of buffers. A cursor in scalar
memory runs ahead of the arithmetic, and each time a block is begun it fetches one more. With two
cores, each takes every other tile and has a list of its own, so it knows which steps are to come.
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
    await_copies,
    await_several,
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
    inverse,
    join_lanes,
    lane_index,
    quotient,
    remainder,
    row_index,
    split_lanes,
    widen,
)
from jetllama.kernels.tpu.heads import join_heads, pick_halves, read_heads, swap_halves
from jetllama.kernels.tpu.launch import Launch, left_in_place, tile_size
from jetllama.kernels.tpu.work import LONGEST_DECODED, Tokens, compact

_MOST_ROWS = 1024  # Tokens times query heads, for one KV head.
_MOST_HEADS = 8  # KV heads in a step. They share its scalar work.
_MOST_TOKENS = 256
_OWN_STRIPS = _MOST_TOKENS // STRIP + 1  # The most that a tile's own positions can touch.
_BLOCK_STRIPS = 4
_WIDEST_BLOCK = _OWN_STRIPS + _BLOCK_STRIPS - 1
_RING = 4


class _Work(NamedTuple):
    """The cores' lists of visits, one after the other. All have the same room."""

    visits: Ref  # By core.
    tile: Ref  # After a list's end, its last tile again, so that no other is written.
    first_row: Ref  # Of the sequence, in the tile.
    rows: Ref
    position: Ref  # Of the first row.
    table_row: Ref
    table: Ref


class _Cursor(NamedTuple):
    """The next block to fetch, and the buffer that it will go into."""

    head_step: Ref
    visit: Ref  # In the core's list.
    block: Ref
    buffer: Ref


class _Scratch(NamedTuple):
    """The last four are [KV heads, group * tile, lanes]. `totals` and `sums` are over 2 ** peak."""

    blocks: Pages  # [ring, strips of a block, KV heads, ...]
    arrived: Ref  # A semaphore for each buffer.
    cursor: _Cursor
    queries: Ref
    peaks: Ref  # Equal along the lanes.
    totals: Ref  # Their lanes are added up only at the end.
    sums: Ref


class _Block(NamedTuple):
    """One head's. Narrow keys and values are the same rows."""

    keys: jax.Array  # [slots, register_lanes]
    values: jax.Array
    key_scales: jax.Array | None = None  # [1, slots]
    value_scales: jax.Array | None = None


class _Reach(NamedTuple):
    """The positions that a visit's rows see between them."""

    oldest: Scalar
    newest: Scalar

    @property
    def blocks(self) -> Scalar:
        strips = quotient(self.newest, STRIP) + 1 - quotient(self.oldest, STRIP)
        return 1 + quotient(jnp.maximum(strips - _OWN_STRIPS, 0), _BLOCK_STRIPS)

    def first_strip(self, block: Scalar) -> Scalar:
        place = jnp.where(block == 0, self.blocks, block) - 1
        return quotient(self.oldest, STRIP) + place * _BLOCK_STRIPS

    def strips(self, block: Scalar) -> Scalar:
        up_to_newest = quotient(self.newest, STRIP) + 1 - self.first_strip(block)
        return jnp.where(block == 0, up_to_newest, _BLOCK_STRIPS)

    def holds(self, positions: jax.Array) -> jax.Array:
        return jnp.logical_and(positions >= self.oldest, positions <= self.newest)


@dataclass(frozen=True)
class _Visit:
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
    def reach(self) -> _Reach:
        position = self.work.position[self.entry]
        return _Reach(
            self.geometry.oldest_seen(position), position + self.work.rows[self.entry] - 1
        )

    def fetch(self, head_step: Scalar, block: Scalar, buffer: Scalar) -> None:
        reach, table_row = self.reach, self.work.table_row[self.entry]
        heads = heads_of_step(self.kv_cache, head_step, self.heads)

        def start(n: int) -> None:
            strip = reach.first_strip(block) + n
            page, slot = locate(self.work.table, table_row, strip, self.geometry.page_size)
            source = part_of_page(self.kv_cache, page, heads, slot, STRIP)
            start_copy(source, at(self.scratch.blocks, buffer, n), self.scratch.arrived.at[buffer])

        for n in range(_WIDEST_BLOCK):
            pl.when(n < reach.strips(block))(partial(start, n))

    def stage_queries(self, queries: Ref, turns: Ref) -> None:
        geometry, scratch = self.geometry, self.scratch
        turned = read_heads(queries, geometry, turns[...] * geometry.query_scale)
        for index in range(self.heads * geometry.group):
            head, member = divmod(index, geometry.group)
            query = turned[index]
            if geometry.narrow:  # Its zeros meet the values, which share the keys' registers.
                query = pick_halves(query, jnp.zeros_like(query))
            scratch.queries[head, pl.ds(member * self.tile, self.tile)] = query.astype(
                geometry.dtype
            )

    def add_first_block(self, buffer: Scalar) -> None:
        """There is code for each even number of strips, so that at most one is wasted."""
        strips = self.reach.strips(0)
        await_several(at(self.scratch.blocks, buffer), strips, self.scratch.arrived.at[buffer])
        for width in range(2, _WIDEST_BLOCK + 1, 2):
            add = partial(self._add_strips, buffer, width, self.reach.first_strip(0), is_first=True)
            pl.when((strips + 1) & -2 == width)(partial(pl.loop(0, self.heads), add))

    def add_block(self, block: Scalar, buffer: Scalar) -> None:
        filled = at(self.scratch.blocks, buffer, pl.ds(0, _BLOCK_STRIPS))
        await_copies(filled, self.scratch.arrived.at[buffer])
        first_strip = self.reach.first_strip(block)
        add = partial(self._add_strips, buffer, _BLOCK_STRIPS, first_strip, is_first=False)
        pl.loop(0, self.heads)(add)

    def _add_strips(
        self, buffer: Scalar, width: int, first_strip: Scalar, head: Scalar, *, is_first: bool
    ) -> None:
        geometry, scratch, first_slot = self.geometry, self.scratch, first_strip * STRIP
        cached = self._read(at(scratch.blocks, buffer, pl.ds(0, width), head))
        scores = geometry.score(scratch.queries[head], cached.keys)
        if cached.key_scales is not None:
            scores *= cached.key_scales
        scores = geometry.capped(scores)
        if is_first or geometry.window is not None:
            scores = self._masked(scores, first_slot)
            cached = self._without_stale_values(cached, first_slot)

        peak = jnp.broadcast_to(scores.max(1, keepdims=True), (len(scores), LANES))
        if not is_first:
            peak = jnp.maximum(peak, scratch.peaks[head])
        weights = jnp.exp2(scores - widen(peak, width * STRIP))
        total = reduce(jnp.add, split_lanes(weights))
        if cached.value_scales is not None:
            weights *= cached.value_scales
        sums = geometry.mix(weights, cached.values)

        if not is_first:
            decay = jnp.exp2(scratch.peaks[head] - peak)
            total += scratch.totals[head] * decay
            sums += scratch.sums[head] * widen(decay, geometry.register_lanes)
        scratch.peaks[head], scratch.totals[head], scratch.sums[head] = peak, total, sums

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
        behind = top_row - first_slot - (lane_index(shape) - row_index(shape))
        by_member = scores.reshape(self.geometry.group, *shape)
        return jnp.where(self.geometry.visible(behind), by_member, MASKED).reshape(scores.shape)

    def _without_stale_values(self, cached: _Block, first_slot: Scalar) -> _Block:
        """A NaN would survive a weight of zero. A stale key spoils only its own, masked, score."""
        if cached.value_scales is None:
            fresh = self.reach.holds(first_slot + row_index(cached.values.shape))
            return cached._replace(values=jnp.where(fresh, cached.values, 0))
        fresh = self.reach.holds(first_slot + lane_index(cached.value_scales.shape))
        return cached._replace(value_scales=jnp.where(fresh, cached.value_scales, 0))

    def finish(self, out: Ref) -> None:
        geometry, scratch, results = self.geometry, self.scratch, []
        for head in range(self.heads):
            for member in range(geometry.group):
                rows = head, pl.ds(member * self.tile, self.tile)
                result = scratch.sums[rows] * inverse(scratch.totals[rows].sum(1, keepdims=True))
                if geometry.narrow:  # It is in the lanes of the values.
                    result = pick_halves(swap_halves(result), result)
                results.append(result)
        row = row_index(out.shape) - self.work.first_row[self.entry]
        is_own = (row >= 0) & (row < self.work.rows[self.entry])
        joined = join_heads(results, geometry, out.shape[1])
        out[...] = jnp.where(is_own, joined.astype(out.dtype), out[...])


def _kernel(
    work: _Work,
    queries: Ref,
    turns: Ref,
    kv_cache: Pages,
    others: Ref,  # The results of other tokens, in the same memory as `out`.
    out: Ref,
    scratch: _Scratch,
    *,
    geometry: Geometry,
) -> None:
    core, head_step, index = (pl.program_id(axis) for axis in range(3))
    visits, head_steps, cursor = work.visits[core], pl.num_programs(1), scratch.cursor

    def visit_number(number: Scalar) -> _Visit:
        return _Visit(geometry, work, kv_cache, scratch, _entry(work, core, number))

    def fetch_next() -> Scalar:
        """Returns the buffer after the one that it fills, which holds the oldest block."""
        heads, number, block, buffer = (ref[0] for ref in cursor)
        visit = visit_number(number)
        pl.when(heads < head_steps)(partial(visit.fetch, heads, block, buffer))
        ends_visit = block + 1 == visit.reach.blocks
        ends_list = ends_visit & (number + 1 == visits)  # It begins again, with the next heads.
        cursor.block[0] = jnp.where(ends_visit, 0, block + 1)
        cursor.visit[0] = jnp.where(ends_list, 0, number + ends_visit.astype(jnp.int32))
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
        out[...] = others[...]

    @pl.when(index < visits)
    def _() -> None:
        pl.when((index == 0) & (head_step == 0))(fill_ring)
        visit = visit_number(index)
        visit.stage_queries(queries, turns)
        visit.add_first_block(buffer=fetch_next())

        @pl.loop(1, visit.reach.blocks)
        def _(block: Scalar) -> None:
            visit.add_block(block, buffer=fetch_next())

        visit.finish(out)


def _entry(work: _Work, core: Scalar, index: Scalar) -> Scalar:
    return core * (work.tile.shape[0] // work.visits.shape[0]) + index


def _list_work(tokens: Tokens, batch: Batch, tile: int, cores: int) -> _Work:
    size = len(tokens.index)
    room = min(batch.sequences, size // (LONGEST_DECODED + 1)) + size // tile
    tiles, in_tile = tokens.index // tile, tokens.index % tile
    begins = tokens.prefilled & ((tokens.index == tokens.first) | (in_tile == 0))
    rows = jnp.minimum(tokens.left, tile - in_tile)
    columns = tiles, in_tile, rows, tokens.position, tokens.table_row

    def list_for(core: int) -> list[jax.Array]:
        chosen = begins & (tiles % cores == core)
        visited, *rest = compact(chosen, room, *columns)
        last = jnp.maximum(visited.max(), core)
        visits = chosen.sum(keepdims=True)
        return [visits, jnp.where(jnp.arange(room) < visits, visited, last), *rest]

    joined = map(jnp.concatenate, zip(*map(list_for, range(cores))))
    return _Work._make([*joined, batch.table.ravel()])


def _scratch_for(geometry: Geometry, heads: int, tile: int) -> _Scratch:
    rows = heads, geometry.group * tile
    return _Scratch(
        blocks=buffers_for(geometry, (_RING, _WIDEST_BLOCK), heads, STRIP),
        arrived=pltpu.SemaphoreType.DMA((_RING,)),
        cursor=_Cursor._make(pltpu.SMEM((1,), jnp.int32) for _ in _Cursor._fields),
        queries=pltpu.VMEM((*rows, geometry.register_lanes), geometry.dtype),
        peaks=pltpu.VMEM((*rows, LANES), jnp.float32),
        totals=pltpu.VMEM((*rows, LANES), jnp.float32),
        sums=pltpu.VMEM((*rows, geometry.register_lanes), jnp.float32),
    )


def _bytes_per_head(geometry: Geometry, tile: int) -> int:
    """In VMEM: its part of the ring, its softmaxes, and five copies of its queries or results."""
    lanes = geometry.register_lanes
    row = 4 * (2 * LANES + lanes) + 5 * lanes * jnp.dtype(geometry.dtype).itemsize
    return int(_RING * _WIDEST_BLOCK * geometry.strip_bytes(1) + geometry.group * tile * row)


def attend(
    columns: jax.Array,
    turns: jax.Array,
    others: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    tokens: Tokens,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """Fills in the rows of `others` that belong to prompts."""
    size = len(columns)
    tile = tile_size(size, min(_MOST_ROWS // geometry.group, _MOST_TOKENS))
    fitting = launch.vmem_bytes * 3 // 5 // _bytes_per_head(geometry, tile)
    heads = geometry.heads_per_step(min(fitting, _MOST_HEADS))
    cores, head_steps = min(launch.cores, size // tile), geometry.kv_heads // heads
    lanes = geometry.aligned(heads) * geometry.group * geometry.head_lanes
    work = _list_work(tokens, batch, tile, cores)

    def place_of_queries(
        core: Scalar, heads: Scalar, index: Scalar, work: _Work
    ) -> tuple[Scalar, ...]:
        return work.tile[_entry(work, core, index)], heads

    def place_of_turns(core: Scalar, _: Scalar, index: Scalar, work: _Work) -> tuple[Scalar, ...]:
        return 0, work.tile[_entry(work, core, index)], 0

    block = pl.BlockSpec((tile, lanes), place_of_queries)
    inputs = (work, columns, turns, launch.in_hbm(kv_cache))
    out: jax.Array = launch.call(
        partial(_kernel, geometry=geometry),
        name="prefill_attention",
        grid=(cores, head_steps, work.visits.max()),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=[
            block,
            pl.BlockSpec((2, tile, geometry.register_lanes), place_of_turns),
            left_in_place(kv_cache),
            block,
        ],
        out_specs=block,
        out_shape=launch.result(others.shape, others.dtype),
        scratch=_scratch_for(geometry, heads, tile),
        aliases={len(jax.tree.leaves(inputs)): 0},
    )(*inputs, others)
    return out
