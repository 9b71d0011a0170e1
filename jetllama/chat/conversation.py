"""What has been said so far, in the one form that every protocol and template shares."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from jetllama.chat.content import IMAGE_MARK, AttachedImage, join_parts, malformed
from jetllama.chat.tools import ToolSet
from jetllama.errors import Param, RequestError

Message = Mapping[str, Any]  # In OpenAI's shape.
# Claude Code begins its system prompt with a line for Anthropic's accounts. It changes with each
# request, so nothing after it would ever be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")


@dataclass(frozen=True)
class Conversation(Sequence[Message]):
    """Messages that are known to be well formed, for the assistant to answer.

    Each one's content is a string, and each replayed call's arguments are an object.
    """

    messages: tuple[Message, ...]
    tools: ToolSet = ToolSet()
    template_values: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # Whether to put a BOS in front, if the template does not.
    answer_schema: Mapping[str, Any] | None = None  # To show to the model.
    images: tuple[AttachedImage, ...] = ()  # Their marks are in the contents: see `content.py`.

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
        images: list[AttachedImage] = []
        checked = tuple(_checked(message, images) for message in messages)
        if not checked:
            raise RequestError(Param("messages"), "is empty")
        if checked[0]["role"] == "system":
            system = {**checked[0], "content": _BILLING_LINE.sub("", checked[0]["content"])}
            was_only_that = checked[0]["content"] and not system["content"] and checked[1:]
            checked = checked[1:] if was_only_that else (system, *checked[1:])
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                Param("continue_final_message"), "cannot be used with `add_generation_prompt`"
            )
        values = dict(chat_template_kwargs or {})
        if reasoning_effort is not None:
            thinks = reasoning_effort != "none"
            values = {"reasoning_effort": reasoning_effort, "enable_thinking": thinks} | values
        return cls(
            checked,
            ToolSet.of(tools, tool_choice, parallel_tool_calls),
            values,
            add_generation_prompt is not False and not continue_final_message,
            continue_final_message,
            add_special_tokens,
            images=tuple(images),
        )

    def with_answer_schema(self, schema: Mapping[str, Any] | None) -> Self:
        """A grammar alone does not tell the model which keys there are, or what they mean."""
        says_nothing = schema in (None, {}, {"type": "object"})
        return self if says_nothing else replace(self, answer_schema=schema)

    def with_notes(self, notes: Mapping[int, str]) -> Self:
        """Puts a line of text in the place of each of these images, by their indices."""

        def noted(mark: re.Match[str]) -> str:
            if int(mark[1]) not in notes:
                return mark[0]
            before, after = "\n" * (mark.start() > 0), "\n" * (mark.end() < len(mark.string))
            return before + notes[int(mark[1])] + after

        messages = (
            {**each, "content": IMAGE_MARK.sub(noted, each["content"])} for each in self.messages
        )
        return replace(self, messages=tuple(messages))

    def deferring(self, tool_names: Collection[str]) -> Self:
        return replace(self, tools=self.tools.deferring(tool_names))

    def __getitem__(self, index: Any) -> Any:
        return self.messages[index]

    def __len__(self) -> int:
        return len(self.messages)


def _checked_call(call: object) -> dict[str, Any]:
    """Arguments that were cut short, or are no object, count as none. The result will say why."""
    match call:
        case {"function": {"name": str(name)} as function, **rest}:
            arguments = function.get("arguments")
        case _:
            raise malformed("tool call needs a `function.name`")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    function = {
        "name": name,
        "arguments": dict(arguments) if isinstance(arguments, Mapping) else {},
    }
    return {"id": str(rest.get("id") or ""), "type": "function", "function": function}


def _checked(message: object, images: list[AttachedImage]) -> Message:
    if not (isinstance(message, Mapping) and isinstance(role := message.get("role"), str)):
        raise malformed("message needs a `role` and a `content`, both strings")
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = join_parts(content, role, images)
    elif content is None and role in ("assistant", "tool"):
        content = ""
    if not isinstance(content, str):
        raise malformed("message needs a `role` and a `content`, both strings")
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
