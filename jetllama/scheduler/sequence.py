"""A sequence of tokens, and the digests by which its pages can be found again."""

import json
from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

from jetllama.vision import Tile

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
    is_long: bool = False  # See `Span.is_long`.
    tiles: tuple[Tile, ...] = ()  # Those of its prompt's images, in order.
    pending: int = 0  # Tokens chosen on the device that the host has not yet read.
    computed: int = 0  # Tokens whose keys and values are written, or will be by a launched step.
    published: int = 0  # Pages that have been offered for reuse.
    digests: list[bytes] = field(default_factory=list)  # Each covers a page and all before it.
    # The next three have an entry for each cache group, or none while it has no pages.
    tables: "tuple[array[int], ...]" = ()
    dropped: list[int] = field(default_factory=list)  # Leading entries that it no longer holds.
    reserved: list[int] = field(default_factory=list)  # Pages that are set aside for its prompt.
    # Entries that still name a page of the host's memory, each as its group and its index.
    restores: list[tuple[int, int]] = field(default_factory=list)
    # Lengths, in pages, at which a later prompt is likely to branch off from this sequence.
    branch_points: tuple[int, ...] = ()

    @property
    def can_run(self) -> bool:
        """Whether it has pages, and they are all on the device."""
        return bool(self.tables) and not self.restores

    def become_long(self) -> None:
        """Its keys will all differ, so it shares no page with a short one. It must have none now."""
        self.is_long = True
        self.salt = blake2b(self.salt, digest_size=_DIGEST_BYTES, person=b"long").digest()
        self.digests = []

    def tiles_between(self, start: int, end: int) -> list[Tile]:
        """The tiles that have a token at any of these positions."""
        return [tile for tile in self.tiles if max(tile.start, start) < min(tile.end, end)]

    def digest(self, index: int, page_size: int) -> bytes:
        """The digest of one of its full pages. It covers the whole of any tile in that page."""
        digests = self.digests
        while len(digests) <= index:
            start = len(digests) * page_size
            before = digests[-1] if digests else self.salt
            for tile in self.tiles_between(start, start + page_size):
                data = before + tile.digest
                before = blake2b(data, digest_size=_DIGEST_BYTES, person=b"tile").digest()
            digests.append(page_digest(before, self.tokens[start : start + page_size]))
        return digests[index]
