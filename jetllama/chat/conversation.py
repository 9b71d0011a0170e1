"""What has been said so far, in the one form that every protocol and template shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jetllama.errors import RequestError

Message = Mapping[str, str]  # A role and its content.
_KEYS = ("role", "content")


@dataclass(frozen=True)
class Conversation(Sequence[Message]):
    """Messages that are known to be well formed, for the assistant to answer."""

    messages: tuple[Message, ...]

    @classmethod
    def of(cls, messages: Iterable[Message]) -> Self:
        """Checks a caller's messages, and copies what a template may see of them."""
        if isinstance(messages, cls):
            return messages
        checked = tuple(map(_checked, messages))
        if not checked:
            raise RequestError("`messages` is empty", field="messages")
        return cls(checked)

    def map_text(self, change: Callable[[str], str]) -> Self:
        """A copy with `change` applied to every string that the caller wrote."""
        changed = ({key: change(text) for key, text in each.items()} for each in self.messages)
        return replace(self, messages=tuple(changed))

    def __getitem__(self, index: Any) -> Any:
        return self.messages[index]

    def __len__(self) -> int:
        return len(self.messages)


def _checked(message: object) -> Message:
    if isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in _KEYS):
        return {key: message[key] for key in _KEYS}
    raise RequestError(
        "each message needs a `role` and a `content`, both strings", field="messages"
    )
