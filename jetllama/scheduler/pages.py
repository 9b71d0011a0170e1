"""Who holds which page of the KV cache, and which full pages can be found again by their tokens."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b

from jetllama.arrays import ceil_div
from jetllama.step import CopyPage, Preparation


@dataclass(eq=False, slots=True)
class Sequence:
    """Invariant: computed <= len(tokens) + pending, apart from a draft that is being verified."""

    tokens: list[int]
    pending: int = 0  # Tokens chosen on the device that the host has not yet read.
    computed: int = 0  # Tokens whose keys and values are written, or will be by a launched step.
    published: int = 0  # Pages that have been offered for reuse.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # Each covers a page and all before it.


class PageAllocator:
    """A page that nobody holds is either blank, or cached until it is the least recently used."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self.holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self.holders[page] = 1
        return page

    def _hold(self, sequence: Sequence, page: int) -> None:
        self._cached.pop(page, None)
        self.holders[page] += 1
        sequence.pages.append(page)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """Cryptographic, because a collision would show one user's context to another."""
        if index == len(sequence.digests):
            tokens = array("i", sequence.tokens[index * self.size : (index + 1) * self.size])
            before = sequence.digests[-1] if index else b""
            sequence.digests.append(blake2b(before + tokens.tobytes(), digest_size=16).digest())
        return sequence.digests[index]

    def admit(self, sequence: Sequence, reusable: int, spare: int) -> bool:
        """Finds pages for all its tokens, cached ones for up to `reusable`, if `spare` would be left."""
        hits = []
        for index in range(reusable // self.size):
            if (page := self._page_of.get(self._digest(sequence, index))) is None:
                break
            hits.append(page)
        shared = sum(self.holders[page] > 0 for page in hits)
        if ceil_div(len(sequence.tokens), self.size) - shared + spare > self.free:
            return False
        for page in hits:
            self._hold(sequence, page)
        sequence.published, sequence.computed = len(hits), len(hits) * self.size
        return self.prepare(sequence, len(sequence.tokens), [])

    def prepare(self, sequence: Sequence, length: int, copies: list[Preparation]) -> bool:
        """Makes the sequence sole holder of the pages that it will write, up to `length` tokens."""
        pages, index = sequence.pages, sequence.computed // self.size
        if index < len(pages) and self.holders[pages[index]] > 1:
            if not self.free:
                return False
            shared = pages[index]
            self.holders[shared] -= 1
            pages[index] = self._take()
            copies.append(CopyPage(source=shared, target=pages[index]))
        while len(pages) * self.size < length:
            if not self.free:
                return False
            pages.append(self._take())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers the full pages. Steps run in order, so they are written by the time they are read."""
        while (sequence.published + 1) * self.size <= min(sequence.computed, len(sequence.tokens)):
            page = sequence.pages[sequence.published]
            digest = self._digest(sequence, sequence.published)
            if digest not in self._page_of:
                self._page_of[digest], self._digest_of[page] = page, digest
            sequence.published += 1

    def fork(self, parent: Sequence) -> Sequence:
        child = Sequence(list(parent.tokens), 0, parent.computed, parent.published)
        child.digests += parent.digests
        for page in parent.pages:
            self._hold(child, page)
        return child

    def release(self, sequence: Sequence) -> None:
        """Last page first, so that a prefix outlives what follows it."""
        while sequence.pages:
            page = sequence.pages.pop()
            self.holders[page] -= 1
            if self.holders[page] == 0 and page in self._digest_of:
                self._cached[page] = None
            elif self.holders[page] == 0:
                self._blank.append(page)
        sequence.computed = sequence.published = 0

    def forget(self) -> None:
        """The pool's contents are gone. Nobody may hold a page."""
        self._blank += self._cached
        for table in (self._cached, self._page_of, self._digest_of):
            table.clear()
