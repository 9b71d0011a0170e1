"""Splits one answer into reasoning, text and tool calls, as it arrives.

The grammar has seen to it that calls are well formed, so this only finds their parts.
"""

import secrets
from collections.abc import Iterator, Sequence

import regex

from jetllama.chat.arguments import ARGUMENT_READERS, ArgumentReader
from jetllama.chat.events import Arguments, CallStart, Event, Reasoning, Text
from jetllama.chat.tool_formats import TOOL_FORMATS, ToolFormat
from jetllama.grammar.spec import ToolSchema
from jetllama.tokenization.framing import AnswerFormat, ReasoningSplitter, ReasoningState


class _CallReader:
    """Reads the rest of an answer, from where its calls begin."""

    def __init__(self, answer: int, form: ToolFormat, tools: Sequence[ToolSchema]) -> None:
        self._answer = answer
        self._form = form
        self._schemas = {tool.name: tool.schema for tool in tools}
        self._unread = ""
        self._arguments: ArgumentReader | None = None  # Set while some are being read.
        self._calls = 0

    @property
    def made_calls(self) -> bool:
        return self._calls > 0 and self._arguments is None

    def read(self, text: str) -> Iterator[Event]:
        self._unread += text
        while self._unread:
            if self._arguments is None:
                head = regex.match(self._form.up_to_arguments(first=not self._calls), self._unread)
                if not head:
                    return
                name = head["name"]
                yield CallStart(self._answer, self._calls, f"call_{secrets.token_hex(12)}", name)
                self._calls += 1
                reader = ARGUMENT_READERS[self._form.argument_syntax]
                self._arguments = reader(self._schemas.get(name, "{}"))
                self._unread = self._unread[head.end() :]
            arguments, self._unread = self._arguments.read(self._unread)
            if arguments:
                yield Arguments(self._answer, self._calls - 1, arguments)
            if not self._arguments.has_ended:
                return
            self._arguments = None


class Reader:
    def __init__(
        self, answer: int, framing: AnswerFormat, tools: Sequence[ToolSchema] = ()
    ) -> None:
        self._answer = answer
        self._framing = framing
        self._tools = tools
        self._splitter = ReasoningSplitter(framing.thinking)
        self._trigger = regex.compile(framing.call_trigger) if framing.call_trigger else None
        self._has_reasoned = False
        # Those at the end of the reasoning so far. They count only if more follows.
        self._line_breaks = ""
        self._unread = ""
        self._has_text = False
        self._calls: _CallReader | None = None  # Set once they have begun.

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.thinking is ReasoningState.UNDER_WAY

    @property
    def made_calls(self) -> bool:
        return self._calls is not None and self._calls.made_calls

    def read(self, text: str, *, last: bool) -> Iterator[Event]:
        """Its `Text` events have no token ids."""
        _, reasoning, answer = self._splitter.push(text)
        if last and self.is_reasoning:
            reasoning += self._splitter.held
        elif last:
            answer += self._splitter.held
        if reasoning := self._trimmed(reasoning):
            yield Reasoning(self._answer, reasoning)
        self._unread += answer
        if self._calls is None and (text := self._take_text(last)):
            self._has_text = True
            yield Text(self._answer, text, (), ())
        if self._calls is not None:
            calls, self._unread = self._unread, ""
            yield from self._calls.read(calls)

    def _trimmed(self, reasoning: str) -> str:
        """Without the line breaks that templates put inside the markers."""
        reasoning = self._line_breaks + reasoning if self._has_reasoned else reasoning.lstrip("\n")
        kept = reasoning.rstrip("\n")
        self._line_breaks = reasoning[len(kept) :]
        self._has_reasoned |= bool(kept)
        return kept

    def _take_text(self, last: bool) -> str:
        """All up to where a call begins, or might."""
        # Once there has been text, a stand-in for it keeps a pattern for the start from matching.
        before = "." if self._has_text else ""
        end = len(self._unread)
        if self._trigger is not None:
            match = self._trigger.search(before + self._unread, pos=len(before), partial=not last)
            if match:
                end = match.start() - len(before)
                if not match.partial:
                    form = TOOL_FORMATS[str(self._framing.tool_format)]
                    self._calls = _CallReader(self._answer, form, self._tools)
        text, self._unread = self._unread[:end], self._unread[end:]
        return text
