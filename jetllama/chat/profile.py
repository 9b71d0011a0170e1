"""What a chat template has been found to do, and whether it would keep a given conversation."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count, takewhile
from typing import Any

from jetllama.chat.content import IMAGE_MARK, as_parts
from jetllama.chat.conversation import Message
from jetllama.chat.jinja import ChatTemplate, TemplateError
from jetllama.chat.reasoning_formats import ReasoningFormat
from jetllama.chat.tool_formats import GENERIC_FORMAT, ToolFormat

_PLACEHOLDER = re.compile(r"zq(\d+)qz")
PROBE_NAME = "probe_tool"
PROBE_SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Some text."},
        "count": {"type": "integer", "description": "A number."},
        "flags": {"type": "array", "items": {"type": "boolean"}, "description": "A list."},
    },
    "required": [],
}
_QUESTION = {"role": "user", "content": "zq"}
_PROBE_DESCRIPTION = "zq-tool-qz"
_PROBE_FUNCTION = {
    "name": PROBE_NAME,
    "description": _PROBE_DESCRIPTION,
    "parameters": PROBE_SCHEMA,
}
PROBE_TOOLS = ({"type": "function", "function": _PROBE_FUNCTION},)


def leading_system_count(messages: Sequence[Message]) -> int:
    """How many system messages the conversation begins with."""
    return len(list(takewhile(lambda each: each["role"] == "system", messages)))


def _with_placeholders(messages: Sequence[Message]) -> tuple[list[Message], int]:
    """The turns with numbered placeholders for texts and calls, and how many placeholders."""
    numbers = count()

    def placeholder() -> str:
        return f"zq{next(numbers)}qz"

    probe_turns: list[Message] = []
    for message in messages:
        turn = {**message, "content": placeholder() if message["content"] else ""}
        if "reasoning_content" in turn:
            turn["reasoning_content"] = "Hm."
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                {**call, "function": {"name": PROBE_NAME, "arguments": {"text": placeholder()}}}
                for call in turn["tool_calls"]
            ]
        probe_turns.append(turn)
    return probe_turns, next(numbers)


class ReasoningField(Enum):
    """Where in a past message a template looks for its reasoning."""

    REASONING_CONTENT = auto()
    THINKING = auto()
    CONTENT_PART = auto()

    def holding_reasoning(self, message: Message) -> Message:
        reasoning = message.get("reasoning_content")
        if not reasoning or self is ReasoningField.REASONING_CONTENT:
            return message
        if self is ReasoningField.THINKING:
            return {**message, "thinking": reasoning}
        text = {"type": "text", "text": message["content"]}
        return {**message, "content": [{"type": "thinking", "thinking": reasoning}, text]}


@dataclass(frozen=True)
class TemplateProfile:
    """A template's traits, found by `probing.py`. The defaults assume that it supports nothing."""

    template: ChatTemplate
    needs_list_of_tools: bool = False  # Whether the template fails if `tools` is None.
    needs_text_in_answers: bool = False  # Whether it fails on an assistant's turn that is empty.
    takes_parts: bool = False  # Whether a user's content may be a list of texts and images.
    needs_parts: bool = False  # Whether all content must be such a list.
    reasoning_format: ReasoningFormat | None = None
    reasoning_field: ReasoningField = ReasoningField.REASONING_CONTENT

    tool_format: ToolFormat = GENERIC_FORMAT
    has_own_format: bool = False
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    needs_short_ids: bool = False
    takes_parallel_calls: bool = True
    keeps_text_beside_calls: bool = True
    call_prefix: str = ""  # What is rendered between an assistant's text and its first call's name.

    keeps_system: bool = False
    keeps_several_systems: bool = False
    keeps_later_system: bool = False
    needs_user_first: bool = True
    alternates: bool = True

    def drops_text(self, message: Message) -> bool:
        has_both = bool(message["content"]) and "tool_calls" in message
        return has_both and not self.keeps_text_beside_calls

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any],
        values: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders the prompt, restoring any text beside calls that the template would drop."""
        turns = list(messages)
        dropped = {}  # Texts, by the placeholder that is put before the first call's name.
        for index, message in enumerate(messages):
            if self.drops_text(message):
                placeholder = secrets.token_hex(16)
                dropped[placeholder] = self.tool_format.write_preamble(message["content"])
                first, *others = message["tool_calls"]
                function = {**first["function"], "name": placeholder + first["function"]["name"]}
                calls = [{**first, "function": function}, *others]
                turns[index] = {**message, "content": "", "tool_calls": calls}
        given = tools if tools or self.needs_list_of_tools else None
        text = self.template.render(
            list(map(self._as_taken, turns)),
            given,
            self._with_known_effort(values),
            add_generation_prompt=add_generation_prompt,
        )
        start = self.call_prefix
        for placeholder, content in dropped.items():
            text = text.replace(start + placeholder, content + start, 1).replace(placeholder, "")
        return text

    def _as_taken(self, message: Message) -> Message:
        """The message with its fields as the template wants them."""
        message = self.reasoning_field.holding_reasoning(message)
        is_empty = not (message["content"] or "tool_calls" in message)
        if is_empty and message["role"] == "assistant" and self.needs_text_in_answers:
            message = {**message, "content": " "}
        if isinstance(content := message["content"], str):
            shows_image = (
                self.takes_parts and message["role"] == "user" and IMAGE_MARK.search(content)
            )
            if shows_image or self.needs_parts:
                return {**message, "content": as_parts(content)}
        return message

    def _with_known_effort(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        efforts = self.reasoning_format.nearest_efforts if self.reasoning_format else {}
        nearest = efforts.get(str(values.get("reasoning_effort")))
        return {**values, "reasoning_effort": nearest} if nearest else values

    def keeps(
        self,
        messages: Sequence[Message],
        *,
        with_tools: bool,
        values: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> bool:
        """Whether turns of this shape come out once each, in order, and with their roles.

        The first system message and the tools may be wherever the template puts them.
        """

        def render(turns: Sequence[Message]) -> str:
            tools = PROBE_TOOLS if with_tools else ()
            try:
                return self.render(
                    turns, tools, values or {}, add_generation_prompt=add_generation_prompt
                )
            except TemplateError:
                return ""

        probe_turns, placeholder_count = _with_placeholders(messages)
        text = render(probe_turns)
        found = list(map(int, _PLACEHOLDER.findall(text)))
        has_system = bool(leading_system_count(probe_turns) and probe_turns[0]["content"])
        if has_system and found.count(0) == 1:
            found.sort(key=bool)
        if not text or found != list(range(placeholder_count)):
            return False
        if with_tools and not (copies := text.count(_PROBE_DESCRIPTION)):
            return False
        # Some templates list the tools again in every system message.
        if with_tools and copies > 1 and copies > render([_QUESTION]).count(_PROBE_DESCRIPTION):
            return False
        # Some templates take the turn after the system message for the user's, whatever its role.
        first = min(leading_system_count(probe_turns), 1)
        if first == len(probe_turns) or probe_turns[first]["role"] == "user":
            return True
        if "tool_calls" in probe_turns[first]:
            return not (self.needs_user_first and self.drops_text(probe_turns[first]))
        probe_turns[first] = {**probe_turns[first], "role": "user"}
        return render(probe_turns) != text
