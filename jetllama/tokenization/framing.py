"""Keeps stop strings to the answer proper: not the reasoning before it, nor the tool calls after it."""

from enum import Enum, auto
from typing import Any, NamedTuple

import regex

from jetllama.tokenization.markers import END_THINK, THINK
from jetllama.tokenization.streaming import TextStream


class ReasoningState(Enum):
    """Where an answer stands with its reasoning."""

    MAY_BEGIN = auto()
    UNDER_WAY = auto()
    JUST_ENDED = auto()  # Line breaks may follow, which belong to neither part.
    OVER = auto()


class AnswerFormat(NamedTuple):
    """What may surround the text of a chat's answer."""

    thinking: ReasoningState = ReasoningState.OVER  # As the prompt leaves it.
    call_trigger: str | None = None  # A pattern for where tool calls begin, if there may be any.
    tool_format: str | None = None  # The name of the format that they are written in.


class ReasoningSplitter:
    """Tells reasoning from what follows, as text arrives. It holds back what may be a marker."""

    def __init__(self, thinking: ReasoningState) -> None:
        self.thinking = thinking
        self.held = ""

    def push(self, text: str) -> tuple[str, str, str]:
        """Returns all the text that is now decided, the reasoning in it, and the answer in it."""
        decided = rest = self.held + text
        self.held = reasoning = ""
        if self.thinking is ReasoningState.MAY_BEGIN:
            start = rest.lstrip()
            if start.startswith(THINK):
                self.thinking = ReasoningState.UNDER_WAY
                rest = start.removeprefix(THINK)
            elif THINK.startswith(start):
                self.held = rest
                return "", "", ""
            else:
                self.thinking = ReasoningState.OVER
        if self.thinking is ReasoningState.UNDER_WAY:
            reasoning, ended, rest = rest.partition(END_THINK)
            if ended:
                self.thinking = ReasoningState.JUST_ENDED
            else:
                self.held = _overlap(reasoning, END_THINK)
                reasoning = reasoning.removesuffix(self.held)
        if self.thinking is ReasoningState.JUST_ENDED and (rest := rest.lstrip("\n")):
            self.thinking = ReasoningState.OVER
        return decided.removesuffix(self.held), reasoning, rest


def _overlap(text: str, marker: str) -> str:
    """The longest end of the text that the marker starts with."""
    return next(marker[:n] for n in range(len(marker), -1, -1) if text.endswith(marker[:n]))


class FramedTextStream(TextStream):
    """Its stop strings also wait for `least_tokens`."""

    def __init__(
        self, *arguments: Any, framing: AnswerFormat, least_tokens: int, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._splitter = ReasoningSplitter(framing.thinking)
        self._trigger = regex.compile(framing.call_trigger) if framing.call_trigger else None
        self._tokens_to_wait = least_tokens
        self._answer = ""
        self._searched = 0  # No call begins before this.
        self._calling = False

    def push(self, token: int) -> str:
        self._tokens_to_wait -= 1
        return super().push(token)

    def flush(self) -> str:
        return self._splitter.held + super().flush()

    def _before_stop(self, text: str) -> str:
        held, self._held = self._held, ""
        decided, _, answer = self._splitter.push(text.removeprefix(held))
        if self._trigger and not self._calling:
            self._answer += answer
            match = self._trigger.search(self._answer, pos=self._searched, partial=True)
            self._searched = match.start() if match else len(self._answer)
            self._calling = bool(match and not match.partial)
        if self._calling or self._tokens_to_wait >= 0:
            return held + decided
        return decided.removesuffix(answer) + super()._before_stop(held + answer)
