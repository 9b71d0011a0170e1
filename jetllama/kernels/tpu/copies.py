"""DMAs between the KV cache and VMEM. Each takes `Pages` of refs, and moves values and scales.

A DMA adds its size to a semaphore, and a wait subtracts the size of its refs. So one wait can stand
for many DMAs, if it is given a part of the buffers that is as large as those DMAs together.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Pages
from jetllama.kernels.tpu.geometry import (
    STRIP,
    Geometry,
    Ref,
    Scalar,
    quotient,
    remainder,
)


def buffers_for(geometry: Geometry, counts: tuple[int, ...], kv_heads: int, rows: int) -> Pages:
    """VMEM buffers that each hold `rows` rows of a strip, and the whole strip's scales."""
    values = pltpu.VMEM((*counts, kv_heads, rows, 2 * geometry.head_lanes), geometry.page_dtype)
    scales = pltpu.VMEM((*counts, kv_heads, 2, STRIP), jnp.float32)
    return Pages(values, scales if geometry.quantized else None)


def at(buffers: Pages, *index: Any) -> Pages:
    part: Pages = jax.tree.map(lambda ref: ref.at[index], buffers)
    return part


def first_rows(strip: Pages, rows: Scalar) -> Pages:
    return Pages(strip.values.at[:, pl.ds(0, rows)], strip.scales)


def heads_of_step(kv_cache: Pages, step: Scalar, heads: int) -> Any:
    """A grid step's slice of KV heads. If that is all, no DMA's address depends on `step`."""
    return slice(None) if heads == kv_cache.values.shape[1] else pl.ds(step * heads, heads)


def part_of_page(kv_cache: Pages, page: Scalar, heads: Any, slot: Scalar, rows: Scalar) -> Pages:
    """Refs to `rows` rows of a page from `slot` on, and to the scales of their strip."""
    values = kv_cache.values.at[page, heads, pl.ds(slot, rows)]
    if kv_cache.scales is None or kv_cache.scales.shape[-1] == STRIP:
        return Pages(values, None if kv_cache.scales is None else kv_cache.scales.at[page, heads])
    lanes = pl.ds(pl.multiple_of(quotient(slot, STRIP) * STRIP, STRIP), STRIP)
    return Pages(values, kv_cache.scales.at[page, heads, :, lanes])


def locate(
    table: Ref, table_offset: Scalar, strip: Scalar, page_size: int
) -> tuple[Scalar, Scalar]:
    """The page that holds a sequence's `strip`, and the slot where it begins."""
    strips = page_size // STRIP
    if strips == 1:
        return table[table_offset + strip], 0
    slot = pl.multiple_of(remainder(strip, strips) * STRIP, STRIP)
    return table[table_offset + quotient(strip, strips)], slot


def start_copy(source: Pages, target: Pages, semaphore: Ref) -> None:
    for source_ref, target_ref in zip(jax.tree.leaves(source), jax.tree.leaves(target)):
        pltpu.make_async_copy(source_ref, target_ref, semaphore).start()


def await_copies(same_size: Pages, semaphore: Ref) -> None:
    for ref in jax.tree.leaves(same_size):
        pltpu.make_async_copy(ref, ref, semaphore).wait()


def await_buffers(buffers: Pages, count: Scalar, semaphore: Ref) -> None:
    """Waits for DMAs whose total size is that of `count` of the buffers."""
    pl.when(count > 0)(lambda: await_copies(at(buffers, pl.ds(0, count)), semaphore))
