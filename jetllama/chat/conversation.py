"""What has been said so far, in the one form that every protocol and template shares."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from jetllama.chat.tools import TOOL_NAME, Toolbox
from jetllama.errors import RequestError, UnsupportedError

Message = Mapping[str, Any]  # In OpenAI's shape.


@dataclass(frozen=True)
class Conversation(Sequence[Message]):
    """Messages that are known to be well formed, for the assistant to answer.

    Each one's content is a string, and each replayed call's arguments are an object.
    """

    messages: tuple[Message, ...]
    tools: Toolbox = Toolbox()
    template_values: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # Whether to put a BOS in front, if the template does not.

    @classmethod
    def of(
        cls,
        messages: Iterable[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
    ) -> Self:
        """Checks a caller's messages and options, and copies what a template may see of them."""
        if isinstance(messages, cls):
            return messages
        checked = tuple(map(_checked, messages))
        if not checked:
            raise RequestError("`messages` is empty")
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "`continue_final_message` cannot be used with `add_generation_prompt`"
            )
        values = dict(chat_template_kwargs or {})
        if reasoning_effort is not None:
            thinks = reasoning_effort != "none"
            values = {"reasoning_effort": reasoning_effort, "enable_thinking": thinks} | values
        return cls(
            checked,
            Toolbox.of(tools, tool_choice, parallel_tool_calls),
            values,
            add_generation_prompt is not False and not continue_final_message,
            continue_final_message,
            add_special_tokens,
        )

    def __getitem__(self, index: Any) -> Any:
        return self.messages[index]

    def __len__(self) -> int:
        return len(self.messages)


def _malformed(what: str) -> RequestError:
    return RequestError(f"each {what}", field="messages")


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedError(
                f"`messages` has a part of type {kind[:60]}; only text is supported"
            )
    raise _malformed("part of a message needs a `type` and a `text`")


def _checked_call(call: object) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function, **rest} if TOOL_NAME.fullmatch(name):
            arguments = function.get("arguments") or {}
        case _:
            raise _malformed(
                "tool call needs a `function.name`, of up to 128 letters, digits or _.:-"
            )
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = {}  # The call was cut short, and its result will say so.
    if not isinstance(arguments, Mapping):
        raise _malformed("tool call's `arguments` must be a JSON object")
    function = {"name": name, "arguments": dict(arguments)}
    return {"id": str(rest.get("id", "")), "type": "function", "function": function}


def _checked(message: object) -> Message:
    if not (isinstance(message, Mapping) and isinstance(role := message.get("role"), str)):
        raise _malformed("message needs a `role` and a `content`, both strings")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(map(_text_of, content))
    elif content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        raise _malformed("message needs a `role` and a `content`, both strings")
    checked: dict[str, Any] = {
        "role": "system" if role == "developer" else role,
        "content": content,
    }
    if role == "assistant":
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            checked["reasoning_content"] = str(reasoning)
        if calls := message.get("tool_calls"):
            checked["tool_calls"] = list(map(_checked_call, calls))
    if role == "tool":
        checked |= {key: str(message[key]) for key in ("tool_call_id", "name") if message.get(key)}
    return checked
