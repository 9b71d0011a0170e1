"""Splits one answer into reasoning, text and tool calls, as it arrives.

The grammar has seen to it that calls are well formed, so this only finds their parts.
"""

import secrets
from collections.abc import Iterator

import regex

from jetllama.chat.events import Arguments, CallStart, Event, Reasoning, Text
from jetllama.chat.tool_formats import head
from jetllama.tokenization.framing import ReasoningSplitter, Thinking

_HEAD = regex.compile(head('([^"]+)', "(?:arguments|parameters)") + r"(?=\{)")


class _ObjectEnd:
    """Finds where a JSON object ends, in text that comes a piece at a time."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find(self, text: str) -> int | None:
        for place, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped = character == "\\"
                self._in_string = character != '"'
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return place + 1
        return None


class Reader:
    def __init__(self, answer: int, thinking: Thinking, call_trigger: str | None) -> None:
        self._answer = answer
        self._splitter = ReasoningSplitter(thinking)
        self._trigger = regex.compile(call_trigger) if call_trigger else None
        self._has_reasoned = False
        # Those at the end of the reasoning so far. They count only if more follows.
        self._line_breaks = ""
        self._unread = ""
        self._has_text = False
        self._calling = False
        self._arguments: _ObjectEnd | None = None  # Set while some are being read.
        self._calls = 0

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.thinking is Thinking.UNDER_WAY

    @property
    def made_calls(self) -> bool:
        return self._calls > 0 and self._arguments is None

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
        if not self._calling and (text := self._take_text(last)):
            self._has_text = True
            yield Text(self._answer, text, (), ())
        if self._calling:
            yield from self._take_calls()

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
                self._calling = not match.partial
        text, self._unread = self._unread[:end], self._unread[end:]
        return text

    def _take_calls(self) -> Iterator[Event]:
        while self._unread:
            if self._arguments is None:
                if not (match := _HEAD.search(self._unread)):
                    return
                yield CallStart(
                    self._answer, self._calls, f"call_{secrets.token_hex(12)}", match[1]
                )
                self._calls += 1
                self._arguments = _ObjectEnd()
                self._unread = self._unread[match.end() :]
            end = self._arguments.find(self._unread)
            yield Arguments(self._answer, self._calls - 1, self._unread[:end])
            self._unread = "" if end is None else self._unread[end:]
            if end is not None:
                self._arguments = None
