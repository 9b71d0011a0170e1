"""One cache group's pages, on the device or in the host's memory: who holds each, and its name."""

import heapq
from collections import OrderedDict
from typing import NamedTuple


class TakenPage(NamedTuple):
    page: int
    evicted: bytes | None  # The digest of what it held, if that is worth keeping elsewhere.


class PagePool:
    """A page that nobody holds is either blank, or cached until it is the least recently used."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders = [0] * count
        self.reserved = 0  # Pages that have been promised, and not yet taken.
        self.page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._blank = list(range(count))  # A heap, since a CPU gives memory only to pages in use.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # Cached too, and evicted first.

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unlikely) + len(self._cached) - self.reserved

    def take(self) -> TakenPage:
        """A page for one holder: the lowest blank one, or else one that is cached."""
        evicted = None
        if self._blank:
            page = heapq.heappop(self._blank)
        elif self._unlikely:
            page, _ = self._unlikely.popitem(last=False)
            self._remove_name(page)
        else:
            page, _ = self._cached.popitem(last=False)
            evicted = self._remove_name(page)
        self.holders[page] = 1
        return TakenPage(page, evicted)

    def _remove_name(self, page: int) -> bytes:
        digest = self._digest_of.pop(page)
        del self.page_of[digest]
        return digest

    def name(self, page: int, digest: bytes) -> None:
        """Lets a held page be found by its digest, unless another already has those contents."""
        if digest not in self.page_of:
            self.page_of[digest] = page
            self._digest_of[page] = digest

    def hold(self, page: int) -> None:
        self._cached.pop(page, None)
        self._unlikely.pop(page, None)
        self.holders[page] += 1

    def release(self, page: int, likely_reused: bool = True) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if page in self._digest_of:
            (self._cached if likely_reused else self._unlikely)[page] = None
        else:
            heapq.heappush(self._blank, page)
