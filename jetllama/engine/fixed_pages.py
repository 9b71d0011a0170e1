"""Page tables that need no allocator: each slot owns an equal range of every group's pages.

Where that range is shorter than a sequence, as for a window, it is used as a ring.
"""

from array import array

from jetllama.cache_groups import CacheGroup
from jetllama.engine.layout import Layout
from jetllama.step import PageTables
from jetllama.util.arrays import ceil_div


def pages_per_slot(layout: Layout, group: CacheGroup, slots: int) -> int:
    if group.has_states:
        return 1
    return min(layout.table_width, group.pages // slots)


def fixed_tables(layout: Layout, length: int, slot: int = 0, slots: int = 1) -> PageTables:
    """The tables for the first `length` tokens of one of `slots` sequences."""
    used = ceil_div(length, layout.page_size)
    tables = []
    for group in layout.cache_groups:
        count = pages_per_slot(layout, group, slots)
        ring = array("i", range(slot * count, slot * count + min(count, used)))
        tables.append((ring * ceil_div(used, count))[:used])
    return tables
