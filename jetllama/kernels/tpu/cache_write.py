"""Applies RoPE to new keys, quantizes keys and values, and writes them into their pages in place.

XLA's own scatter would copy the cache. A DMA cannot write one row either, so the kernel does a
read-modify-write of the rows around the new ones, which it calls a *patch*. A sequence that adds
one token takes a single-token patch of 8 rows. A longer sequence takes a patch for each strip that
it touches.

The schedule, for one tile of the batch's tokens:

1. Start reading the patches. A strip that is overwritten whole is not read.
2. Meanwhile, *stage* the tile: apply RoPE and quantize it into rows of 32-bit numbers, since only
   those can be loaded from any offset, as a patch needs them.
3. As each patch arrives, merge it and start writing it back. Single-token patches go in groups,
   with no branch inside, so that their latencies overlap.
4. Wait for the writes. The next tile may patch the same strip.

No two sequences may write to the same strip in one step. The scheduler copies a shared page first.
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
    await_buffers,
    await_copies,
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
    join_lanes,
    lane_index,
    quotient,
    reciprocal,
    remainder,
    row_index,
    split_lanes,
)
from jetllama.kernels.tpu.heads import join_heads, read_heads
from jetllama.kernels.tpu.launch import Launch, manual_dma_specs, tile_size
from jetllama.kernels.tpu.work import TokenInfo, bounds_by_tile, compact
from jetllama.quantization.vectors import vector_scales
from jetllama.util.arrays import ceil_div

_SINGLE_ROWS = 8  # The fewest rows that a DMA moves.
_GROUP = 8  # Single-token patches that are merged together.
_MARGIN = STRIP  # Staged rows before the tile and after it, into which a patch may reach.
_MAX_STAGED = 1024  # Tokens times heads, in one trip of the loop that stages them.
_MAX_SINGLES = 512  # Single-token patches per tile. Each group takes a scarce semaphore.
_MAX_LANES = 1024  # The most lanes of keys that one grid step takes.


class _Patches(NamedTuple):
    bounds: Ref  # Tile i has the patches from bounds[i] up to bounds[i + 1].
    token: Ref  # The index in the tile of the patch's first new token.
    count: Ref  # The number of new tokens.
    page: Ref
    slot: Ref  # The first new token's slot in the page.


class _Work(NamedTuple):
    singles: _Patches
    strips: _Patches


class _Buffers(NamedTuple):
    patches: Pages
    read: Ref  # A semaphore for each group of single-token patches, or for each strip.
    written: Ref  # One semaphore.


class _Scratch(NamedTuple):
    rows: Ref  # [heads, registers, margins + tile, 128]: each token's row of a page.
    scales: Ref  # [heads, 2, margins + tile, 128], equal along the lanes. None if not quantized.
    singles: _Buffers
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
        await_buffers(self.buffers.patches, count, self.buffers.written)

    def merged(self, index: Scalar, buffer: Scalar, head: Scalar) -> Pages:
        """One head of a patch, with the new rows in it."""
        entry, is_single = self.first + index, self.height == _SINGLE_ROWS
        slot, count = self.patches.slot[entry], 1 if is_single else self.patches.count[entry]
        offset = remainder(slot, self.height)
        token = _MARGIN + self.patches.token[entry]
        # One row is broadcast. Several are loaded so that the first lines up with its slot.
        source = pl.ds(token, 1) if is_single else pl.ds(token - offset, self.height)

        def is_new(indices: jax.Array, first: Scalar) -> jax.Array:
            if is_single:
                return jnp.equal(indices, first)
            return jnp.logical_and(indices >= first, indices < first + count)

        old = self.buffers.patches.values[buffer, head]
        new = join_lanes(list(self.staged.rows[head, :, source]))
        values = jnp.where(is_new(row_index(old.shape), offset), new, old.astype(new.dtype))
        if self.staged.scales is None:
            return Pages(values.astype(old.dtype), None)

        def on_lanes(scales: jax.Array) -> jax.Array:
            diagonal = row_index(scales.shape) == lane_index(scales.shape)
            return scales if is_single else jnp.where(diagonal, scales, 0).sum(0, keepdims=True)

        key_scales, value_scales = (
            on_lanes(self.staged.scales[head, half, source]) for half in (0, 1)
        )
        scales = jnp.where(row_index((2, STRIP)) == 0, key_scales, value_scales)
        is_new_slot = is_new(lane_index(scales.shape), remainder(slot, STRIP))
        old_scales = self.buffers.patches.scales[buffer, head]  # type: ignore[index]
        return Pages(values.astype(old.dtype), jnp.where(is_new_slot, scales, old_scales))

    def store(self, buffer: Scalar, head: Scalar, merged: Pages) -> None:
        for ref, array in zip(jax.tree.leaves(self.buffers.patches), jax.tree.leaves(merged)):
            ref[buffer, head] = array


def _stage(keys: Ref, values: Ref, cos_sin: Ref, staged: _Scratch, geometry: Geometry) -> None:
    chunk = tile_size(keys.shape[0], _MAX_STAGED // staged.rows.shape[0])

    @pl.loop(0, keys.shape[0] // chunk)
    def _(index: Scalar) -> None:
        first = pl.multiple_of(index * chunk, chunk)
        source, target = pl.ds(first, chunk), pl.ds(_MARGIN + first, chunk)
        rotated = read_heads(keys.at[source], geometry, cos_sin[:, source])
        pairs = zip(rotated, read_heads(values.at[source], geometry))
        for head, pair in zip(range(staged.rows.shape[0]), pairs):
            vectors = list(pair)
            if geometry.quantized:
                for half, vector in enumerate(pair):
                    scales = vector_scales(vector)
                    staged.scales[head, half, target] = jnp.broadcast_to(scales, (chunk, LANES))
                    vectors[half] = jnp.round(vector * reciprocal(scales)).astype(jnp.int32)
            row = join_heads(vectors, geometry, 2 * geometry.head_lanes)
            for register, part in enumerate(split_lanes(row)):
                staged.rows[head, register, target] = part


def _for_each_group(singles: _Patcher, body: Callable[[list[Scalar], Scalar], None]) -> None:
    """Calls `body` with each group's patches and semaphore. Leftovers form groups of one."""
    whole = quotient(singles.count, _GROUP)

    @pl.loop(0, whole)
    def _(group: Scalar) -> None:
        body([group * _GROUP + n for n in range(_GROUP)], group)

    @pl.loop(0, remainder(singles.count, _GROUP))
    def _(extra: Scalar) -> None:
        body([whole * _GROUP + extra], whole + extra)


def _read_singles(singles: _Patcher, members: list[Scalar], semaphore: Scalar) -> None:
    for index in members:
        singles.start_read(index, index, semaphore)


def _patch_singles(singles: _Patcher, members: list[Scalar], semaphore: Scalar) -> None:
    await_copies(
        at(singles.buffers.patches, pl.ds(0, len(members))), singles.buffers.read.at[semaphore]
    )
    # All loads come before any store, or the compiler would handle the patches one by one.
    pairs = list(product(members, range(singles.staged.rows.shape[0])))
    merged = [singles.merged(index, index, head) for index, head in pairs]
    for (index, head), patch in zip(pairs, merged):
        singles.store(index, head, patch)
    for index in members:
        singles.start_write(index, index)


def _round_size(strips: _Patcher, done: Scalar) -> Scalar:
    return jnp.minimum(strips.count - done, strips.buffers.patches.values.shape[0])


def _read_strips(strips: _Patcher, done: Scalar) -> None:
    @pl.loop(0, _round_size(strips, done))
    def _(buffer: Scalar) -> None:
        index = done + buffer
        pl.when(strips.is_partial(index))(partial(strips.start_read, index, buffer, buffer))


def _patch_strips(strips: _Patcher) -> None:
    """Patches a strip per buffer in each round. The first round's reads have been started."""
    buffers = strips.buffers

    @pl.loop(0, strips.count, step=buffers.patches.values.shape[0])
    def _(done: Scalar) -> None:
        pl.when(done > 0)(partial(_read_strips, strips, done))

        @pl.loop(0, _round_size(strips, done))
        def _(buffer: Scalar) -> None:
            index = done + buffer
            await_read = partial(await_copies, at(buffers.patches, buffer), buffers.read.at[buffer])
            pl.when(strips.is_partial(index))(await_read)

            @pl.loop(0, strips.staged.rows.shape[0])
            def _(head: Scalar) -> None:
                strips.store(buffer, head, strips.merged(index, buffer, head))

            strips.start_write(index, buffer)

        strips.await_writes(_round_size(strips, done))


def _kernel(
    work: _Work,
    keys: Ref,
    values: Ref,
    cos_sin: Ref,
    _: Pages,  # The same memory as `kv_cache`.
    kv_cache: Pages,
    scratch: _Scratch,
    *,
    geometry: Geometry,
) -> None:
    singles = _Patcher.of(work.singles, scratch.singles, scratch, kv_cache)
    strips = _Patcher.of(work.strips, scratch.strips, scratch, kv_cache)
    _for_each_group(singles, partial(_read_singles, singles))
    _read_strips(strips, done=0)
    _stage(keys, values, cos_sin, scratch, geometry)
    _for_each_group(singles, partial(_patch_singles, singles))
    _patch_strips(strips)
    singles.await_writes(singles.count)


def _list_work(tokens: TokenInfo, batch: Batch, tile: int, page_size: int) -> _Work:
    size = len(tokens.index)
    in_strip, in_tile = tokens.position % STRIP, tokens.index % tile
    count = jnp.minimum(tokens.remaining, jnp.minimum(STRIP - in_strip, tile - in_tile))

    def patches(begins: jax.Array, limit: int) -> _Patches:
        table_index = tokens.table_offset + tokens.position // page_size
        columns = in_tile, count, table_index, tokens.position % page_size
        token, counts, table_indices, slot = compact(begins, min(limit, size), *columns)
        page = batch.table.ravel()[table_indices]
        return _Patches(bounds_by_tile(begins, tile), token, counts, page, slot)

    breaks = (tokens.index == tokens.first) | (in_strip == 0) | (in_tile == 0)
    return _Work(
        singles=patches(tokens.query_len == 1, batch.sequences),
        strips=patches(
            (tokens.query_len > 1) & breaks, 2 * batch.sequences + size // STRIP + size // tile
        ),
    )


def _choose_tile(geometry: Geometry, heads: int, tokens: int, sequences: int, vmem: int) -> int:
    """The largest tile that fits in VMEM, since each tile ends by waiting for its writes."""
    staged_bytes = 4 * heads * 2 * (geometry.head_lanes + LANES)
    max_singles = min(
        vmem // 8 // (geometry.strip_bytes(heads) * _SINGLE_ROWS // STRIP), _MAX_SINGLES
    )
    limit = vmem // 4 // staged_bytes
    return tile_size(tokens, limit if sequences <= max_singles else min(limit, max_singles))


def _scratch_for(geometry: Geometry, heads: int, tile: int, sequences: int) -> _Scratch:
    def buffers(count: int, rows: int, semaphores: int) -> _Buffers:
        return _Buffers(
            buffers_for(geometry, (count,), heads, rows),
            read=pltpu.SemaphoreType.DMA((semaphores,)),
            written=pltpu.SemaphoreType.DMA(()),
        )

    def staged(registers: int, dtype: Any) -> Ref:
        return pltpu.VMEM((heads, registers, tile + 2 * _MARGIN, LANES), dtype)

    singles = min(tile, sequences)
    strips = tile // STRIP + 2  # Enough for one prompt, wherever it begins.
    return _Scratch(
        rows=staged(
            2 * geometry.head_lanes // LANES, jnp.int32 if geometry.quantized else jnp.float32
        ),
        scales=staged(2, jnp.float32) if geometry.quantized else None,
        singles=buffers(max(singles, _GROUP), _SINGLE_ROWS, semaphores=singles // _GROUP + _GROUP),
        strips=buffers(strips, STRIP, semaphores=strips),
    )


def write(
    columns: jax.Array,
    cos_sin: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    tokens: TokenInfo,
    geometry: Geometry,
    launch: Launch,
) -> Pages:
    max_heads = min(_MAX_LANES // geometry.head_lanes, ceil_div(geometry.kv_heads, launch.cores))
    heads = geometry.heads_per_step(max_heads)
    tile = _choose_tile(geometry, heads, len(columns), batch.sequences, launch.vmem_bytes)
    steps = geometry.kv_heads // heads

    def block_from(first: int) -> pl.BlockSpec:
        shape = (tile, geometry.padded_heads(heads) * geometry.head_lanes)
        return pl.BlockSpec(shape, lambda step, tile, _: (tile, first + step))

    work = _list_work(tokens, batch, tile, geometry.page_size)
    inputs = (work, columns, columns, cos_sin)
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
            manual_dma_specs(kv_cache),
        ],
        out_specs=manual_dma_specs(kv_cache),
        out_shape=launch.result_in_hbm(kv_cache),
        scratch=_scratch_for(geometry, heads, tile, batch.sequences),
        aliases={first_of_cache + n: n for n in range(len(jax.tree.leaves(kv_cache)))},
    )(*inputs, launch.in_hbm(kv_cache))
    return written
