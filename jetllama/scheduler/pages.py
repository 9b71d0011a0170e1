"""Who holds which page of the KV cache, and which full pages can be found again by their tokens."""

import json
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b

from jetllama.step import CopyPage, Preparation
from jetllama.util.arrays import ceil_div

_DIGEST_BYTES = 16


def salt_digest(salt: str | None, adapter: bytes = b"", tenant: str = "") -> bytes:
    """What a sequence's first page follows, given its adapter's digest.

    No salt can pass for the digest of a page, for an adapter, or for another tenant.
    """
    if salt is None and not adapter and not tenant:
        return b""
    data = json.dumps([tenant, salt]).encode()
    return blake2b(data, digest_size=_DIGEST_BYTES, key=adapter, person=b"salt").digest()


def page_digest(before: bytes, tokens: list[int]) -> bytes:
    """Names a page by its tokens, and by the digest of all that is before them.

    The hash is cryptographic, because a collision would show one user's context to another.
    """
    return blake2b(before + array("i", tokens).tobytes(), digest_size=_DIGEST_BYTES).digest()


@dataclass(eq=False, slots=True, weakref_slot=True)
class TokenSequence:
    """A prompt and its answer so far, with the pages that hold their keys and values.

    Always `computed <= len(tokens) + pending`, except while a draft is being verified.
    """

    tokens: list[int]
    salt: bytes = b""  # It shares pages only with sequences that have the same.
    pending: int = 0  # Tokens chosen on the device that the host has not yet read.
    computed: int = 0  # Tokens whose keys and values are written, or will be by a launched step.
    published: int = 0  # Pages that have been offered for reuse.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # Each covers a page and all before it.


class PageAllocator:
    """A page that nobody holds is either blank, or cached until it is the least recently used."""

    def __init__(self, count: int, size: int) -> None:
        self.count = count
        self.size = size  # Tokens in a page.
        self.holders = [0] * count
        self._blank = list(reversed(range(count)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def _take(self) -> int:
        """A page for one holder: a blank one, or else the least recently used."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self.holders[page] = 1
        return page

    def _hold(self, sequence: TokenSequence, page: int) -> None:
        self._cached.pop(page, None)
        self.holders[page] += 1
        sequence.pages.append(page)

    def _digest(self, sequence: TokenSequence, index: int) -> bytes:
        if index == len(sequence.digests):
            tokens = sequence.tokens[index * self.size : (index + 1) * self.size]
            before = sequence.digests[-1] if index else sequence.salt
            sequence.digests.append(page_digest(before, tokens))
        return sequence.digests[index]

    def admit(self, sequence: TokenSequence, reusable: int, spare: int) -> bool:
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
        sequence.published = len(hits)
        sequence.computed = len(hits) * self.size
        return self.prepare(sequence, len(sequence.tokens), [])

    def prepare(self, sequence: TokenSequence, length: int, copies: list[Preparation]) -> bool:
        """Makes the sequence sole holder of the pages that it will write, up to `length` tokens."""
        pages = sequence.pages
        index = sequence.computed // self.size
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

    def publish(self, sequence: TokenSequence) -> None:
        """Offers the full pages. Steps run in order, so they are written by the time they are read."""
        while (sequence.published + 1) * self.size <= min(sequence.computed, len(sequence.tokens)):
            page = sequence.pages[sequence.published]
            digest = self._digest(sequence, sequence.published)
            if digest not in self._page_of:
                self._page_of[digest] = page
                self._digest_of[page] = digest
            sequence.published += 1

    def fork(self, parent: TokenSequence) -> TokenSequence:
        """A copy that shares the parent's pages, until one of the two writes."""
        child = TokenSequence(
            list(parent.tokens), parent.salt, computed=parent.computed, published=parent.published
        )
        child.digests += parent.digests
        for page in parent.pages:
            self._hold(child, page)
        return child

    def release(self, sequence: TokenSequence) -> None:
        """Lets go of its pages. The last goes first, so that a prefix outlives what follows it."""
        while sequence.pages:
            page = sequence.pages.pop()
            self.holders[page] -= 1
            if self.holders[page] == 0 and page in self._digest_of:
                self._cached[page] = None
            elif self.holders[page] == 0:
                self._blank.append(page)
        sequence.computed = sequence.published = 0

    def forget(self) -> None:
        """Empties the prefix cache, since the pages' contents are gone. Nobody may hold a page."""
        self._blank += self._cached
        for table in (self._cached, self._page_of, self._digest_of):
            table.clear()
