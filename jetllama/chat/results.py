"""Pairs tools' results with their calls. Most templates show no ids, so the order must say it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jetllama.chat.conversation import Message

_NO_RESULT = "(This call has no result.)"


@dataclass
class _Round:
    """A turn that makes calls. Results are known by their positions in the conversation."""

    ids: list[str]
    results: dict[int, int] = field(default_factory=dict)  # By the number of the call.
    following: list[int] = field(default_factory=list)  # Those before the next such turn.

    def take(self, result: int, call_id: str | None) -> bool:
        """Gives a result to the first unanswered call with that id, or with any id for None."""
        for number, own in enumerate(self.ids):
            if number not in self.results and call_id in (None, own):
                self.results[number] = result
                return True
        return False

    @property
    def in_call_order(self) -> list[int | None]:
        return [self.results.get(number) for number in range(max(self.results, default=-1) + 1)]


def _rounds(messages: Sequence[Message]) -> dict[int, _Round]:
    """By position. A result that names no call answers the next one that has no other."""
    rounds: dict[int, _Round] = {}
    latest_with: dict[str, _Round] = {}  # Some clients use the same ids in every turn.
    latest = _Round([])
    unnamed = []
    for position, message in enumerate(messages):
        if "tool_calls" in message:
            latest = rounds[position] = _Round([call["id"] for call in message["tool_calls"]])
            latest_with |= dict.fromkeys(latest.ids, latest)
        elif message["role"] == "tool":
            latest.following.append(position)
            call_id = message.get("tool_call_id", "")
            if not (call_id in latest_with and latest_with[call_id].take(position, call_id)):
                unnamed.append((latest, position))
    for own_round, position in unnamed:
        own_round.take(position, None)
    return rounds


def with_results_paired(messages: Sequence[Message]) -> list[Message]:
    """Where results would be read as other calls', they are moved to follow their own, in order."""
    unpaired = {
        position: each
        for position, each in _rounds(messages).items()
        if each.in_call_order != each.following[: len(each.in_call_order)]
    }
    moved = {result for each in unpaired.values() for result in each.results.values()}
    paired = []
    for position, message in enumerate(messages):
        if position not in moved:
            paired.append(message)
        if own := unpaired.get(position):
            for call_id, result in zip(own.ids, own.in_call_order):
                missing = {"role": "tool", "tool_call_id": call_id, "content": _NO_RESULT}
                paired.append(missing if result is None else messages[result])
    return paired
