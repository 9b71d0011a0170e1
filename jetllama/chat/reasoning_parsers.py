"""Tells an answer's reasoning from the rest, as it arrives."""

from abc import ABC, abstractmethod

import regex

from jetllama.api.request import AnswerFormat, ReasoningState
from jetllama.tokenization import markers


class ReasoningParser(ABC):
    state: ReasoningState

    @abstractmethod
    def push(self, text: str, last: bool) -> tuple[str, str]:
        """Returns more reasoning, and more of the rest, which is text and then calls.

        Text that may be part of a marker is held back, unless it is the `last`.
        """


def _overlap(text: str, marker: str) -> str:
    """The longest end of the text that the marker starts with."""
    if marker[0] not in text:
        return ""
    return next(marker[:n] for n in range(len(marker), -1, -1) if text.endswith(marker[:n]))


class TagParser(ReasoningParser):
    """Reasoning comes first if at all, between `start` and `end`. After it, those are only text."""

    def __init__(self, start: str, end: str, state: ReasoningState) -> None:
        self.state = state
        self._start = start
        self._end = end
        self._held = ""
        self._has_reasoned = False
        self._line_breaks = ""  # They end the reasoning so far, and count only if more follows.

    def push(self, text: str, last: bool) -> tuple[str, str]:
        rest, self._held = self._held + text, ""
        reasoning = ""
        if self.state is ReasoningState.MAY_BEGIN:
            start = rest.lstrip()
            if start.startswith(self._start):
                self.state = ReasoningState.UNDER_WAY
                rest = start.removeprefix(self._start)
            elif self._start.startswith(start) and not last:
                self._held = rest
                return "", ""
            else:
                self.state = ReasoningState.OVER
        if self.state is ReasoningState.UNDER_WAY:
            reasoning, ended, rest = rest.partition(self._end)
            if ended:
                self.state = ReasoningState.JUST_ENDED
            elif not last:
                self._held = _overlap(reasoning, self._end)
            reasoning = self._trimmed(reasoning.removesuffix(self._held))
        if self.state is ReasoningState.JUST_ENDED and (rest := rest.lstrip("\n")):
            self.state = ReasoningState.OVER
        return reasoning, rest

    def _trimmed(self, reasoning: str) -> str:
        """Drops the line breaks that templates put just inside the markers."""
        reasoning = self._line_breaks + reasoning if self._has_reasoned else reasoning.lstrip("\n")
        kept = reasoning.rstrip("\n")
        self._line_breaks = reasoning[len(kept) :]
        self._has_reasoned |= bool(kept)
        return kept


class ChannelParser(ReasoningParser):
    """The answer may switch between reasoning and text any number of times, until its calls begin.

    `switch` is a pattern whose group `reasoning`, `text` or `call` says what comes next. A call's
    group is passed on with all that follows it. If no tool may be called, that is reasoning.
    """

    def __init__(self, switch: str, answer_format: AnswerFormat) -> None:
        self.state = answer_format.reasoning
        self._switch = regex.compile(switch)
        self._format = answer_format
        self._unread = ""
        self._at_start = self.state is ReasoningState.MAY_BEGIN
        self._has_last_channel = False  # Once it has, nothing is read as a switch.
        self._used: set[str] = set()  # The channels that have had text.
        self._gap = ""  # Goes before the current channel's next text.

    @property
    def _channel(self) -> str:
        return "reasoning" if self.state is ReasoningState.UNDER_WAY else "text"

    def push(self, text: str, last: bool) -> tuple[str, str]:
        self._unread += text
        found = {"reasoning": "", "text": ""}
        while self._unread and not self._has_last_channel:
            # After the start, a stand-in for the earlier text keeps `\A` from matching.
            before = "" if self._at_start else "."
            match = self._switch.search(before + self._unread, pos=len(before), partial=True)
            end = match.start() - len(before) if match else len(self._unread)
            if end:
                found[self._channel] += self._take(end)
            elif not match.partial:
                self._follow(match, len(before))
            elif not last:
                break
            elif any(marker in self._unread for marker in markers.ALL):
                self._unread = ""  # The answer ended in the middle of a switch.
            else:
                found[self._channel] += self._take(len(self._unread))
        if self._has_last_channel:
            found["text"] += self._unread
            self._unread = ""
        return found["reasoning"], found["text"]

    def _take(self, length: int) -> str:
        """Takes unread text for the current channel."""
        text, self._unread = self._gap + self._unread[:length], self._unread[length:]
        self._gap = ""
        self._at_start = False
        self._used.add(self._channel)
        self._has_last_channel = self._channel == "text" and self._format.follows_schema
        return text

    def _follow(self, switch: regex.Match, offset: int) -> None:
        """Changes channel. `offset` is where the unread text begins in what was searched."""
        is_call = switch["call"] is not None and self._format.call_trigger is not None
        is_text = is_call or switch["text"] is not None
        self.state = ReasoningState.OVER if is_text else ReasoningState.UNDER_WAY
        self._unread = self._unread[(switch.start("call") if is_call else switch.end()) - offset :]
        self._gap = "\n\n" if self._channel in self._used else ""
        self._at_start = False
        self._has_last_channel = is_call
