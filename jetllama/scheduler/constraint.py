"""A constraint limits each token of an answer to those that its earlier tokens allow."""

from collections.abc import Sequence
from typing import Protocol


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
