"""What a chat template has been found to do, and whether it would keep a given conversation."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

from jetllama.chat.conversation import Message
from jetllama.chat.jinja import ChatTemplate, TemplateError
from jetllama.chat.tool_formats import GENERIC_FORMAT, ToolFormat

_MARK = re.compile(r"zq(\d+)qz")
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
_PROBE_FUNCTION = {"name": PROBE_NAME, "description": "zq-tool-qz", "parameters": PROBE_SCHEMA}
PROBE_TOOLS = ({"type": "function", "function": _PROBE_FUNCTION},)


def leading_systems(messages: Sequence[Message]) -> int:
    """How many system messages the conversation begins with."""
    return len(list(takewhile(lambda each: each["role"] == "system", messages)))


def _marked(messages: Sequence[Message]) -> tuple[list[Message], int]:
    """The same turns, with numbered marks for their texts and calls, and how many marks there are."""
    numbers = count()

    def mark() -> str:
        return f"zq{next(numbers)}qz"

    marked: list[Message] = []
    for message in messages:
        turn = {**message, "content": mark() if message["content"] else ""}
        if "reasoning_content" in turn:
            turn["reasoning_content"] = "Hm."
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                {**call, "function": {"name": PROBE_NAME, "arguments": {"text": mark()}}}
                for call in turn["tool_calls"]
            ]
        marked.append(turn)
    return marked, next(numbers)


@dataclass(frozen=True)
class TemplateProfile:
    """`probing.py` fills this in. The defaults are for a template that knows nothing."""

    template: ChatTemplate
    needs_list_of_tools: bool = False  # Whether it fails if `tools` is none.
    reasons: bool = False

    tool_format: ToolFormat = GENERIC_FORMAT
    has_own_format: bool = False
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    needs_short_ids: bool = False
    takes_parallel_calls: bool = True
    keeps_text_beside_calls: bool = True
    before_first_name: str = (
        ""  # From where an assistant's text would be, up to its first call's name.
    )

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
        """Text that the template would drop beside calls is put where the model wrote it."""
        turns = list(messages)
        dropped = {}  # By the mark that is put before the first call's name.
        for index, message in enumerate(messages):
            if self.drops_text(message):
                mark = secrets.token_hex(16)
                dropped[mark] = message["content"] + (self.tool_format.after_text or "")
                first, *others = message["tool_calls"]
                function = {**first["function"], "name": mark + first["function"]["name"]}
                calls = [{**first, "function": function}, *others]
                turns[index] = {**message, "content": "", "tool_calls": calls}
        given = tools if tools or self.needs_list_of_tools else None
        text = self.template.render(
            turns, given, values, add_generation_prompt=add_generation_prompt
        )
        start = self.before_first_name
        for mark, content in dropped.items():
            text = text.replace(start + mark, content + start, 1).replace(mark, "")
        return text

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

        marked, marks = _marked(messages)
        text = render(marked)
        found = list(map(int, _MARK.findall(text)))
        has_system = bool(leading_systems(marked) and marked[0]["content"])
        if has_system and found.count(0) == 1:
            found.sort(key=bool)
        if not text or found != list(range(marks)):
            return False
        if with_tools and str(_PROBE_FUNCTION["description"]) not in text:
            return False
        # Some templates take the turn after the system message for the user's, whatever its role.
        first = min(leading_systems(marked), 1)
        if first == len(marked) or marked[first]["role"] == "user":
            return True
        if "tool_calls" in marked[first]:
            return not (self.needs_user_first and self.drops_text(marked[first]))
        marked[first] = {**marked[first], "role": "user"}
        return render(marked) != text
