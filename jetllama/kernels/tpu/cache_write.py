"""Writes new keys and values into their pages, in place. XLA's own scatter would copy the pool.

Narrow types cannot be stored a row at a time, so each grid step reads one aligned tile of a page,
merges a run of new rows into it, and writes it back.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.arrays import round_up
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu.operands import find_runs, in_hbm

_TILE = 32  # Rows: the height of an int8 vector register.
_LANES = 128


def _kernel(
    page: Any, slot: Any, count: Any, source: Any, here: Any, after: Any, *refs: Any
) -> None:
    i = pl.program_id(0)
    old, new = refs[: len(refs) // 2], refs[len(refs) // 2 :]
    kv_heads, _, width = new[0].shape
    row = lax.broadcasted_iota(jnp.int32, (_TILE, 1), 0)
    fresh = (row >= slot[i] % _TILE) & (row < slot[i] % _TILE + count[i])

    if len(new) == 2:
        # A page's tiles share one block of scales, which stays in VMEM from one to the next.
        @pl.when((i == 0) | (page[i] != page[jnp.maximum(i - 1, 0)]))
        def _() -> None:
            new[1][...] = old[1][...]

    def merge(head: jax.Array, _: None) -> None:
        window = jnp.concatenate([here[head], after[head]])
        rows = pltpu.roll(window, (2 * _TILE - source[i] % _TILE) % (2 * _TILE), 0)[:_TILE]
        merged = jnp.where(fresh, rows[:, :width], old[0][head].astype(jnp.float32))
        new[0][head] = merged.astype(new[0].dtype)
        for half in range(2 * (len(new) - 1)):  # Each row's scale goes to the lane of its slot.
            lane = lax.broadcasted_iota(jnp.int32, (1, new[1].shape[-1]), 1)
            placed = fresh & (lane == slot[i] // _TILE * _TILE + row)
            scales = jnp.where(placed, rows[:, width + half :][:, :1], 0).sum(0, keepdims=True)
            written = (lane >= slot[i]) & (lane < slot[i] + count[i])
            at = head, pl.ds(half, 1)
            new[1][at] = jnp.where(written, scales, new[1][at])

    lax.fori_loop(0, kv_heads, merge, None)


def write(
    values: jax.Array, scales: jax.Array | None, pages: Pages, batch: Batch, interpret: Any
) -> Pages:
    """values [T, K, width] and scales [T, K, 2]."""
    _, kv_heads, page_size, width = pages.values.shape
    rows = values.astype(jnp.float32)
    if scales is not None:  # They ride along in lanes of their own.
        rows = jnp.concatenate([rows, jnp.pad(scales, [(0, 0), (0, 0), (0, _LANES - 2)])], axis=-1)
    # A margin at each end keeps every window inside the array.
    margins = (_TILE, round_up(batch.size, _TILE) - batch.size + _TILE)
    rows = jnp.pad(rows.swapaxes(0, 1), [(0, 0), margins, (0, 0)])

    firsts, runs = find_runs(batch, batch.live, batch.positions % _TILE == 0)
    owner, position = batch.owners[firsts], batch.positions[firsts]
    count = jnp.minimum(_TILE - position % _TILE, batch.starts[owner + 1] - firsts)
    # The row of `rows` that lines up with the tile's top.
    source = firsts + _TILE - position % _TILE
    where = (batch.table[owner, position // page_size], position % page_size, count, source)

    def window(shift: int) -> pl.BlockSpec:
        shape = (kv_heads, _TILE, rows.shape[-1])
        return pl.BlockSpec(
            shape, lambda i, page, slot, count, source: (0, source[i] // _TILE + shift, 0)
        )

    arrays, structure = in_hbm(pages, interpret), jax.tree.structure(pages)
    blocks = [
        pl.BlockSpec(
            (None, kv_heads, _TILE, width),
            lambda i, page, slot, *_: (page[i], 0, slot[i] // _TILE, 0),
        ),
        pl.BlockSpec((None, kv_heads, 2, page_size), lambda i, page, *_: (page[i], 0, 0, 0)),
    ][: len(arrays)]
    arrays = pl.pallas_call(
        _kernel,
        [pltpu.HBM(array.shape, array.dtype) if not interpret else array for array in arrays],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(where),
            grid=(jnp.maximum(runs[0], 1),),
            in_specs=[window(0), window(1), *blocks],
            out_specs=blocks,
        ),
        input_output_aliases={len(where) + 2 + i: i for i in range(len(arrays))},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=interpret,
        name="write_pages",
    )(*where, rows, rows, *arrays)
    written: Pages = jax.tree.unflatten(structure, arrays)
    return written
