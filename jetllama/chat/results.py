"""Pairs tool results with their calls. Most templates show no ids, so the order must match."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jetllama.chat.conversation import Message

_NO_RESULT = "(This call has no result.)"


@dataclass
class _CallTurn:
    """A turn that makes tool calls. Results are identified by position in the conversation."""

    ids: list[str]
    results: dict[int, int] = field(default_factory=dict)  # Each result, by the index of its call.
    # All results up to the next turn that makes calls, in order.
    following: list[int] = field(default_factory=list)

    def assign(self, result: int, call_id: str | None) -> bool:
        """Assigns a result to the first unanswered call with that id, or with any id for None."""
        for index, own in enumerate(self.ids):
            if index not in self.results and call_id in (None, own):
                self.results[index] = result
                return True
        return False

    @property
    def in_call_order(self) -> list[int | None]:
        return [self.results.get(index) for index in range(max(self.results, default=-1) + 1)]


def _call_turns(messages: Sequence[Message]) -> dict[int, _CallTurn]:
    """The turns that make calls, by position.

    A result whose id names no call answers the next call that has no other result.
    """
    call_turns: dict[int, _CallTurn] = {}
    latest_with: dict[str, _CallTurn] = {}  # Some clients use the same ids in every turn.
    latest = _CallTurn([])
    unnamed = []
    for position, message in enumerate(messages):
        if "tool_calls" in message:
            latest = call_turns[position] = _CallTurn(
                [call["id"] for call in message["tool_calls"]]
            )
            latest_with |= dict.fromkeys(latest.ids, latest)
        elif message["role"] == "tool":
            latest.following.append(position)
            call_id = message.get("tool_call_id", "")
            if not (call_id in latest_with and latest_with[call_id].assign(position, call_id)):
                unnamed.append((latest, position))
    for call_turn, position in unnamed:
        call_turn.assign(position, None)
    return call_turns


def with_results_paired(messages: Sequence[Message]) -> list[Message]:
    """Moves results that would be read as another call's to follow their own turn, in order."""
    unpaired = {
        position: each
        for position, each in _call_turns(messages).items()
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
