"""Attention for prompts, with an online softmax. It is bound by the MXU and the vector unit.

A *visit* is an aligned tile of the batch's tokens with one sequence that has rows in it. The whole
tile is computed, and only that sequence's rows are kept. A grid step takes one visit for one KV head,
and walks the strips that the visit sees, a *block* at a time.

The schedule. While one block is multiplied, DMAs fill the other of two buffers with the next, which
may be the next step's first. With two cores, each takes every other tile and has a list of its own,
so it knows which step comes next.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.copies import (
    at,
    await_several,
    buffers_for,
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
    row_index,
    split_lanes,
    widen,
)
from jetllama.kernels.tpu.heads import join_heads, pick_halves, read_heads, swap_halves
from jetllama.kernels.tpu.launch import Launch, left_in_place, tile_size
from jetllama.kernels.tpu.work import LONGEST_DECODED, Tokens, compact

_BLOCK_STRIPS = 4
_MOST_ROWS = 1024  # Tokens times query heads, in a step.
_MOST_TOKENS = 256


class _Work(NamedTuple):
    """The cores' lists of visits, one after the other. All have the same room."""

    visits: Ref  # By core.
    tile: Ref  # After a list's end, its last tile again, so that no other is written.
    first_row: Ref  # Of the sequence, in the tile.
    rows: Ref
    position: Ref  # Of the first row.
    table_row: Ref
    table: Ref


class _Scratch(NamedTuple):
    """The last four are [KV heads, group * tile, lanes]. `totals` and `sums` are over 2 ** peak."""

    blocks: Pages  # [2, strips of a block, KV heads, ...]
    arrived: Ref  # A semaphore for each buffer.
    next_buffer: Ref  # Where the coming step's first block is.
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
        return quotient(quotient(self.newest, STRIP) - self.first_strip(0), _BLOCK_STRIPS) + 1

    def first_strip(self, block: Scalar) -> Scalar:
        return quotient(self.oldest, STRIP) + block * _BLOCK_STRIPS

    def strips(self, block: Scalar) -> Scalar:
        left = quotient(self.newest, STRIP) + 1 - self.first_strip(block)
        return jnp.minimum(left, _BLOCK_STRIPS)

    def holds(self, positions: jax.Array) -> jax.Array:
        return jnp.logical_and(positions >= self.oldest, positions <= self.newest)


@dataclass(frozen=True)
class _Visit:
    geometry: Geometry
    work: _Work
    pool: Pages
    scratch: _Scratch
    entry: Scalar
    head_step: Scalar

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

    def fetch(self, block: Scalar, buffer: Scalar) -> None:
        reach, table_row = self.reach, self.work.table_row[self.entry]
        heads = pl.ds(self.head_step * self.heads, self.heads)

        def start(n: int) -> None:
            strip = reach.first_strip(block) + n
            page, slot = locate(self.work.table, table_row, strip, self.geometry.page_size)
            source = part_of_page(self.pool, page, heads, slot, STRIP)
            start_copy(source, at(self.scratch.blocks, buffer, n), self.scratch.arrived.at[buffer])

        for n in range(_BLOCK_STRIPS):
            pl.when(n < reach.strips(block))(partial(start, n))

    def begin(self, queries: Ref, turns: Ref) -> None:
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
        scratch.peaks[...] = jnp.full(scratch.peaks.shape, MASKED)
        scratch.totals[...] = jnp.zeros(scratch.totals.shape)
        scratch.sums[...] = jnp.zeros(scratch.sums.shape)

    def add_block(self, block: Scalar, buffer: Scalar) -> None:
        geometry, scratch, reach = self.geometry, self.scratch, self.reach
        await_several(at(scratch.blocks, buffer), reach.strips(block), scratch.arrived.at[buffer])
        shape, first_slot = (self.tile, _BLOCK_STRIPS * STRIP), reach.first_strip(block) * STRIP
        top_row = self.work.position[self.entry] - self.work.first_row[self.entry]
        visible = geometry.visible(top_row - first_slot + row_index(shape) - lane_index(shape))
        for head in range(self.heads):
            cached = self._read_block(buffer, head, first_slot)
            for member in range(geometry.group):
                rows = head, pl.ds(member * self.tile, self.tile)
                scores = geometry.score(scratch.queries[rows], cached.keys)
                if cached.key_scales is not None:
                    scores *= cached.key_scales
                scores = jnp.where(visible, geometry.capped(scores), MASKED)
                old_peak = scratch.peaks[rows]
                peak = jnp.maximum(old_peak, scores.max(1, keepdims=True))
                weights, decay = jnp.exp2(scores - widen(peak, shape[1])), jnp.exp2(old_peak - peak)
                scratch.peaks[rows] = peak
                total = reduce(jnp.add, split_lanes(weights))
                scratch.totals[rows] = scratch.totals[rows] * decay + total
                if cached.value_scales is not None:
                    weights *= cached.value_scales
                kept = scratch.sums[rows] * widen(decay, geometry.register_lanes)
                scratch.sums[rows] = kept + geometry.mix(weights, cached.values)

    def _read_block(self, buffer: Scalar, head: int, first_slot: Scalar) -> _Block:
        """Clears stale values or their scales, since a NaN would survive a weight of zero.

        A stale key spoils only its own score, which is masked.
        """
        geometry, blocks, lanes = self.geometry, self.scratch.blocks, self.geometry.register_lanes
        rows = blocks.values[buffer, :, head].reshape(_BLOCK_STRIPS * STRIP, -1)
        keys, values = (
            rows[:, :lanes].astype(geometry.dtype),
            rows[:, -lanes:].astype(geometry.dtype),
        )
        if blocks.scales is None:
            fresh = self.reach.holds(first_slot + row_index(values.shape))
            return _Block(keys, jnp.where(fresh, values, 0))
        key_scales, value_scales = (
            join_lanes(
                [blocks.scales[buffer, n, head, pl.ds(half, 1)] for n in range(_BLOCK_STRIPS)]
            )
            for half in (0, 1)
        )
        fresh = self.reach.holds(first_slot + lane_index(value_scales.shape))
        return _Block(keys, values, key_scales, jnp.where(fresh, value_scales, 0))

    def finish(self, out: Ref) -> None:
        geometry, scratch, results = self.geometry, self.scratch, []
        for head in range(self.heads):
            for member in range(geometry.group):
                rows = head, pl.ds(member * self.tile, self.tile)
                result = scratch.sums[rows] / scratch.totals[rows].sum(1, keepdims=True)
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
    pool: Pages,
    out: Ref,
    scratch: _Scratch,
    *,
    geometry: Geometry,
) -> None:
    core, head_step, index = (pl.program_id(axis) for axis in range(3))
    visits, first_entry = work.visits[core], _entry(work, core, 0)
    visit_of = partial(_Visit, geometry, work, pool, scratch)
    visit = visit_of(first_entry + index, head_step)

    # After its last visit, a core begins its list again with the next heads.
    wraps = index + 1 == visits
    next_entry = jnp.where(wraps, first_entry, visit.entry + 1)
    next_heads = head_step + wraps.astype(jnp.int32)
    has_next_step = next_heads < pl.num_programs(1)

    def add_block(block: Scalar, buffer: Scalar) -> Scalar:
        is_last = block + 1 == visit.reach.blocks
        coming = visit_of(
            jnp.where(is_last, next_entry, visit.entry), jnp.where(is_last, next_heads, head_step)
        )
        fetch = partial(coming.fetch, jnp.where(is_last, 0, block + 1), 1 - buffer)
        pl.when(~is_last | has_next_step)(fetch)
        visit.add_block(block, buffer)
        return 1 - buffer

    @pl.when(index < visits)
    def _() -> None:
        @pl.when((index == 0) & (head_step == 0))
        def _() -> None:
            scratch.next_buffer[0] = 0
            visit.fetch(0, 0)

        visit.begin(queries, turns)
        first = scratch.next_buffer[0]
        scratch.next_buffer[0] = lax.fori_loop(0, visit.reach.blocks, add_block, first)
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
        blocks=buffers_for(geometry, (2, _BLOCK_STRIPS), heads, STRIP),
        arrived=pltpu.SemaphoreType.DMA((2,)),
        next_buffer=pltpu.SMEM((1,), jnp.int32),
        queries=pltpu.VMEM((*rows, geometry.register_lanes), geometry.dtype),
        peaks=pltpu.VMEM((*rows, LANES), jnp.float32),
        totals=pltpu.VMEM((*rows, LANES), jnp.float32),
        sums=pltpu.VMEM((*rows, geometry.register_lanes), jnp.float32),
    )


def attend(
    columns: jax.Array,
    turns: jax.Array,
    pool: Pages,
    batch: Batch,
    tokens: Tokens,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """[T, the queries' columns]. Rows that belong to no prompt may hold anything."""
    size = len(columns)
    heads = geometry.heads_per_step(_MOST_ROWS // (geometry.group * _MOST_TOKENS))
    tile = tile_size(size, min(_MOST_ROWS // (heads * geometry.group), _MOST_TOKENS))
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
    out: jax.Array = launch.call(
        partial(_kernel, geometry=geometry),
        name="prefill_attention",
        grid=(cores, head_steps, work.visits.max()),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=[
            block,
            pl.BlockSpec((2, tile, geometry.register_lanes), place_of_turns),
            left_in_place(pool),
        ],
        out_specs=block,
        out_shape=jax.ShapeDtypeStruct((size, head_steps * lanes), geometry.dtype),
        scratch=_scratch_for(geometry, heads, tile),
    )(work, columns, turns, launch.in_hbm(pool))
    return out
