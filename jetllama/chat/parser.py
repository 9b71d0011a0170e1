"""Splits an answer into reasoning, text and tool calls, as it arrives.

The grammar has seen to it that calls are well formed, so this only finds their parts.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import regex

from jetllama.api.request import AnswerFormat, ReasoningState
from jetllama.chat.arguments import ARGUMENT_READERS, ArgumentReader
from jetllama.chat.reasoning_formats import REASONING_FORMATS
from jetllama.chat.tool_formats import TOOL_FORMATS, ToolFormat
from jetllama.grammar.schemas import PropertyTypes

ToolCallDelta = dict[str, Any]  # An entry of `Delta.tool_calls`.


class _ToolCallParser:
    """Reads the rest of an answer, from where its calls begin."""

    def __init__(self, form: ToolFormat, tools: Mapping[str, PropertyTypes]) -> None:
        self._form = form
        self._tools = tools
        self._unread = ""
        self._arguments: ArgumentReader | None = None  # Set while a call's are being read.
        self._calls = 0

    @property
    def made_calls(self) -> bool:
        return self._calls > 0 and self._arguments is None

    def push(self, text: str) -> Iterator[ToolCallDelta]:
        self._unread += text
        while self._unread:
            if self._arguments is None:
                head = regex.match(self._form.up_to_arguments(first=not self._calls), self._unread)
                if not head:
                    return
                yield {
                    "index": self._calls,
                    "id": f"call_{secrets.token_hex(12)}",
                    "type": "function",
                    "function": {"name": head["name"], "arguments": ""},
                }
                self._calls += 1
                reader = ARGUMENT_READERS[self._form.argument_syntax]
                self._arguments = reader(self._tools.get(head["name"], PropertyTypes()))
                self._unread = self._unread[head.end() :]
            arguments, self._unread = self._arguments.read(self._unread)
            if arguments:
                yield {"index": self._calls - 1, "function": {"arguments": arguments}}
            if not self._arguments.has_ended:
                return
            self._arguments = None


class AnswerParser:
    def __init__(self, answer_format: AnswerFormat, tools: Mapping[str, PropertyTypes]) -> None:
        """`tools` is the `property_types` of the answer's grammar."""
        trigger = answer_format.call_trigger
        self._trigger = regex.compile(trigger) if trigger else None
        self._tool_format = answer_format.tool_format
        self._tools = tools
        self._reasoning = REASONING_FORMATS[answer_format.reasoning_format].parser(answer_format)
        self._unread = ""
        self._has_text = False
        self._calls: _ToolCallParser | None = None  # Set once the calls have begun.

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning.state is ReasoningState.UNDER_WAY

    @property
    def is_calling(self) -> bool:
        """Whether the text has ended, and calls have begun."""
        return self._calls is not None

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and the last of them is whole."""
        return self._calls is not None and self._calls.made_calls

    def push(self, text: str, *, last: bool) -> tuple[str, str, Sequence[ToolCallDelta]]:
        """Returns more of the reasoning, of the text, and of the calls. `last` holds nothing back."""
        reasoning, rest = self._reasoning.push(text, last)
        if self._trigger is None:
            return reasoning, rest, ()
        self._unread += rest
        text = "" if self._calls else self._take_text(self._trigger, last)
        if self._calls is None:
            return reasoning, text, ()
        calls, self._unread = self._unread, ""
        return reasoning, text, list(self._calls.push(calls))

    def _take_text(self, trigger: regex.Pattern, last: bool) -> str:
        """Takes the unread text up to where a call begins, or might."""
        # Once there has been text, a stand-in for it keeps a pattern for the start from matching.
        before = "." if self._has_text else ""
        match = trigger.search(before + self._unread, pos=len(before), partial=not last)
        end = match.start() - len(before) if match else len(self._unread)
        if match and not match.partial:
            self._calls = _ToolCallParser(TOOL_FORMATS[str(self._tool_format)], self._tools)
        text, self._unread = self._unread[:end], self._unread[end:]
        self._has_text |= bool(text)
        return text
