"""Turns new keys, quantizes them and their values, and writes them into their pages in place.

XLA's own scatter would copy the pool. A DMA cannot write one row either, so the kernel *patches*: it
reads the rows around the new ones, merges, and writes all back. A sequence that adds one token takes
a *lone* patch of 8 rows. A longer one takes a patch for each strip that it touches.

The schedule, for one tile of the batch's tokens:

1. Start reading the patches. A strip that is overwritten whole is not read.
2. While they travel, *stage* the tile: turn and quantize it into float32 rows, since only 32-bit
   rows can be loaded from any offset, as a patch needs them.
3. As each patch arrives, merge it and start writing it back. Lone ones go in groups, with no branch
   inside, so that their latencies overlap.
4. Wait for the writes. The next tile may patch the same strip.

Two sequences must not write into the same strip in one step. The scheduler copies a shared page first.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.arrays import ceil_div
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.copies import (
    at,
    await_copies,
    await_several,
    buffers_for,
    part_of_page,
    start_copy,
)
from jetllama.kernels.tpu.geometry import (
    DMA_ROWS,
    LANES,
    STRIP,
    Geometry,
    Ref,
    Scalar,
    join_lanes,
    lane_index,
    quotient,
    remainder,
    row_index,
    split_lanes,
)
from jetllama.kernels.tpu.heads import join_heads, read_heads
from jetllama.kernels.tpu.launch import Launch, left_in_place, tile_size
from jetllama.kernels.tpu.work import Tokens, bounds_by_tile, compact
from jetllama.quantization.schemes import vector_scales

_GROUP = 8  # Lone patches that are merged together.
_MARGIN = STRIP  # Staged rows before the tile and after it, into which a patch may reach.
_MOST_TOKENS = 512
_MOST_LANES = 1024  # Of the keys that one grid step takes.
_MOST_STRIPS = 32  # In flight at once.


class _Patches(NamedTuple):
    bounds: Ref  # By tile.
    token: Ref  # The first of its new tokens.
    count: Ref  # How many there are.
    page: Ref
    slot: Ref  # Of the first, in the page.


class _Work(NamedTuple):
    lone: _Patches
    strips: _Patches


class _Buffers(NamedTuple):
    patches: Pages
    read: Ref  # A semaphore for each group of lone patches, or for each strip.
    written: Ref  # One semaphore.


class _Scratch(NamedTuple):
    rows: Ref  # [heads, registers, margins + tile, 128]: each token's row of a page.
    scales: Ref  # [heads, 2, margins + tile, 128], equal along the lanes. None if not quantized.
    lone: _Buffers
    strips: _Buffers


@dataclass(frozen=True)
class _Patcher:
    """Carries out one tile's patches of one height. `index` counts from the tile's first."""

    patches: _Patches
    buffers: _Buffers
    staged: _Scratch
    pool: Pages
    heads: Any  # The pool's KV heads that this grid step takes.
    first: Scalar
    count: Scalar
    first_token: Scalar

    @classmethod
    def of(cls, patches: _Patches, buffers: _Buffers, staged: _Scratch, pool: Pages) -> "_Patcher":
        heads, _, rows, _ = staged.rows.shape
        tile = pl.program_id(1)
        first = patches.bounds[tile]
        return cls(
            patches,
            buffers,
            staged,
            pool,
            heads=pl.ds(pl.program_id(0) * heads, heads),
            first=first,
            count=patches.bounds[tile + 1] - first,
            first_token=tile * (rows - 2 * _MARGIN),
        )

    @property
    def height(self) -> int:
        return int(self.buffers.patches.values.shape[-2])

    def is_partial(self, index: Scalar) -> Scalar:
        return self.patches.count[self.first + index] < self.height

    def _in_pool(self, index: Scalar) -> Pages:
        page, slot = self.patches.page[self.first + index], self.patches.slot[self.first + index]
        top = pl.multiple_of(slot & -self.height, self.height)
        return part_of_page(self.pool, page, self.heads, top, self.height)

    def start_read(self, index: Scalar, buffer: Scalar, semaphore: Scalar) -> None:
        target = at(self.buffers.patches, buffer)
        start_copy(self._in_pool(index), target, self.buffers.read.at[semaphore])

    def start_write(self, index: Scalar, buffer: Scalar) -> None:
        start_copy(at(self.buffers.patches, buffer), self._in_pool(index), self.buffers.written)

    def await_writes(self, count: Scalar) -> None:
        await_several(self.buffers.patches, count, self.buffers.written)

    def merged(self, index: Scalar, buffer: Scalar, head: Scalar) -> Pages:
        """One head of a patch, with the new rows in it."""
        entry, is_lone = self.first + index, self.height == DMA_ROWS
        slot, count = self.patches.slot[entry], 1 if is_lone else self.patches.count[entry]
        offset = remainder(slot, self.height)
        token = _MARGIN + self.patches.token[entry] - self.first_token
        # One row is broadcast. Several are loaded so that the first lines up with its slot.
        source = pl.ds(token, 1) if is_lone else pl.ds(token - offset, self.height)

        def among_new(places: jax.Array, first: Scalar) -> jax.Array:
            if is_lone:
                return jnp.equal(places, first)
            return jnp.logical_and(places >= first, places < first + count)

        old = self.buffers.patches.values[buffer, head]
        new = join_lanes(list(self.staged.rows[head, :, source]))
        values = jnp.where(among_new(row_index(old.shape), offset), new, old.astype(jnp.float32))
        if self.staged.scales is None:
            return Pages(values.astype(old.dtype), None)

        def on_lanes(scales: jax.Array) -> jax.Array:
            diagonal = row_index(scales.shape) == lane_index(scales.shape)
            return scales if is_lone else jnp.where(diagonal, scales, 0).sum(0, keepdims=True)

        of_keys, of_values = (on_lanes(self.staged.scales[head, half, source]) for half in (0, 1))
        scales = jnp.where(row_index((2, STRIP)) == 0, of_keys, of_values)
        fresh = among_new(lane_index(scales.shape), remainder(slot, STRIP))
        old_scales = self.buffers.patches.scales[buffer, head]  # type: ignore[index]
        return Pages(values.astype(old.dtype), jnp.where(fresh, scales, old_scales))

    def store(self, buffer: Scalar, head: Scalar, merged: Pages) -> None:
        for ref, array in zip(jax.tree.leaves(self.buffers.patches), jax.tree.leaves(merged)):
            ref[buffer, head] = array


def _stage(keys: Ref, values: Ref, turns: Ref, staged: _Scratch, geometry: Geometry) -> None:
    tile = pl.ds(_MARGIN, keys.shape[0])
    pairs = zip(read_heads(keys, geometry, turns[...]), read_heads(values, geometry))
    for head, pair in zip(range(staged.rows.shape[0]), pairs):
        vectors = list(pair)
        if geometry.quantized:
            for half, vector in enumerate(pair):
                scales = vector_scales(vector)
                staged.scales[head, half, tile] = jnp.broadcast_to(scales, (len(scales), LANES))
                vectors[half] = jnp.round(vector / scales)
        row = join_heads(vectors, geometry, 2 * geometry.head_lanes)
        for register, part in enumerate(split_lanes(row)):
            staged.rows[head, register, tile] = part


def _group_count(lone: _Patcher) -> Scalar:
    return quotient(lone.count + _GROUP - 1, _GROUP)


def _read_lone(lone: _Patcher) -> None:
    @pl.loop(0, _group_count(lone))
    def _(group: Scalar) -> None:
        for index in (group * _GROUP + n for n in range(_GROUP)):
            pl.when(index < lone.count)(partial(lone.start_read, index, index, group))


def _patch_lone(lone: _Patcher) -> None:
    @pl.loop(0, _group_count(lone))
    def _(group: Scalar) -> None:
        members = [group * _GROUP + n for n in range(_GROUP)]
        arrived = at(lone.buffers.patches, pl.ds(0, jnp.minimum(lone.count - members[0], _GROUP)))
        await_copies(arrived, lone.buffers.read.at[group])
        # All loads come before any store, or the compiler would keep each patch's turn in order.
        # A group's spare buffers repeat its last patch, and are not written back.
        merged = [
            (index, head, lone.merged(jnp.minimum(index, lone.count - 1), index, head))
            for index in members
            for head in range(lone.staged.rows.shape[0])
        ]
        for index, head, patch in merged:
            lone.store(index, head, patch)
        for index in members:
            pl.when(index < lone.count)(partial(lone.start_write, index, index))


def _round_size(strips: _Patcher, done: Scalar) -> Scalar:
    return jnp.minimum(strips.count - done, strips.buffers.patches.values.shape[0])


def _read_strips(strips: _Patcher, done: Scalar) -> None:
    @pl.loop(0, _round_size(strips, done))
    def _(buffer: Scalar) -> None:
        index = done + buffer
        pl.when(strips.is_partial(index))(partial(strips.start_read, index, buffer, buffer))


def _patch_strips(strips: _Patcher) -> None:
    """In rounds of as many as there are buffers. The first round's reads have been started."""
    buffers = strips.buffers

    @pl.loop(0, strips.count, step=buffers.patches.values.shape[0])
    def _(done: Scalar) -> None:
        pl.when(done > 0)(partial(_read_strips, strips, done))

        @pl.loop(0, _round_size(strips, done))
        def _(buffer: Scalar) -> None:
            index = done + buffer
            arrive = partial(await_copies, at(buffers.patches, buffer), buffers.read.at[buffer])
            pl.when(strips.is_partial(index))(arrive)

            @pl.loop(0, strips.staged.rows.shape[0])
            def _(head: Scalar) -> None:
                strips.store(buffer, head, strips.merged(index, buffer, head))

            strips.start_write(index, buffer)

        strips.await_writes(_round_size(strips, done))


def _kernel(
    work: _Work,
    keys: Ref,
    values: Ref,
    turns: Ref,
    _: Pages,  # The same memory as `pool`.
    pool: Pages,
    scratch: _Scratch,
    *,
    geometry: Geometry,
) -> None:
    lone = _Patcher.of(work.lone, scratch.lone, scratch, pool)
    strips = _Patcher.of(work.strips, scratch.strips, scratch, pool)
    _read_lone(lone)
    _read_strips(strips, done=0)
    _stage(keys, values, turns, scratch, geometry)
    _patch_lone(lone)
    _patch_strips(strips)
    lone.await_writes(lone.count)


def _list_work(tokens: Tokens, batch: Batch, tile: int, page_size: int) -> _Work:
    size = len(tokens.index)
    in_strip, in_tile = tokens.position % STRIP, tokens.index % tile
    count = jnp.minimum(tokens.left, jnp.minimum(STRIP - in_strip, tile - in_tile))

    def patches(begins: jax.Array, most: int) -> _Patches:
        place = tokens.table_row + tokens.position // page_size
        columns = tokens.index, count, place, tokens.position % page_size
        token, counts, places, slot = compact(begins, min(most, size), *columns)
        page = batch.table.ravel()[places]
        return _Patches(bounds_by_tile(begins, tile), token, counts, page, slot)

    breaks = (tokens.index == tokens.first) | (in_strip == 0) | (in_tile == 0)
    return _Work(
        lone=patches(tokens.added == 1, batch.sequences),
        strips=patches(
            (tokens.added > 1) & breaks, 2 * batch.sequences + size // STRIP + size // tile
        ),
    )


def _scratch_for(geometry: Geometry, heads: int, tile: int, vmem_bytes: int) -> _Scratch:
    def buffers(count: int, rows: int, semaphores: int) -> _Buffers:
        return _Buffers(
            buffers_for(geometry, (count,), heads, rows),
            read=pltpu.SemaphoreType.DMA((semaphores,)),
            written=pltpu.SemaphoreType.DMA(()),
        )

    def staged(registers: int) -> Ref:
        return pltpu.VMEM((heads, registers, tile + 2 * _MARGIN, LANES), jnp.float32)

    strips = min(ceil_div(vmem_bytes // 8, geometry.strip_bytes(heads)), _MOST_STRIPS)
    return _Scratch(
        rows=staged(2 * geometry.head_lanes // LANES),
        scales=staged(2) if geometry.quantized else None,
        lone=buffers(tile, DMA_ROWS, semaphores=tile // _GROUP),
        strips=buffers(strips, STRIP, semaphores=strips),
    )


def write(
    columns: jax.Array,
    turns: jax.Array,
    pool: Pages,
    batch: Batch,
    tokens: Tokens,
    geometry: Geometry,
    launch: Launch,
) -> Pages:
    most_heads = min(_MOST_LANES // geometry.head_lanes, ceil_div(geometry.kv_heads, launch.cores))
    heads = geometry.heads_per_step(most_heads)
    lone_bytes = geometry.strip_bytes(heads) * DMA_ROWS // STRIP
    tile = tile_size(len(columns), min(launch.vmem_bytes // 8 // lone_bytes, _MOST_TOKENS))
    steps = geometry.kv_heads // heads

    def block_from(first: int) -> pl.BlockSpec:
        shape = (tile, geometry.aligned(heads) * geometry.head_lanes)
        return pl.BlockSpec(shape, lambda step, tile, _: (tile, first + step))

    work = _list_work(tokens, batch, tile, geometry.page_size)
    inputs = (work, columns, columns, turns)
    first_of_pool = len(jax.tree.leaves(inputs))
    written: Pages = launch.call(
        partial(_kernel, geometry=geometry),
        name="write_pages",
        grid=(steps, len(columns) // tile),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            block_from(steps * geometry.group),  # Keys come after the queries,
            block_from(steps * (geometry.group + 1)),  # and values after the keys.
            pl.BlockSpec((2, tile, geometry.register_lanes), lambda _, tile, __: (0, tile, 0)),
            left_in_place(pool),
        ],
        out_specs=left_in_place(pool),
        out_shape=launch.result_in_hbm(pool),
        scratch=_scratch_for(geometry, heads, tile, launch.vmem_bytes),
        aliases={first_of_pool + n: n for n in range(len(jax.tree.leaves(pool)))},
    )(*inputs, launch.in_hbm(pool))
    return written
