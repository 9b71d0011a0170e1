"""Ragged paged attention, with an online softmax.

A page is [K, tokens, width]: each row is a key and then its value. Int8 pages have scales
[K, 2, tokens], which multiply the scores and the weights, so that tiles stay unscaled.

A grid step takes an aligned tile of the batch's tokens and one sequence that has rows in it. It
walks that sequence's live pages a block at a time, while DMA fills the other of two buffers with
the next block, which may be the next step's first.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.arrays import round_up
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.operands import find_runs, in_hbm

DECODE_TILE = 8
_LANES = 128
_BLOCK_TOKENS, _BLOCK_BYTES = 512, 2 << 20  # At most, in one of the two buffers.
_TILE_ROWS = 1024  # Tokens times heads, at most, in a prefill tile.
_MASKED = -1e30


def _kernel(
    where: tuple[Any, ...],
    q: Any,
    stored: list[Any],
    out: Any,
    scratch: tuple[Any, ...],
    dtype: Any,
) -> None:
    tiles, owners, runs, starts, lengths, table = where
    buffers, semaphores, parity, peaks, totals, sums = scratch
    step = pl.program_id(0)
    kv_heads, group, tile, lanes = q.shape
    _, block_pages, _, page_size, width = buffers[0].shape
    block_size, table_width = block_pages * page_size, table.shape[0] // lengths.shape[0]
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    dot = partial(lax.dot_general, precision=precision, preferred_element_type=jnp.float32)

    def reach(run: jax.Array) -> jax.Array:
        """How many of its sequence's tokens the run's last row sees."""
        owner = owners[run]
        return jnp.asarray(
            lengths[owner] - jnp.maximum(starts[owner + 1] - (tiles[run] + 1) * tile, 0)
        )

    def transfer(action: str, run: jax.Array, block: Any, side: Any) -> None:
        def one_page(index: jax.Array, _: None) -> None:
            page = table[owners[run] * table_width + block * block_pages + index]
            for source, target in zip(stored, buffers):
                copy = pltpu.make_async_copy(
                    source.at[page], target.at[side, index], semaphores.at[side]
                )
                getattr(copy, action)()

        live = pl.cdiv(reach(run), page_size) - block * block_pages
        lax.fori_loop(0, jnp.minimum(live, block_pages), one_page, None)

    owner, length = owners[step], reach(step)
    blocks = pl.cdiv(length, block_size)
    token = tiles[step] * tile + lax.broadcasted_iota(jnp.int32, (group, tile, 1), 1)
    mine = (token >= starts[owner]) & (token < starts[owner + 1])
    position = jnp.minimum(token + lengths[owner] - starts[owner + 1], length - 1).reshape(-1, 1)

    def add_head(block: jax.Array, side: jax.Array, head: jax.Array, _: None) -> None:
        rows = buffers[0][side, :, head].astype(jnp.float32).reshape(block_size, width)
        # Stale slots may hold NaN, which would survive a weight of zero.
        slot = block * block_size + lax.broadcasted_iota(jnp.int32, (block_size, 1), 0)
        rows = (rows if len(buffers) == 2 else jnp.where(slot < length, rows, 0)).astype(dtype)
        visible = (
            block * block_size + lax.broadcasted_iota(jnp.int32, (1, block_size), 1) <= position
        )

        def scaled(x: jax.Array, half: int) -> jax.Array:
            if len(buffers) == 1:
                return x
            parts = [buffers[1][side, page, head, pl.ds(half, 1)] for page in range(block_pages)]
            return x * jnp.concatenate(parts, axis=1)

        scores = dot(
            q[head].reshape(-1, lanes).astype(dtype), rows[:, :lanes], (((1,), (1,)), ((), ()))
        )
        scores = jnp.where(visible, scaled(scores, 0), _MASKED)
        peak = jnp.maximum(peaks[head], scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(peaks[head] - peak)
        peaks[head], totals[head] = peak, totals[head] * decay + weights.sum(1, keepdims=True)
        weights = jnp.where(visible, scaled(weights, 1), 0).astype(dtype)
        sums[head] = sums[head] * decay + dot(weights, rows[:, -lanes:], (((1,), (0,)), ((), ())))

    def add_block(block: jax.Array, side: jax.Array) -> jax.Array:
        last = block + 1 == blocks

        @pl.when(~last | (step + 1 < runs[0]))
        def _() -> None:
            transfer(
                "start", jnp.where(last, step + 1, step), jnp.where(last, 0, block + 1), 1 - side
            )

        transfer("wait", step, block, side)
        lax.fori_loop(0, kv_heads, partial(add_head, block, side), None)
        return 1 - side

    def finish(head: jax.Array, _: None) -> None:
        out[head] = jnp.where(
            mine, (sums[head] / totals[head]).reshape(group, tile, lanes), out[head]
        )

    @pl.when(step < runs[0])
    def walk() -> None:
        @pl.when(step == 0)
        def _() -> None:
            parity[0] = 0
            transfer("start", step, 0, 0)

        peaks[...] = jnp.full(peaks.shape, _MASKED)
        totals[...], sums[...] = jnp.zeros(totals.shape), jnp.zeros(sums.shape)
        parity[0] = lax.fori_loop(0, blocks, add_block, parity[0])
        lax.fori_loop(0, kv_heads, finish, None)


def _attend_rows(
    q: jax.Array,
    pages: Pages,
    batch: Batch,
    wanted: jax.Array,
    tile: int,
    dtype: Any,
    interpret: Any,
) -> jax.Array:
    """q and the result are float32 [K, group, T, lanes]. Rows that are not `wanted` are zero."""
    kv_heads, group, size, lanes = q.shape
    q = jnp.pad(q, [(0, 0), (0, 0), (0, round_up(size, tile) - size), (0, 0)])
    firsts, runs = find_runs(batch, wanted, jnp.arange(size) % tile == 0)
    where = (
        firsts // tile,
        batch.owners[firsts],
        runs,
        batch.starts,
        batch.lengths,
        batch.table.ravel(),
    )
    arrays = in_hbm(pages, interpret)
    page_bytes = pages.values.size // len(pages.values) * pages.values.dtype.itemsize
    block_pages = max(1, min(_BLOCK_TOKENS // pages.values.shape[2], _BLOCK_BYTES // page_bytes))
    block = pl.BlockSpec((kv_heads, group, tile, lanes), lambda i, tiles, *_: (0, 0, tiles[i], 0))

    def kernel(*refs: Any) -> None:
        _kernel(refs[:6], refs[6], refs[7], refs[8], refs[9:], dtype)

    out = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(where),
            grid=(jnp.maximum(runs[0], 1),),
            in_specs=[block, [pl.BlockSpec(memory_space=pl.ANY)] * len(arrays)],
            out_specs=block,
            scratch_shapes=[
                [pltpu.VMEM((2, block_pages, *array.shape[1:]), array.dtype) for array in arrays],
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                *(pltpu.VMEM((kv_heads, group * tile, n), jnp.float32) for n in (1, 1, lanes)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=interpret,
        name=f"paged_attention_{tile}",
    )(*where, q, arrays)
    return jnp.where(wanted[:, None], out[:, :, :size], 0)


def attend(q: jax.Array, pages: Pages, batch: Batch, interpret: Any) -> jax.Array:
    """q [T, H, D]. Sequences that add one token take small tiles, and the rest large ones."""
    size, heads, head_dim = q.shape
    kv_heads, half = pages.values.shape[1], pages.values.shape[-1] // 2
    # A 64-wide key shares its 128 lanes with its value. Zeros in the query then skip the value,
    # and the result is in the upper lanes.
    lanes = max(half, _LANES)
    tiled = jnp.pad(q.astype(jnp.float32) * head_dim**-0.5, [(0, 0), (0, 0), (0, lanes - head_dim)])
    tiled = tiled.reshape(size, kv_heads, -1, lanes).transpose(1, 2, 0, 3)
    run = partial(_attend_rows, tiled, pages, batch, dtype=q.dtype, interpret=interpret)
    tile = min(_TILE_ROWS // heads, size, 128) // DECODE_TILE * DECODE_TILE
    if tile <= DECODE_TILE:
        out = run(batch.live, DECODE_TILE)
    else:
        single = jnp.diff(batch.starts)[batch.owners] == 1
        out = run(batch.live & single, DECODE_TILE) + run(batch.live & ~single, tile)
    out = out.transpose(2, 0, 1, 3).reshape(size, heads, lanes)
    return out[..., lanes - half :][..., :head_dim].astype(q.dtype)
