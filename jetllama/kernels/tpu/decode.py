"""Attention for tokens that are decoded. It should take little more than the time to read the cache.

A grid step takes a tile of the batch's tokens. Their caches, one after another, make a single stream
of panels (see panels.py), so a short sequence costs no more than its bytes. A *trip* of the one loop
takes a fixed number of panels from the stream, whoever they belong to. It has no branch inside, so
the compiler overlaps the latencies of its matmuls, and hides the scalar work behind the vector work.

The schedule. Trips pass through a ring of buffers, and three of them are worked on at once:

    trip t + 1      score: wait for its strips, and multiply queries by keys
    trip t          mix: softmax, multiply by values, and add to the token's running softmax
    trip t + ring   fetch: start its DMAs, into the buffer that trip t has just left

A cursor on the scalar unit walks the stream for `fetch`, which leaves a note of each panel for the
two later stages. Past the stream's end it fetches nothing, and its notes name a spare token.

After each panel its token's softmax is stored, so the last store stands and none needs a branch.
When the stream has ended, all tokens are finished together.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.arrays import ceil_div
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.copies import (
    at,
    await_copies,
    await_several,
    buffers_for,
    first_rows,
    locate,
    part_of_page,
    start_copy,
)
from jetllama.kernels.tpu.geometry import (
    DMA_ROWS,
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

_TRIP_BYTES = 1 << 20
_RING = 5
_SMALLEST_CUT = 64 << 10  # The bytes of a strip, over a step's heads.
_MOST_LANES = 1024  # Of the keys that one grid step takes.
_MOST_TOKENS = 512


class _Work(NamedTuple):
    """A list of the decoded tokens, with a spare entry at its end."""

    bounds: Ref  # By tile.
    trips: Ref  # By tile.
    token: Ref
    position: Ref
    table_row: Ref
    table: Ref


class _Cursor(NamedTuple):
    entry: Scalar
    strips_done: Scalar


class _Notes(NamedTuple):
    """What `fetch` put into each buffer. The first three are [ring * panels], and the rest [ring]."""

    token: Ref  # In the tile.
    ahead: Ref  # Its position, counted from the panel's first slot. Negative for no token.
    strips_done: Ref  # Zero in its first panel.
    strips: Ref  # How many were fetched,
    rows: Ref  # and their rows in all.


class _Scratch(NamedTuple):
    """Queries and softmaxes are [heads, registers, (tile + 1) * panel rows, 128].

    A token's rows lie together, so the loop loads them whole. A query head's rows are strided.
    """

    strips: Pages  # [ring, strips of a trip, heads, ...]
    arrived: Ref  # A semaphore for each buffer.
    notes: _Notes
    queries: Ref
    softmaxes: Softmax


def _load(ref: Ref, head: int, rows: Any) -> jax.Array:
    return join_lanes([ref[head, register, rows, :] for register in range(ref.shape[1])])


def _store(ref: Ref, head: int, rows: Any, x: jax.Array) -> None:
    for register, part in enumerate(split_lanes(x)):
        ref[head, register, rows, :] = part


@dataclass(frozen=True)
class _Stream:
    """One grid step's panels."""

    panel: Panel
    work: _Work
    pool: Pages
    scratch: _Scratch
    tile: int
    first_token: Scalar
    first_head: Scalar
    end: Scalar  # Of the tile's entries.

    @property
    def heads(self) -> int:
        return int(self.scratch.queries.shape[0])

    @property
    def panels(self) -> int:
        """In a trip."""
        return int(self.scratch.strips.values.shape[1]) // self.panel.strips

    @property
    def cuts_strips(self) -> bool:
        """Whether to fetch only the filled rows of a last strip. Small ones do not repay the sums."""
        return self.panel.geometry.strip_bytes(self.heads) >= _SMALLEST_CUT

    def fetch(self, buffer: Scalar, cursor: _Cursor) -> _Cursor:
        work, notes, geometry = self.work, self.scratch.notes, self.panel.geometry
        strips = rows = jnp.int32(0)
        for panel in range(self.panels):
            entry, strips_done = cursor
            is_live = entry < self.end
            position = jnp.where(is_live, work.position[entry], -1)
            strip = quotient(geometry.oldest_seen(position), STRIP) + strips_done
            ahead = position - strip * STRIP
            table_row = work.table_row[entry]
            for n in range(self.panel.strips):
                filled = jnp.clip((ahead - n * STRIP + DMA_ROWS) & -DMA_ROWS, 0, STRIP)
                is_needed = ahead >= n * STRIP
                place = panel * self.panel.strips + n
                pl.when(is_needed)(
                    partial(self._start, buffer, place, table_row, strip + n, filled)
                )
                strips += is_needed.astype(jnp.int32)
                rows += filled
            note = buffer * self.panels + panel
            notes.token[note] = jnp.where(is_live, work.token[entry] - self.first_token, self.tile)
            notes.ahead[note] = ahead
            notes.strips_done[note] = strips_done
            is_last = ahead < self.panel.strips * STRIP
            cursor = _Cursor(
                entry=jnp.where(is_last, jnp.minimum(entry + 1, self.end), entry),
                strips_done=jnp.where(is_last, 0, strips_done + self.panel.strips),
            )
        notes.strips[buffer] = strips
        if self.cuts_strips:
            notes.rows[buffer] = rows
        return cursor

    def _start(
        self, buffer: Scalar, place: int, table_row: Scalar, strip: Scalar, filled: Scalar
    ) -> None:
        rows = pl.multiple_of(filled, DMA_ROWS) if self.cuts_strips else STRIP
        page, slot = locate(self.work.table, table_row, strip, self.panel.geometry.page_size)
        source = part_of_page(self.pool, page, pl.ds(self.first_head, self.heads), slot, rows)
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
        rest = pl.multiple_of(remainder(rows, STRIP), DMA_ROWS)
        pl.when(rest > 0)(lambda: await_copies(first_rows(at(values, 0), rest), semaphore))

    def score(self, buffer: Scalar) -> list[list[jax.Array]]:
        """By panel and head."""
        scores = []
        for panel in range(self.panels):
            note = buffer * self.panels + panel
            rows, ahead = self._token_rows(note), self.scratch.notes.ahead[note]
            queries = [_load(self.scratch.queries, head, rows) for head in range(self.heads)]
            scores.append(
                [
                    self.panel.score(each, self._strips(buffer, panel, head), ahead)
                    for head, each in enumerate(queries)
                ]
            )
        return scores

    def mix(
        self, buffer: Scalar, scores: list[list[jax.Array]], running: list[Softmax]
    ) -> list[Softmax]:
        """`running` is by head, and belongs to the token of the panel before these."""
        running, notes = list(running), self.scratch.notes
        for panel in range(self.panels):
            note = buffer * self.panels + panel
            rows, ahead = self._token_rows(note), notes.ahead[note]
            restart = partial(jnp.where, notes.strips_done[note] == 0)
            for head in range(self.heads):
                old = jax.tree.map(restart, self.panel.empty(), running[head])
                strips = self._strips(buffer, panel, head)
                running[head] = self.panel.mix(old, scores[panel][head], strips, ahead)
                for ref, part in zip(self.scratch.softmaxes, running[head]):
                    _store(ref, head, rows, part)
        return running

    def _token_rows(self, note: Scalar) -> Any:
        rows = self.panel.rows
        return pl.ds(pl.multiple_of(self.scratch.notes.token[note] * rows, rows), rows)

    def _strips(self, buffer: Scalar, panel: int, head: int) -> list[Pages]:
        places = range(panel * self.panel.strips, (panel + 1) * self.panel.strips)
        return [at(self.scratch.strips, buffer, place, head) for place in places]

    def _member_rows(self, member: int) -> list[Any]:
        """One query head's row in every token, for each of a panel's strips."""
        firsts = range(member, self.panel.rows, self.panel.rows_per_strip)
        return [pl.ds(first, self.tile, stride=self.panel.rows) for first in firsts]

    def stage_queries(self, queries: Ref, turns: Ref) -> None:
        geometry = self.panel.geometry
        turned = read_heads(queries, geometry, turns[...] * geometry.query_scale)
        for index in range(self.heads * geometry.group):
            head, member = divmod(index, geometry.group)
            for rows in self._member_rows(member):
                _store(self.scratch.queries, head, rows, turned[index])

    def results(self) -> list[jax.Array]:
        """For each query head, [tile, register_lanes]."""

        def softmax_in(head: int, rows: Any) -> Softmax:
            return Softmax(*(_load(ref, head, rows) for ref in self.scratch.softmaxes))

        return [
            self.panel.finish([softmax_in(head, rows) for rows in self._member_rows(member)])
            for head in range(self.heads)
            for member in range(self.panel.geometry.group)
        ]


def _kernel(
    work: _Work,
    queries: Ref,
    turns: Ref,
    decoded: Ref,  # [tile, 1]: nonzero for the tokens that are this kernel's.
    pool: Pages,
    others: Ref,  # The results of the rest, in the same memory as `out`.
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
        pool,
        scratch,
        tile,
        first_token=tile_index * tile,
        first_head=pl.program_id(2) * heads,
        end=work.bounds[tile_index + 1],
    )

    def trip(_: Scalar, state: tuple[Any, ...]) -> tuple[Any, ...]:
        buffer, cursor, scores, running = state
        following = jnp.where(buffer == ring - 1, 0, buffer + 1)
        stream.wait(following)
        next_scores = stream.score(following)
        running = stream.mix(buffer, scores, running)
        return following, stream.fetch(buffer, cursor), next_scores, running

    cursor = lax.fori_loop(0, ring, stream.fetch, _Cursor(work.bounds[tile_index], 0))
    stream.stage_queries(queries, turns)
    stream.wait(0)
    start = 0, cursor, stream.score(0), [panel.empty()] * heads
    lax.fori_loop(0, work.trips[tile_index], trip, start)
    results = join_heads(stream.results(), panel.geometry, out.shape[1])
    out[...] = jnp.where(decoded[...] != 0, results, others[...].astype(jnp.float32)).astype(
        out.dtype
    )


def _list_work(tokens: Tokens, batch: Batch, panel: Panel, tile: int, per_trip: int) -> _Work:
    first_strip = panel.geometry.oldest_seen(tokens.position) // STRIP
    panels = (tokens.position // STRIP - first_strip) // panel.strips + 1
    room = min(len(tokens.index), LONGEST_DECODED * batch.sequences) + 1
    token, position, table_row = compact(
        tokens.decoded, room, tokens.index, tokens.position, tokens.table_row
    )
    return _Work(
        bounds=bounds_by_tile(tokens.decoded, tile),
        trips=ceil_div(sum_by_tile(jnp.where(tokens.decoded, panels, 0), tile), per_trip),
        token=token,
        position=position,
        table_row=table_row,
        table=batch.table.ravel(),
    )


def _scratch_for(panel: Panel, heads: int, tile: int, per_trip: int) -> _Scratch:
    def by_token(lanes: int) -> Ref:
        return pltpu.VMEM((heads, lanes // LANES, (tile + 1) * panel.rows, LANES), jnp.float32)

    lanes = panel.geometry.register_lanes
    by_panel = pltpu.SMEM((_RING * per_trip,), jnp.int32)
    by_buffer = pltpu.SMEM((_RING,), jnp.int32)
    return _Scratch(
        strips=buffers_for(panel.geometry, (_RING, per_trip * panel.strips), heads, STRIP),
        arrived=pltpu.SemaphoreType.DMA((_RING,)),
        notes=_Notes(by_panel, by_panel, by_panel, by_buffer, by_buffer),
        queries=by_token(lanes),
        softmaxes=Softmax(by_token(LANES), by_token(LANES), by_token(lanes)),
    )


def attend(
    columns: jax.Array,
    turns: jax.Array,
    others: jax.Array,
    pool: Pages,
    batch: Batch,
    tokens: Tokens,
    geometry: Geometry,
    launch: Launch,
) -> jax.Array:
    """Fills in the decoded tokens' rows of `others`."""
    panel = Panel(geometry)
    heads = geometry.heads_per_step(_MOST_LANES // geometry.register_lanes)
    per_trip = ceil_div(_TRIP_BYTES, panel.strips * geometry.strip_bytes(heads))
    token_bytes = 8 * heads * panel.rows * (geometry.register_lanes + LANES)
    size = len(columns)
    cores = launch.cores if size % (launch.cores * SUBLANES) == 0 else 1
    tile = tile_size(size // cores, min(launch.vmem_bytes // 4 // token_bytes, _MOST_TOKENS))
    tiles = jnp.where(tokens.decoded, tokens.index // tile + 1, 0).max()
    lanes = geometry.aligned(heads) * geometry.group * geometry.head_lanes
    block = pl.BlockSpec((tile, lanes), lambda core, n, step, _: (n * cores + core, step))
    work = _list_work(tokens, batch, panel, tile, per_trip)
    decoded = tokens.decoded[:, None].astype(jnp.float32)
    inputs = (work, columns, turns, decoded, launch.in_hbm(pool))
    out: jax.Array = launch.call(
        partial(_kernel, panel=panel),
        name="decode_attention",
        grid=(cores, ceil_div(tiles, cores), geometry.kv_heads // heads),
        semantics=("parallel", "arbitrary", "arbitrary"),
        in_specs=[
            block,
            pl.BlockSpec(
                (2, tile, geometry.register_lanes), lambda core, n, *_: (0, n * cores + core, 0)
            ),
            pl.BlockSpec((tile, 1), lambda core, n, *_: (n * cores + core, 0)),
            left_in_place(pool),
            block,
        ],
        out_specs=block,
        out_shape=jax.ShapeDtypeStruct(others.shape, others.dtype),
        scratch=_scratch_for(panel, heads, tile, per_trip),
        aliases={len(jax.tree.leaves(inputs)): 0},
    )(*inputs, others)
    return out
