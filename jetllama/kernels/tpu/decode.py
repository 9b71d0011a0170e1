"""Decode attention. It should take little more than the time to read the KV cache.

A grid step takes a tile of the batch's tokens. Their caches, one after another, make a single
stream of panels (see panels.py), so a short sequence costs no more than its bytes. Each *trip*
(iteration) of the main loop takes a fixed number of panels from the stream, whichever tokens they
belong to. A trip has no branch inside, so the compiler overlaps the latencies of its matmuls.

The schedule. Trips pass through a ring of buffers, and three of them are worked on at once:

    trip t          accumulate: softmax, multiply by values, and add to the token's online softmax
    trip t + ring   fetch: start its DMAs, into the buffer that trip t has just left
    trip t + 1      score: multiply queries by keys

The compiler keeps DMAs and loads in the order that they are written. So fetching and scoring take
turns, a panel at a time, which is what lets the scalar work overlap.

A cursor on the scalar unit walks the stream for `fetch`, which records each panel's metadata for
the two later stages. Past the stream's end it fetches nothing, and records a spare token.

After each panel its token's softmax is stored, so the last store stands and none needs a branch.
When the stream has ended, all tokens are finished together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.copies import (
    at,
    await_buffers,
    await_copies,
    buffers_for,
    first_rows,
    heads_of_step,
    locate,
    part_of_page,
    start_copy,
)
from jetllama.kernels.tpu.geometry import (
    LANES,
    STRIP,
    SUBLANES,
    Geometry,
    Ref,
    Scalar,
    join_lanes,
    quotient,
    remainder,
    split_lanes,
)
from jetllama.kernels.tpu.heads import join_heads, read_heads
from jetllama.kernels.tpu.launch import Launch, manual_dma_specs, tile_size
from jetllama.kernels.tpu.panels import OnlineSoftmax, Panel
from jetllama.kernels.tpu.work import (
    MAX_DECODE_QUERY_LEN,
    TokenInfo,
    bounds_by_tile,
    compact,
    sum_by_tile,
)
from jetllama.util.arrays import ceil_div

# A long trip hides latencies better, and a short one ends sooner after the last DMA.
_TRIP_SECONDS = 0.6e-6  # The time that HBM takes to deliver one trip's panels.
_MAX_TRIP_BYTES = 1 << 20
_MAX_RING = 8
_MIN_TRIM_BYTES = 64 << 10  # A strip is trimmed only if this large, over a step's heads.
_MAX_LANES = 1024  # The most lanes of keys that one grid step takes.
_MAX_TOKENS = 512


class _Work(NamedTuple):
    """A list of the decoded tokens, with a spare entry at its end."""

    bounds: Ref  # Tile i has the entries from bounds[i] up to bounds[i + 1].
    trips: Ref  # Each tile's number of trips.
    token: Ref  # The token's index in its tile.
    position: Ref
    table_offset: Ref
    table: Ref


class _Cursor(NamedTuple):
    entry: Scalar
    strips_done: Scalar  # The entry's strips that have been fetched.
    strips: Scalar = 0  # The strips fetched so far for this trip.
    rows: Scalar = 0  # The total rows of those strips.


class _Metadata(NamedTuple):
    """What `fetch` put into the buffers. Fields are [ring * panels], but the last two [ring]."""

    token: Ref
    offset: Ref  # The token's position, from the panel's first slot. Negative for no token.
    strips_done: Ref  # Zero in a token's first panel.
    strips: Ref  # The cursor's `strips` and `rows` at the end of the trip.
    rows: Ref


class _Scratch(NamedTuple):
    """Queries and softmaxes are [head sets, registers, (tile + 1) * pitch, 128].

    A *head set* is the KV heads that share a panel. A token's rows lie together, so that the loop
    loads them whole, and a query head's rows are a pitch apart.
    """

    strips: Pages  # [ring, strips of a trip, heads, ...]
    semaphores: Ref  # A semaphore for each buffer.
    metadata: _Metadata
    queries: Ref
    softmaxes: OnlineSoftmax


def _pitch(panel: Panel) -> int:
    """The row stride between tokens. It is odd, so a strided load's 8 rows hit 8 VMEM banks."""
    return panel.rows + 1


def _load(ref: Ref, head_set: int, rows: Any) -> jax.Array:
    return join_lanes([ref[head_set, register, rows, :] for register in range(ref.shape[1])])


def _store(ref: Ref, head_set: int, rows: Any, x: jax.Array) -> None:
    for register, part in enumerate(split_lanes(x)):
        ref[head_set, register, rows, :] = part


@dataclass(frozen=True)
class _Stream:
    """One grid step's panels."""

    panel: Panel
    work: _Work
    kv_cache: Pages
    scratch: _Scratch
    tile: int
    cache_heads: Any  # The cache's KV heads that this grid step takes.
    end: Scalar  # The end of the tile's entries in the work list.

    @property
    def head_sets(self) -> range:
        return range(self.scratch.queries.shape[0])

    @property
    def heads(self) -> int:
        return len(self.head_sets) * self.panel.heads

    @property
    def panels(self) -> int:
        """The number of panels in a trip."""
        return int(self.scratch.strips.values.shape[1]) // self.panel.strips

    @property
    def trims_strips(self) -> bool:
        """Whether to fetch only a last strip's filled rows. Small strips do not repay counting."""
        return self.panel.geometry.strip_bytes(self.heads) >= _MIN_TRIM_BYTES

    @property
    def trim_unit(self) -> int:
        """The rows of a packed register, which is the tallest tile that the compiler may choose.

        The compiler silently rounds a DMA's size down to whole tiles, unless it is a constant.
        """
        return int(SUBLANES * 4 // self.panel.geometry.page_dtype.itemsize)

    def fetch(self, buffer: Scalar, panel: int, cursor: _Cursor) -> _Cursor:
        """Starts the DMAs of the panel at `cursor`, as the trip's panel number `panel`."""
        work, metadata = self.work, self.scratch.metadata
        entry, strips_done, strips, rows = cursor
        is_live = entry < self.end
        position = jnp.where(is_live, work.position[entry], -1)
        strip = quotient(self.panel.geometry.window_start(position), STRIP) + strips_done
        offset = position - strip * STRIP
        table_offset = work.table_offset[entry]
        for n in range(self.panel.strips):
            filled = jnp.clip((offset - n * STRIP + self.trim_unit) & -self.trim_unit, 0, STRIP)
            is_needed = offset >= n * STRIP
            index = panel * self.panel.strips + n
            pl.when(is_needed)(partial(self._start, buffer, index, table_offset, strip + n, filled))
            strips += is_needed.astype(jnp.int32)
            rows += filled if self.trims_strips else 0

        record = buffer * self.panels + panel
        metadata.token[record] = jnp.where(is_live, work.token[entry], self.tile)
        metadata.offset[record] = offset
        metadata.strips_done[record] = strips_done
        if panel == self.panels - 1:
            metadata.strips[buffer], metadata.rows[buffer] = strips, rows
            strips = rows = 0

        is_last = offset < self.panel.strips * STRIP
        entry = jnp.where(is_last, jnp.minimum(entry + 1, self.end), entry)
        strips_done = jnp.where(is_last, 0, strips_done + self.panel.strips)
        return _Cursor(entry, strips_done, strips, rows)

    def _start(
        self, buffer: Scalar, index: int, table_offset: Scalar, strip: Scalar, filled: Scalar
    ) -> None:
        rows = pl.multiple_of(filled, self.trim_unit) if self.trims_strips else STRIP
        page, slot = locate(self.work.table, table_offset, strip, self.panel.geometry.page_size)
        source = part_of_page(self.kv_cache, page, self.cache_heads, slot, rows)
        target = first_rows(at(self.scratch.strips, buffer, index), rows)
        start_copy(source, target, self.scratch.semaphores.at[buffer])

    def wait(self, buffer: Scalar) -> None:
        strips, semaphore = at(self.scratch.strips, buffer), self.scratch.semaphores.at[buffer]
        count = self.scratch.metadata.strips[buffer]
        if not self.trims_strips:
            await_buffers(strips, count, semaphore)
            return
        if strips.scales is not None:
            await_buffers(Pages(strips.scales, None), count, semaphore)
        values, rows = Pages(strips.values, None), self.scratch.metadata.rows[buffer]
        await_buffers(values, quotient(rows, STRIP), semaphore)
        rest = pl.multiple_of(remainder(rows, STRIP), self.trim_unit)
        pl.when(rest > 0)(lambda: await_copies(first_rows(at(values, 0), rest), semaphore))

    def score(self, buffer: Scalar, panel: int) -> list[jax.Array]:
        """One panel's scores, for each head set."""
        record = buffer * self.panels + panel
        rows, offset = self._token_rows(record), self.scratch.metadata.offset[record]
        return [
            self.panel.score(
                _load(self.scratch.queries, each, rows), self._strips(buffer, panel, each), offset
            )
            for each in self.head_sets
        ]

    def accumulate(
        self, buffer: Scalar, panel: int, scores: list[jax.Array], before: list[OnlineSoftmax]
    ) -> list[OnlineSoftmax]:
        """Adds a panel to each head set's softmax. `before` is the previous panel's result."""
        record, metadata, after = buffer * self.panels + panel, self.scratch.metadata, []
        rows, offset = self._token_rows(record), metadata.offset[record]
        restart = partial(jnp.where, metadata.strips_done[record] == 0)
        for each in self.head_sets:
            old = jax.tree.map(restart, self.panel.empty(), before[each])
            new = self.panel.accumulate(
                old, scores[each], self._strips(buffer, panel, each), offset
            )
            for ref, part in zip(self.scratch.softmaxes, new):
                _store(ref, each, rows, part)
            after.append(new)
        return after

    def _token_rows(self, record: Scalar) -> Any:
        return pl.ds(self.scratch.metadata.token[record] * _pitch(self.panel), self.panel.rows)

    def _strips(self, buffer: Scalar, panel: int, head_set: int) -> list[Pages]:
        indices = range(panel * self.panel.strips, (panel + 1) * self.panel.strips)
        heads = range(head_set * self.panel.heads, (head_set + 1) * self.panel.heads)
        return [at(self.scratch.strips, buffer, index, head) for index in indices for head in heads]

    def _query_heads(self) -> Iterator[tuple[int, list[Any]]]:
        """Yields each query head's head set, and its rows over all tokens in each lane group."""
        panel = self.panel
        order = product(self.head_sets, range(panel.heads), range(panel.geometry.group))
        for head_set, head, member in order:
            firsts = panel.rows_of(head, member)
            yield head_set, [pl.ds(first, self.tile, stride=_pitch(panel)) for first in firsts]

    def stage_queries(self, queries: Ref, cos_sin: Ref) -> None:
        geometry = self.panel.geometry
        rotated = read_heads(queries, geometry, cos_sin[...] * geometry.query_scale)
        for query, (head_set, row_slices) in zip(rotated, self._query_heads()):
            for rows in row_slices:
                _store(self.scratch.queries, head_set, rows, query)

    def results(self) -> list[jax.Array]:
        """The attention output of each query head, as [tile, register_lanes]."""

        def softmax_in(head_set: int, rows: Any) -> OnlineSoftmax:
            return OnlineSoftmax(*(_load(ref, head_set, rows) for ref in self.scratch.softmaxes))

        return [
            self.panel.finish([softmax_in(head_set, rows) for rows in row_slices])
            for head_set, row_slices in self._query_heads()
        ]


def _kernel(
    work: _Work,
    queries: Ref,
    cos_sin: Ref,
    kv_cache: Pages,
    out: Ref,
    scratch: _Scratch,
    *,
    panel: Panel,
) -> None:
    tile = queries.shape[0]
    tile_index = pl.program_id(1) * pl.num_programs(0) + pl.program_id(0)  # Cores take turns.
    ring, _, heads = scratch.strips.values.shape[:3]
    stream = _Stream(
        panel,
        work,
        kv_cache,
        scratch,
        tile,
        cache_heads=heads_of_step(kv_cache, pl.program_id(2), heads),
        end=work.bounds[tile_index + 1],
    )

    def fill(buffer: Scalar, cursor: _Cursor) -> _Cursor:
        for index in range(stream.panels):
            cursor = stream.fetch(buffer, index, cursor)
        return cursor

    def accumulate_trip(
        buffer: Scalar, scores: list[Any], running: list[OnlineSoftmax]
    ) -> list[OnlineSoftmax]:
        for index in range(stream.panels):
            running = stream.accumulate(buffer, index, scores[index], running)
        return running

    def trip(_: Scalar, state: tuple[Any, ...]) -> tuple[Any, ...]:
        buffer, cursor, scores, running = state
        next_buffer = jnp.where(buffer == ring - 1, 0, buffer + 1)
        stream.wait(next_buffer)  # The wait comes first, because nothing overlaps across one.
        early = stream.panels // 4  # Scoring these first keeps the MXU busy in the first softmaxes.
        next_scores = [stream.score(next_buffer, index) for index in range(early)]
        running = accumulate_trip(buffer, scores, running)
        for index in range(stream.panels):
            cursor = stream.fetch(buffer, index, cursor)
            if early + index < stream.panels:
                next_scores.append(stream.score(next_buffer, early + index))
        return next_buffer, cursor, next_scores, running

    cursor = lax.fori_loop(0, ring, fill, _Cursor(work.bounds[tile_index], 0))
    stream.stage_queries(queries, cos_sin)
    stream.wait(0)
    scores = [stream.score(0, index) for index in range(stream.panels)]
    start = 0, cursor, scores, [panel.empty() for _ in stream.head_sets]
    buffer, _, scores, running = lax.fori_loop(1, work.trips[tile_index], trip, start)
    accumulate_trip(buffer, scores, running)
    out[...] = join_heads(stream.results(), panel.geometry, out.shape[1]).astype(out.dtype)


def _list_work(tokens: TokenInfo, batch: Batch, panel: Panel, tile: int, per_trip: int) -> _Work:
    first_strip = panel.geometry.window_start(tokens.position) // STRIP
    panels = (tokens.position // STRIP - first_strip) // panel.strips + 1
    capacity = min(len(tokens.index), MAX_DECODE_QUERY_LEN * batch.sequences) + 1
    token, position, table_offset = compact(
        tokens.is_decode, capacity, tokens.index % tile, tokens.position, tokens.table_offset
    )
    return _Work(
        bounds=bounds_by_tile(tokens.is_decode, tile),
        trips=ceil_div(sum_by_tile(jnp.where(tokens.is_decode, panels, 0), tile), per_trip),
        token=token,
        position=position,
        table_offset=table_offset,
        table=batch.table.ravel(),
    )


def _scratch_for(panel: Panel, heads: int, tile: int, per_trip: int, ring: int) -> _Scratch:
    def by_token(lanes: int) -> Ref:
        shape = heads // panel.heads, lanes // LANES, (tile + 1) * _pitch(panel), LANES
        return pltpu.VMEM(shape, jnp.float32)

    lanes = panel.geometry.register_lanes
    by_panel = pltpu.SMEM((ring * per_trip,), jnp.int32)
    by_buffer = pltpu.SMEM((ring,), jnp.int32)
    return _Scratch(
        strips=buffers_for(panel.geometry, (ring, per_trip * panel.strips), heads, STRIP),
        semaphores=pltpu.SemaphoreType.DMA((ring,)),
        metadata=_Metadata(by_panel, by_panel, by_panel, by_buffer, by_buffer),
        queries=by_token(lanes),
        softmaxes=OnlineSoftmax(by_token(LANES), by_token(LANES), by_token(lanes)),
    )


def attend(
    columns: jax.Array,
    cos_sin: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    tokens: TokenInfo,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """Returns [T, the queries' columns]. Rows that are not decode tokens may hold anything."""
    heads = geometry.heads_per_step(_MAX_LANES // geometry.register_lanes)
    panel = Panel.of(geometry, heads)
    panel_bytes = panel.strips * geometry.strip_bytes(heads)
    trip_bytes = min(pl.next_power_of_2(int(_TRIP_SECONDS * launch.bandwidth)), _MAX_TRIP_BYTES)
    per_trip = ceil_div(trip_bytes, panel_bytes)
    ring = min(max(launch.vmem_bytes // 3 // (per_trip * panel_bytes), 2), _MAX_RING)
    token_bytes = 8 * heads // panel.heads * _pitch(panel) * (geometry.register_lanes + LANES)
    size = len(columns)
    cores = launch.cores if size % (launch.cores * SUBLANES) == 0 else 1
    tile = tile_size(size // cores, min(launch.vmem_bytes // 4 // token_bytes, _MAX_TOKENS))
    tiles = jnp.where(tokens.is_decode, tokens.index // tile + 1, 0).max()
    lanes = geometry.padded_heads(heads) * geometry.group * geometry.head_lanes
    block = pl.BlockSpec((tile, lanes), lambda core, n, step, _: (n * cores + core, step))
    work = _list_work(tokens, batch, panel, tile, per_trip)
    head_steps = geometry.kv_heads // heads
    out: jax.Array = launch.call(
        partial(_kernel, panel=panel),
        name="decode_attention",
        grid=(cores, ceil_div(tiles, cores), head_steps),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=[
            block,
            pl.BlockSpec(
                (2, tile, geometry.register_lanes), lambda core, n, *_: (0, n * cores + core, 0)
            ),
            manual_dma_specs(kv_cache),
        ],
        out_specs=block,
        out_shape=launch.result((size, head_steps * lanes), geometry.dtype),
        scratch=_scratch_for(panel, heads, tile, per_trip, ring),
    )(work, columns, cos_sin, launch.in_hbm(kv_cache))
    return out
