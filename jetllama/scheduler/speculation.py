"""Speculation: guess how an answer goes on, and verify the whole guess in one step.

Each position's token is chosen as it would have been without a draft, with the same noise and the
same mask. The draft only decides how many of those choices were made on the right context.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jetllama.scheduler.sequence import TokenSequence
from jetllama.step import SamplingOptions

_FREE_MISSES = 2  # At this many wrong drafts in a row, a job starts to rest between drafts.
_LONGEST_REST = 16  # In tokens.


class DraftRequest(NamedTuple):
    sequence: TokenSequence
    most: int  # The most tokens to guess, which is at least 1.
    options: bytes = SamplingOptions().pack()  # The options that the answer is sampled with.


class Proposer(Protocol):
    """A source of drafts. It is asked once a step, for the whole batch."""

    def propose(self, wanted: Sequence[DraftRequest]) -> Sequence[list[int] | None]:
        """For each sequence, a guess at its next tokens. An empty one is no guess.

        None asks the scheduler to read the step in flight before it plans another, and ask again.
        """


class Speculation:
    """One job's drafts, and how they have fared. After repeated misses it asks less often."""

    def __init__(self, most: int, counts: Counter[str]) -> None:
        """Drafts have up to `most` tokens, and are tallied in the scheduler's `counts`."""
        self.most = most
        self.verifying: list[int] = []  # The draft in the step that has been launched.
        self.rest = 0  # How many tokens to make the plain way before the next draft.
        self._counts = counts
        self._misses = 0

    def verified(self, accepted: int) -> None:
        """Closes the launched draft, of which the first `accepted` tokens were right."""
        self._counts.update(draft_tokens=len(self.verifying), accepted_draft_tokens=accepted)
        self.verifying = []
        self._misses = 0 if accepted else self._misses + 1
        if self._misses < _FREE_MISSES:
            self.rest = 0
        else:
            self.rest = min(2 ** (self._misses - _FREE_MISSES), _LONGEST_REST)
