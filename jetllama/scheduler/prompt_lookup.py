"""A proposer that guesses that the text goes on as it did when it last ended this way."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from jetllama.scheduler.sequence import TokenSequence
from jetllama.scheduler.speculation import DraftRequest

_MATCH_LENGTHS = (8, 4, 3, 2)  # Tokens, in the order that they are tried.
_MOST_AFTER_SHORTEST_MATCH = 3  # Such a match is weak evidence.


class PromptLookup:
    def __init__(self) -> None:
        # Each sequence as a string with a character for each token, which `rfind` searches fast.
        self._histories: WeakKeyDictionary[TokenSequence, str] = WeakKeyDictionary()

    def propose(self, wanted: Sequence[DraftRequest]) -> list[list[int]]:
        return [_continuation(self._history(sequence), most) for sequence, most, _ in wanted]

    def _history(self, sequence: TokenSequence) -> str:
        history = self._histories.get(sequence, "")
        history += "".join(map(chr, sequence.tokens[len(history) :]))
        self._histories[sequence] = history
        return history


def _continuation(history: str, most: int) -> list[int]:
    """What followed the latest earlier match of the history's end."""
    for length in _MATCH_LENGTHS:
        match = history.rfind(history[-length:], 0, len(history) - 1)
        if match < 0:
            continue
        if length == _MATCH_LENGTHS[-1]:
            most = min(most, _MOST_AFTER_SHORTEST_MATCH)
        following = history[match + length : match + length + most]
        # If the match is so near the end that too little follows it, the text is in a loop.
        return [*map(ord, (following * most)[:most])]
    return []
