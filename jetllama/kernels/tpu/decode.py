"""Attention for tokens that are decoded. It should take little more than the time to read the cache.

A grid step takes a tile of the batch's tokens. Their caches, one after another, make a single stream
of panels (see panels.py), so a short sequence costs no more than its bytes. A *trip* of the one loop
takes a fixed number of panels from the stream, whoever they belong to. It has no branch inside, so
the compiler overlaps the latencies of its matmuls.

The schedule. Trips pass through a ring of buffers, and three of them are worked on at once:

    trip t          mix: softmax, multiply by values, and add to the token's running softmax
    trip t + ring   fetch: start its DMAs, into the buffer that trip t has just left
    trip t + 1      score: multiply queries by keys

The compiler keeps DMAs and loads in the order that they are written. So fetching and scoring take
turns, a panel at a time, which is what lets the scalar work overlap.

A cursor on the scalar unit walks the stream for `fetch`, which leaves a note of each panel for the
two later stages. Past the stream's end it fetches nothing, and its notes name a spare token.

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
    await_copies,
    await_several,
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
from jetllama.kernels.tpu.launch import Launch, left_in_place, tile_size
from jetllama.kernels.tpu.panels import Panel, Softmax
from jetllama.kernels.tpu.work import (
    LONGEST_DECODED,
    Tokens,
    bounds_by_tile,
    compact,
    sum_by_tile,
)
from jetllama.util.arrays import ceil_div

# A long trip hides latencies better, and a short one ends sooner after the last DMA.
_TRIP_SECONDS = 0.6e-6  # Of HBM's time.
_MOST_TRIP_BYTES = 1 << 20
_LONGEST_RING = 8
_SMALLEST_CUT = 64 << 10  # The bytes of a strip, over a step's heads.
_MOST_LANES = 1024  # Of the keys that one grid step takes.
_MOST_TOKENS = 512


class _Work(NamedTuple):
    """A list of the decoded tokens, with a spare entry at its end."""

    bounds: Ref  # By tile.
    trips: Ref  # By tile.
    token: Ref  # In its tile.
    position: Ref
    table_row: Ref
    table: Ref


class _Cursor(NamedTuple):
    entry: Scalar
    strips_done: Scalar  # Of that entry.
    strips: Scalar = 0  # Fetched so far for this trip,
    rows: Scalar = 0  # and their rows in all.


class _Notes(NamedTuple):
    """What `fetch` put into each buffer. The first three are [ring * panels], and the rest [ring]."""

    token: Ref
    ahead: Ref  # Its position, counted from the panel's first slot. Negative for no token.
    strips_done: Ref  # Zero in its first panel.
    strips: Ref  # As the cursor counted them.
    rows: Ref


class _Scratch(NamedTuple):
    """Queries and softmaxes are [head sets, registers, (tile + 1) * pitch, 128].

    A *head set* is the KV heads that share a panel. A token's rows lie together, so that the loop
    loads them whole, and a query head's rows are a pitch apart.
    """

    strips: Pages  # [ring, strips of a trip, heads, ...]
    arrived: Ref  # A semaphore for each buffer.
    notes: _Notes
    queries: Ref
    softmaxes: Softmax


def _pitch(panel: Panel) -> int:
    """It is odd, so that a strided load finds its 8 rows in 8 different banks of VMEM."""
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
    end: Scalar  # Of the tile's entries.

    @property
    def head_sets(self) -> range:
        return range(self.scratch.queries.shape[0])

    @property
    def heads(self) -> int:
        return len(self.head_sets) * self.panel.heads

    @property
    def panels(self) -> int:
        """In a trip."""
        return int(self.scratch.strips.values.shape[1]) // self.panel.strips

    @property
    def cuts_strips(self) -> bool:
        """Whether to fetch only the filled rows of a last strip. Small ones do not repay the sums."""
        return self.panel.geometry.strip_bytes(self.heads) >= _SMALLEST_CUT

    @property
    def cut_unit(self) -> int:
        """The rows of a packed register, which is the tallest tile that the compiler may choose.

        It rounds a DMA's size down to whole tiles, without a word, if that size is not a constant.
        """
        return int(SUBLANES * 4 // self.panel.geometry.page_dtype.itemsize)

    def fetch(self, buffer: Scalar, panel: int, cursor: _Cursor) -> _Cursor:
        """Starts the DMAs of the panel at `cursor`, into a trip's place number `panel`."""
        work, notes = self.work, self.scratch.notes
        entry, strips_done, strips, rows = cursor
        is_live = entry < self.end
        position = jnp.where(is_live, work.position[entry], -1)
        strip = quotient(self.panel.geometry.oldest_seen(position), STRIP) + strips_done
        ahead = position - strip * STRIP
        table_row = work.table_row[entry]
        for n in range(self.panel.strips):
            filled = jnp.clip((ahead - n * STRIP + self.cut_unit) & -self.cut_unit, 0, STRIP)
            is_needed = ahead >= n * STRIP
            place = panel * self.panel.strips + n
            pl.when(is_needed)(partial(self._start, buffer, place, table_row, strip + n, filled))
            strips += is_needed.astype(jnp.int32)
            rows += filled if self.cuts_strips else 0

        note = buffer * self.panels + panel
        notes.token[note] = jnp.where(is_live, work.token[entry], self.tile)
        notes.ahead[note] = ahead
        notes.strips_done[note] = strips_done
        if panel == self.panels - 1:
            notes.strips[buffer], notes.rows[buffer] = strips, rows
            strips = rows = 0

        is_last = ahead < self.panel.strips * STRIP
        entry = jnp.where(is_last, jnp.minimum(entry + 1, self.end), entry)
        strips_done = jnp.where(is_last, 0, strips_done + self.panel.strips)
        return _Cursor(entry, strips_done, strips, rows)

    def _start(
        self, buffer: Scalar, place: int, table_row: Scalar, strip: Scalar, filled: Scalar
    ) -> None:
        rows = pl.multiple_of(filled, self.cut_unit) if self.cuts_strips else STRIP
        page, slot = locate(self.work.table, table_row, strip, self.panel.geometry.page_size)
        source = part_of_page(self.kv_cache, page, self.cache_heads, slot, rows)
        target = first_rows(at(self.scratch.strips, buffer, place), rows)
        start_copy(source, target, self.scratch.arrived.at[buffer])

    def wait(self, buffer: Scalar) -> None:
        strips, semaphore = at(self.scratch.strips, buffer), self.scratch.arrived.at[buffer]
        count = self.scratch.notes.strips[buffer]
        if not self.cuts_strips:
            await_several(strips, count, semaphore)
            return
        if strips.scales is not None:
            await_several(Pages(strips.scales, None), count, semaphore)
        values, rows = Pages(strips.values, None), self.scratch.notes.rows[buffer]
        await_several(values, quotient(rows, STRIP), semaphore)
        rest = pl.multiple_of(remainder(rows, STRIP), self.cut_unit)
        pl.when(rest > 0)(lambda: await_copies(first_rows(at(values, 0), rest), semaphore))

    def score(self, buffer: Scalar, panel: int) -> list[jax.Array]:
        """By head set."""
        note = buffer * self.panels + panel
        rows, ahead = self._token_rows(note), self.scratch.notes.ahead[note]
        return [
            self.panel.score(
                _load(self.scratch.queries, each, rows), self._strips(buffer, panel, each), ahead
            )
            for each in self.head_sets
        ]

    def mix(
        self, buffer: Scalar, panel: int, scores: list[jax.Array], before: list[Softmax]
    ) -> list[Softmax]:
        """`before` is by head set, and belongs to the token of the panel before this one."""
        note, notes, after = buffer * self.panels + panel, self.scratch.notes, []
        rows, ahead = self._token_rows(note), notes.ahead[note]
        restart = partial(jnp.where, notes.strips_done[note] == 0)
        for each in self.head_sets:
            old = jax.tree.map(restart, self.panel.empty(), before[each])
            new = self.panel.mix(old, scores[each], self._strips(buffer, panel, each), ahead)
            for ref, part in zip(self.scratch.softmaxes, new):
                _store(ref, each, rows, part)
            after.append(new)
        return after

    def _token_rows(self, note: Scalar) -> Any:
        return pl.ds(self.scratch.notes.token[note] * _pitch(self.panel), self.panel.rows)

    def _strips(self, buffer: Scalar, panel: int, head_set: int) -> list[Pages]:
        places = range(panel * self.panel.strips, (panel + 1) * self.panel.strips)
        heads = range(head_set * self.panel.heads, (head_set + 1) * self.panel.heads)
        return [at(self.scratch.strips, buffer, place, head) for place in places for head in heads]

    def _query_heads(self) -> Iterator[tuple[int, list[Any]]]:
        """Each one's head set, and its rows in all tokens, for each lane group that has it."""
        panel = self.panel
        order = product(self.head_sets, range(panel.heads), range(panel.geometry.group))
        for head_set, head, member in order:
            firsts = panel.rows_of(head, member)
            yield head_set, [pl.ds(first, self.tile, stride=_pitch(panel)) for first in firsts]

    def stage_queries(self, queries: Ref, turns: Ref) -> None:
        geometry = self.panel.geometry
        turned = read_heads(queries, geometry, turns[...] * geometry.query_scale)
        for query, (head_set, places) in zip(turned, self._query_heads()):
            for rows in places:
                _store(self.scratch.queries, head_set, rows, query)

    def results(self) -> list[jax.Array]:
        """For each query head, [tile, register_lanes]."""

        def softmax_in(head_set: int, rows: Any) -> Softmax:
            return Softmax(*(_load(ref, head_set, rows) for ref in self.scratch.softmaxes))

        return [
            self.panel.finish([softmax_in(head_set, rows) for rows in places])
            for head_set, places in self._query_heads()
        ]


def _kernel(
    work: _Work,
    queries: Ref,
    turns: Ref,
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
        for place in range(stream.panels):
            cursor = stream.fetch(buffer, place, cursor)
        return cursor

    def mix_trip(buffer: Scalar, scores: list[Any], running: list[Softmax]) -> list[Softmax]:
        for place in range(stream.panels):
            running = stream.mix(buffer, place, scores[place], running)
        return running

    def trip(_: Scalar, state: tuple[Any, ...]) -> tuple[Any, ...]:
        buffer, cursor, scores, running = state
        following = jnp.where(buffer == ring - 1, 0, buffer + 1)
        stream.wait(following)  # It comes first because nothing overlaps across a wait.
        early = stream.panels // 4  # They keep the MXU busy during the first softmaxes.
        next_scores = [stream.score(following, place) for place in range(early)]
        running = mix_trip(buffer, scores, running)
        for place in range(stream.panels):
            cursor = stream.fetch(buffer, place, cursor)
            if early + place < stream.panels:
                next_scores.append(stream.score(following, early + place))
        return following, cursor, next_scores, running

    cursor = lax.fori_loop(0, ring, fill, _Cursor(work.bounds[tile_index], 0))
    stream.stage_queries(queries, turns)
    stream.wait(0)
    scores = [stream.score(0, place) for place in range(stream.panels)]
    start = 0, cursor, scores, [panel.empty() for _ in stream.head_sets]
    buffer, _, scores, running = lax.fori_loop(1, work.trips[tile_index], trip, start)
    mix_trip(buffer, scores, running)
    out[...] = join_heads(stream.results(), panel.geometry, out.shape[1]).astype(out.dtype)


def _list_work(tokens: Tokens, batch: Batch, panel: Panel, tile: int, per_trip: int) -> _Work:
    first_strip = panel.geometry.oldest_seen(tokens.position) // STRIP
    panels = (tokens.position // STRIP - first_strip) // panel.strips + 1
    room = min(len(tokens.index), LONGEST_DECODED * batch.sequences) + 1
    token, position, table_row = compact(
        tokens.decoded, room, tokens.index % tile, tokens.position, tokens.table_row
    )
    return _Work(
        bounds=bounds_by_tile(tokens.decoded, tile),
        trips=ceil_div(sum_by_tile(jnp.where(tokens.decoded, panels, 0), tile), per_trip),
        token=token,
        position=position,
        table_row=table_row,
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
        arrived=pltpu.SemaphoreType.DMA((ring,)),
        notes=_Notes(by_panel, by_panel, by_panel, by_buffer, by_buffer),
        queries=by_token(lanes),
        softmaxes=Softmax(by_token(LANES), by_token(LANES), by_token(lanes)),
    )


def attend(
    columns: jax.Array,
    turns: jax.Array,
    kv_cache: Pages,
    batch: Batch,
    tokens: Tokens,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """[T, the queries' columns]. Rows that are not decoded may hold anything."""
    heads = geometry.heads_per_step(_MOST_LANES // geometry.register_lanes)
    panel = Panel.of(geometry, heads)
    panel_bytes = panel.strips * geometry.strip_bytes(heads)
    trip_bytes = min(pl.next_power_of_2(int(_TRIP_SECONDS * launch.bandwidth)), _MOST_TRIP_BYTES)
    per_trip = ceil_div(trip_bytes, panel_bytes)
    ring = min(max(launch.vmem_bytes // 3 // (per_trip * panel_bytes), 2), _LONGEST_RING)
    token_bytes = 8 * heads // panel.heads * _pitch(panel) * (geometry.register_lanes + LANES)
    size = len(columns)
    cores = launch.cores if size % (launch.cores * SUBLANES) == 0 else 1
    tile = tile_size(size // cores, min(launch.vmem_bytes // 4 // token_bytes, _MOST_TOKENS))
    tiles = jnp.where(tokens.decoded, tokens.index // tile + 1, 0).max()
    lanes = geometry.aligned(heads) * geometry.group * geometry.head_lanes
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
            left_in_place(kv_cache),
        ],
        out_specs=block,
        out_shape=launch.result((size, head_steps * lanes), geometry.dtype),
        scratch=_scratch_for(panel, heads, tile, per_trip, ring),
    )(work, columns, turns, launch.in_hbm(kv_cache))
    return out
