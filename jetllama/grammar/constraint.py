"""A constraint limits each token of an answer to those that its earlier tokens allow."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from jetllama.util.arrays import ceil_div


class Constraint(Protocol):
    """One answer's progress through a grammar, or any other rule about what may come next."""

    @property
    def mask(self) -> bytes:
        """The tokens that may come next: a bit for each, lowest first."""

    def advance(self, token: int) -> bool:
        """Takes the answer's next token, and says whether that completes the answer."""

    def preview(self, draft: Sequence[int]) -> list[bytes]:
        """The mask after each token of a draft, without advancing.

        The list stops short at the first token that is not allowed, or that would end the answer.
        """


def allows(mask: bytes, token: int) -> bool:
    byte, bit = divmod(token, 8)
    return byte < len(mask) and bool(mask[byte] >> bit & 1)


class AtLeast:
    """Keeps the stop tokens out of an answer's first tokens, unless `inner` allows nothing else."""

    def __init__(
        self, count: int, stop_ids: Iterable[int], vocab: int, inner: Constraint | None
    ) -> None:
        self._left = count
        self._stops = sum(1 << token for token in stop_ids)
        self._inner = inner
        self._anything = b"\xff" * (ceil_div(vocab, 32) * 4)

    @property
    def mask(self) -> bytes:
        mask = self._anything if self._inner is None else self._inner.mask
        if self._left <= 0:
            return mask
        others = int.from_bytes(mask, "little") & ~self._stops
        return others.to_bytes(len(mask), "little") if others else mask

    def advance(self, token: int) -> bool:
        self._left -= 1
        return self._inner is not None and self._inner.advance(token)

    def preview(self, draft: Sequence[int]) -> list[bytes]:
        if self._left > 0:
            return []
        return [self._anything] * len(draft) if self._inner is None else self._inner.preview(draft)
