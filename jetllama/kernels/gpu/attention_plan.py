"""Divides a ragged batch's attention into work items. Each is one thread block for each KV head.

A tile is as many consecutive tokens of one sequence as fit in ROWS rows, where a row is one query
head of one token. A tile that sees more than its share of the batch's pages is split by pages into
several items, as in flash-decoding, and their partial results are merged afterwards.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jetllama.kernels.batch import Batch
from jetllama.util.arrays import ceil_div

PAGE_SIZE = 64
ROWS = 64  # The height of a tensor core instruction.
# An H100 has 132 multiprocessors, and each holds two blocks if heads are no larger than 128.
RESIDENT_BLOCKS = 2 * 132
MIN_SPLIT_PAGES = 4  # A shorter split would spend most of its time starting and being merged.


class WorkItems(NamedTuple):
    """Each field is int32 [items], a ref to that, or one item's scalar."""

    sequence: Any
    first_token: Any  # The tile's start in the batch.
    token_count: Any  # Zero for an unused item.
    first_position: Any  # The tile's start in its sequence.
    first_page: Any  # An index into the sequence's row of the page table.
    page_count: Any  # Zero for a tile of padding.
    split_count: Any  # How many items share the tile. They are consecutive.
    first_partial: Any  # Where a split's tokens start among the partial results.


class Plan(NamedTuple):
    items: WorkItems
    merges: jax.Array  # The first item of each tile that is split, and then -1s. May be empty.
    max_partials: int  # How many tokens' partial results there can be.


def plan_work(batch: Batch, kv_heads: int, group: int, window: int | None) -> Plan:
    """The same for every layer with this window, so XLA computes it once in a step."""
    tile_tokens = min(ROWS // group, batch.size)
    tiles = _tiles(batch, tile_tokens, window)
    max_tiles = len(tiles.sequence)

    most_splits_of_a_tile = batch.table.shape[1] // MIN_SPLIT_PAGES
    max_splits = min(RESIDENT_BLOCKS // kv_heads, max_tiles * most_splits_of_a_tile)
    if min(most_splits_of_a_tile, max_splits) < 2:
        return Plan(tiles, jnp.zeros(0, jnp.int32), 0)

    # Room for half-full tiles, which still lets a full one reach every multiprocessor once.
    max_partials = max_splits * ceil_div(tile_tokens, 2)
    share = jnp.maximum(
        ceil_div(tiles.page_count.sum(), max_splits),
        ceil_div((tiles.page_count * tiles.token_count).sum(), max_partials),
    )
    # Rounding down keeps the splits within `max_splits`, and their tokens within `max_partials`.
    split_counts = jnp.maximum(tiles.page_count // jnp.maximum(share, MIN_SPLIT_PAGES), 1)
    items, split = _split(tiles._replace(split_count=split_counts), max_tiles + max_splits - 1)
    starts_merge = (split == 0) & (items.split_count > 1)
    (merges,) = jnp.nonzero(starts_merge, size=min(max_tiles, max_splits // 2), fill_value=-1)
    return Plan(items, merges, max_partials)


def _tiles(batch: Batch, tile_tokens: int, window: int | None) -> WorkItems:
    """One item for each tile. Padding is tiled like a last sequence that sees no pages."""
    token_counts = jnp.diff(batch.starts, append=batch.size)
    max_tiles = min(batch.size, batch.sequences + ceil_div(batch.size, tile_tokens))
    sequence, tile = _enumerate_parts(ceil_div(token_counts, tile_tokens), max_tiles)
    offset = tile * tile_tokens
    token_count = jnp.clip(token_counts[sequence] - offset, 0, tile_tokens)
    first_position = jnp.append(batch.lengths, 0)[sequence] - token_counts[sequence] + offset

    first_page = jnp.zeros_like(sequence)
    if window is not None:
        first_page = jnp.maximum(first_position - window + 1, 0) // PAGE_SIZE
    end_page = ceil_div(first_position + token_count, PAGE_SIZE)
    return WorkItems(
        sequence=sequence,
        first_token=jnp.asarray(batch.starts)[sequence] + offset,
        token_count=token_count,
        first_position=first_position,
        first_page=first_page,
        page_count=jnp.where(sequence < batch.sequences, end_page - first_page, 0),
        split_count=jnp.ones_like(sequence),
        first_partial=jnp.zeros_like(sequence),
    )


def _split(tiles: WorkItems, max_items: int) -> tuple[WorkItems, jax.Array]:
    """Divides each tile's pages evenly. Returns the items, and each one's index in its tile."""
    tile, split = _enumerate_parts(tiles.split_count, max_items)
    items = WorkItems(*(field[tile] for field in tiles))
    token_count = jnp.where(split < items.split_count, items.token_count, 0)
    start = split * items.page_count // items.split_count
    end = (split + 1) * items.page_count // items.split_count
    partial_counts = jnp.where(items.split_count > 1, token_count, 0)
    items = items._replace(
        token_count=token_count,
        first_page=items.first_page + start,
        page_count=end - start,
        first_partial=jnp.cumsum(partial_counts) - partial_counts,
    )
    return items, split


def _enumerate_parts(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Lists counts[i] parts for each i, as (i, part). The last i's parts run on to fill `size`."""
    starts = jnp.cumsum(counts) - counts
    index = jnp.arange(size)
    owner = jnp.sum(index[:, None] >= starts[1:], axis=1)
    return owner, index - starts[owner]
