"""Turns new keys, quantizes them and their values, and writes them into their pages in place.

XLA's own scatter would copy the cache. A DMA cannot write one row either, so the kernel *patches*: it
reads the rows around the new ones, merges, and writes all back. A sequence that adds one token takes
a *lone* patch of 8 rows. A longer one takes a patch for each strip that it touches.

The schedule, for one tile of the batch's tokens:

1. Start reading the patches. A strip that is overwritten whole is not read.
2. While they travel, *stage* the tile: turn and quantize it into rows of 32-bit numbers, since
   only those can be loaded from any offset, as a patch needs them.
3. As each patch arrives, merge it and start writing it back. Lone ones go in groups, with no branch
   inside, so that their latencies overlap.
4. Wait for the writes. The next tile may patch the same strip.

Two sequences must not write into the same strip in one step. The scheduler copies a shared page first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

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
    part_of_page,
    start_copy,
)
from jetllama.kernels.tpu.geometry import (
    LANES,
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
)
from jetllama.kernels.tpu.heads import join_heads, read_heads
from jetllama.kernels.tpu.launch import Launch, left_in_place, tile_size
from jetllama.kernels.tpu.work import Tokens, bounds_by_tile, compact
from jetllama.quantization.vectors import vector_scales
from jetllama.util.arrays import ceil_div

_LONE_ROWS = 8  # The fewest that a DMA moves.
_GROUP = 8  # Lone patches that are merged together.
_MARGIN = STRIP  # Staged rows before the tile and after it, into which a patch may reach.
_MOST_STAGED = 1024  # Tokens times heads, in one trip of the loop that stages them.
_MOST_LONE = 512  # Patches in a tile. Each group has a semaphore, and those are few.
_MOST_LANES = 1024  # Of the keys that one grid step takes.


class _Patches(NamedTuple):
    bounds: Ref  # By tile.
    token: Ref  # The first of its new tokens, counted in the tile.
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
    kv_cache: Pages
    heads: Any  # The cache's KV heads that this grid step takes.
    first: Scalar
    count: Scalar

    @classmethod
    def of(
        cls, patches: _Patches, buffers: _Buffers, staged: _Scratch, kv_cache: Pages
    ) -> "_Patcher":
        heads = staged.rows.shape[0]
        tile = pl.program_id(1)
        first = patches.bounds[tile]
        return cls(
            patches,
            buffers,
            staged,
            kv_cache,
            heads=heads_of_step(kv_cache, pl.program_id(0), heads),
            first=first,
            count=patches.bounds[tile + 1] - first,
        )

    @property
    def height(self) -> int:
        return int(self.buffers.patches.values.shape[-2])

    def is_partial(self, index: Scalar) -> Scalar:
        return self.patches.count[self.first + index] < self.height

    def _in_cache(self, index: Scalar) -> Pages:
        page, slot = self.patches.page[self.first + index], self.patches.slot[self.first + index]
        top = pl.multiple_of(slot & -self.height, self.height)
        return part_of_page(self.kv_cache, page, self.heads, top, self.height)

    def start_read(self, index: Scalar, buffer: Scalar, semaphore: Scalar) -> None:
        target = at(self.buffers.patches, buffer)
        start_copy(self._in_cache(index), target, self.buffers.read.at[semaphore])

    def start_write(self, index: Scalar, buffer: Scalar) -> None:
        start_copy(at(self.buffers.patches, buffer), self._in_cache(index), self.buffers.written)

    def await_writes(self, count: Scalar) -> None:
        await_several(self.buffers.patches, count, self.buffers.written)

    def merged(self, index: Scalar, buffer: Scalar, head: Scalar) -> Pages:
        """One head of a patch, with the new rows in it."""
        entry, is_lone = self.first + index, self.height == _LONE_ROWS
        slot, count = self.patches.slot[entry], 1 if is_lone else self.patches.count[entry]
        offset = remainder(slot, self.height)
        token = _MARGIN + self.patches.token[entry]
        # One row is broadcast. Several are loaded so that the first lines up with its slot.
        source = pl.ds(token, 1) if is_lone else pl.ds(token - offset, self.height)

        def among_new(places: jax.Array, first: Scalar) -> jax.Array:
            if is_lone:
                return jnp.equal(places, first)
            return jnp.logical_and(places >= first, places < first + count)

        old = self.buffers.patches.values[buffer, head]
        new = join_lanes(list(self.staged.rows[head, :, source]))
        values = jnp.where(among_new(row_index(old.shape), offset), new, old.astype(new.dtype))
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
    chunk = tile_size(keys.shape[0], _MOST_STAGED // staged.rows.shape[0])

    @pl.loop(0, keys.shape[0] // chunk)
    def _(index: Scalar) -> None:
        first = pl.multiple_of(index * chunk, chunk)
        source, target = pl.ds(first, chunk), pl.ds(_MARGIN + first, chunk)
        turned = read_heads(keys.at[source], geometry, turns[:, source])
        pairs = zip(turned, read_heads(values.at[source], geometry))
        for head, pair in zip(range(staged.rows.shape[0]), pairs):
            vectors = list(pair)
            if geometry.quantized:
                for half, vector in enumerate(pair):
                    scales = vector_scales(vector)
                    staged.scales[head, half, target] = jnp.broadcast_to(scales, (chunk, LANES))
                    vectors[half] = jnp.round(vector * inverse(scales)).astype(jnp.int32)
            row = join_heads(vectors, geometry, 2 * geometry.head_lanes)
            for register, part in enumerate(split_lanes(row)):
                staged.rows[head, register, target] = part


def _for_each_group(lone: _Patcher, body: Callable[[list[Scalar], Scalar], None]) -> None:
    """`body` takes a group's patches and its semaphore. Those left over are groups of one."""
    whole = quotient(lone.count, _GROUP)

    @pl.loop(0, whole)
    def _(group: Scalar) -> None:
        body([group * _GROUP + n for n in range(_GROUP)], group)

    @pl.loop(0, remainder(lone.count, _GROUP))
    def _(extra: Scalar) -> None:
        body([whole * _GROUP + extra], whole + extra)


def _read_lone(lone: _Patcher, members: list[Scalar], semaphore: Scalar) -> None:
    for index in members:
        lone.start_read(index, index, semaphore)


def _patch_lone(lone: _Patcher, members: list[Scalar], semaphore: Scalar) -> None:
    await_copies(at(lone.buffers.patches, pl.ds(0, len(members))), lone.buffers.read.at[semaphore])
    # All loads come before any store, or the compiler would keep each patch's turn in order.
    places = list(product(members, range(lone.staged.rows.shape[0])))
    merged = [lone.merged(index, index, head) for index, head in places]
    for (index, head), patch in zip(places, merged):
        lone.store(index, head, patch)
    for index in members:
        lone.start_write(index, index)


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
    _: Pages,  # The same memory as `kv_cache`.
    kv_cache: Pages,
    scratch: _Scratch,
    *,
    geometry: Geometry,
) -> None:
    lone = _Patcher.of(work.lone, scratch.lone, scratch, kv_cache)
    strips = _Patcher.of(work.strips, scratch.strips, scratch, kv_cache)
    _for_each_group(lone, partial(_read_lone, lone))
    _read_strips(strips, done=0)
    _stage(keys, values, turns, scratch, geometry)
    _for_each_group(lone, partial(_patch_lone, lone))
    _patch_strips(strips)
    lone.await_writes(lone.count)


def _list_work(tokens: Tokens, batch: Batch, tile: int, page_size: int) -> _Work:
    size = len(tokens.index)
    in_strip, in_tile = tokens.position % STRIP, tokens.index % tile
    count = jnp.minimum(tokens.left, jnp.minimum(STRIP - in_strip, tile - in_tile))

    def patches(begins: jax.Array, most: int) -> _Patches:
        place = tokens.table_row + tokens.position // page_size
        columns = in_tile, count, place, tokens.position % page_size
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


def _choose_tile(geometry: Geometry, heads: int, tokens: int, sequences: int, vmem: int) -> int:
    """As large as fits, since each tile ends by waiting for its writes."""
    staged_bytes = 4 * heads * 2 * (geometry.head_lanes + LANES)
    most_lone = min(vmem // 8 // (geometry.strip_bytes(heads) * _LONE_ROWS // STRIP), _MOST_LONE)
    most = vmem // 4 // staged_bytes
    return tile_size(tokens, most if sequences <= most_lone else min(most, most_lone))


def _scratch_for(geometry: Geometry, heads: int, tile: int, sequences: int) -> _Scratch:
    def buffers(count: int, rows: int, semaphores: int) -> _Buffers:
        return _Buffers(
            buffers_for(geometry, (count,), heads, rows),
            read=pltpu.SemaphoreType.DMA((semaphores,)),
            written=pltpu.SemaphoreType.DMA(()),
        )

    def staged(registers: int, dtype: Any) -> Ref:
        return pltpu.VMEM((heads, registers, tile + 2 * _MARGIN, LANES), dtype)

    lone = min(tile, sequences)
    strips = tile // STRIP + 2  # Enough for one prompt, wherever it begins.
    return _Scratch(
        rows=staged(
            2 * geometry.head_lanes // LANES, jnp.int32 if geometry.quantized else jnp.float32
        ),
        scales=staged(2, jnp.float32) if geometry.quantized else None,
        lone=buffers(max(lone, _GROUP), _LONE_ROWS, semaphores=lone // _GROUP + _GROUP),
        strips=buffers(strips, STRIP, semaphores=strips),
    )


def write(
    columns: jax.Array,
    turns: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    tokens: Tokens,
    geometry: Geometry,
    launch: Launch,
) -> Pages:
    most_heads = min(_MOST_LANES // geometry.head_lanes, ceil_div(geometry.kv_heads, launch.cores))
    heads = geometry.heads_per_step(most_heads)
    tile = _choose_tile(geometry, heads, len(columns), batch.sequences, launch.vmem_bytes)
    steps = geometry.kv_heads // heads

    def block_from(first: int) -> pl.BlockSpec:
        shape = (tile, geometry.aligned(heads) * geometry.head_lanes)
        return pl.BlockSpec(shape, lambda step, tile, _: (tile, first + step))

    work = _list_work(tokens, batch, tile, geometry.page_size)
    inputs = (work, columns, columns, turns)
    first_of_cache = len(jax.tree.leaves(inputs))
    written: Pages = launch.call(
        partial(_kernel, geometry=geometry),
        name="write_pages",
        grid=(steps, len(columns) // tile),
        semantics=("parallel", "arbitrary"),
        in_specs=[
            block_from(steps * geometry.group),  # Keys come after the queries,
            block_from(steps * (geometry.group + 1)),  # and values after the keys.
            pl.BlockSpec((2, tile, geometry.register_lanes), lambda _, tile, __: (0, tile, 0)),
            left_in_place(kv_cache),
        ],
        out_specs=left_in_place(kv_cache),
        out_shape=launch.result_in_hbm(kv_cache),
        scratch=_scratch_for(geometry, heads, tile, batch.sequences),
        aliases={first_of_cache + n: n for n in range(len(jax.tree.leaves(kv_cache)))},
    )(*inputs, launch.in_hbm(kv_cache))
    return written
