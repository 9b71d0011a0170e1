"""How each kind of model sets its reasoning apart from the rest of an answer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from jetllama.api.request import AnswerFormat, ReasoningState
from jetllama.chat import harmony
from jetllama.chat.reasoning_parsers import ChannelParser, ReasoningParser, TagParser
from jetllama.grammar import lark
from jetllama.grammar.lark import ANYTHING
from jetllama.tokenization import markers

# The rule for what follows the reasoning: the caller's schema or regex, or one of a tool format's.
Body = Literal["answer", "only_calls", "text_or_calls"]
_ANY_TEXT = f"TEXT: /{ANYTHING}/"


class ReasoningFormat(ABC):
    name: ClassVar[str]
    start: ClassVar[str]
    end: ClassVar[str]
    # Whether an answer may go back to reasoning, even if the prompt has ended it.
    may_resume: ClassVar[bool] = False
    # Values of `reasoning_effort` that the model does not know, each with the nearest that it does.
    nearest_efforts: ClassVar[Mapping[str, str]] = {}

    def is_in(self, prompt: str) -> bool:
        """Whether a rendered conversation shows that its template has this format."""
        return self.start in prompt or self.end in prompt

    def state_after(self, prompt: str) -> ReasoningState:
        """Where an answer stands when it begins a turn."""
        if prompt.rstrip().endswith(self.start.rstrip()):
            return ReasoningState.UNDER_WAY
        has_ended = prompt.rstrip().endswith(self.end)
        return ReasoningState.OVER if has_ended else ReasoningState.MAY_BEGIN

    def state_within(self, content: str) -> ReasoningState:
        """Where an answer stands when it continues a message."""
        return ReasoningState.OVER

    @abstractmethod
    def rules(self, state: ReasoningState, bodies: Sequence[Body]) -> list[str]:
        """Lark for `start`, which ends with one of `bodies`, and for `TEXT`, which they may use."""

    @abstractmethod
    def parser(self, answer_format: AnswerFormat) -> ReasoningParser: ...


class Think(ReasoningFormat):
    name = "think"
    start = markers.THINK
    end = markers.END_THINK

    def state_within(self, content: str) -> ReasoningState:
        is_open = self.start in content.rpartition(self.end)[2]
        return ReasoningState.UNDER_WAY if is_open else ReasoningState.OVER

    def rules(self, state: ReasoningState, bodies: Sequence[Body]) -> list[str]:
        body = f"body: {' | '.join(bodies)}"
        if state is ReasoningState.OVER:
            return ["start: body", body, _ANY_TEXT]
        start, rest = re.escape(self.start), ANYTHING + re.escape(self.end)
        after = r"thought /\n{1,2}/? body"
        if state is ReasoningState.UNDER_WAY:
            return [f"start: {after}", body, f"thought[lazy]: {lark.regex(rest)}", _ANY_TEXT]
        reasons = lark.regex(rf"\s*{start}{ANYTHING}")
        return [
            f"start: body | {after}",
            body,
            f"thought[lazy]: {lark.regex(start + rest)}",
            f"{_ANY_TEXT} & ~{reasons}",
        ]

    def parser(self, answer_format: AnswerFormat) -> ReasoningParser:
        return TagParser(self.start, self.end, answer_format.reasoning)


class MistralThink(Think):
    name = "mistral"
    start = markers.MISTRAL_THINK
    end = markers.MISTRAL_END_THINK


class Gemma4Thought(ReasoningFormat):
    """These models may open the channel again after text, or call a tool without closing it."""

    name = "gemma4"
    start = f"{markers.GEMMA_CHANNEL}thought\n"
    end = markers.GEMMA_END_CHANNEL
    may_resume = True
    _SWITCH = (
        rf"(?<reasoning>{re.escape(start)})|(?<text>\n?{re.escape(end)})"
        f"|(?<call>{re.escape(markers.GEMMA_CALL)})"
    )

    def rules(self, state: ReasoningState, bodies: Sequence[Body]) -> list[str]:
        body = f"({' | '.join(bodies)})"
        # Free text may have thoughts anywhere in it.
        if state is ReasoningState.OVER or "text_or_calls" in bodies:
            return [f"start: {body}", _ANY_TEXT]
        inside = lark.text_without([markers.GEMMA_CHANNEL, self.end, markers.GEMMA_CALL])
        rest = f"{inside} {lark.literal(self.end)}"
        if state is ReasoningState.UNDER_WAY:
            return [f"start: THOUGHT {body}", f"THOUGHT: {rest}", _ANY_TEXT]
        return [f"start: THOUGHT? {body}", f"THOUGHT: {lark.literal(self.start)} {rest}", _ANY_TEXT]

    def parser(self, answer_format: AnswerFormat) -> ReasoningParser:
        return ChannelParser(self._SWITCH, answer_format)


class HarmonyChannels(ReasoningFormat):
    """`analysis` is reasoning. `final` is text, and so is `commentary` that is not a call."""

    name = "harmony"
    start = harmony.header("analysis")
    end = markers.HARMONY_END
    may_resume = True
    nearest_efforts: ClassVar = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
    # The models sometimes name this channel before the one that they mean.
    _STRAY = f"(?:{harmony.CHANNEL}commentary(?: to=assistant)?)?"
    _SWITCH = (
        rf"(?:\A|{re.escape(end)})(?:{re.escape(harmony.ASSISTANT)})?(?:"
        rf"(?<call>(?:{harmony.CHANNEL}\w+)? to=(?!assistant).{{1,256}}?{harmony.MESSAGE})"
        rf"|(?<reasoning>{_STRAY}{harmony.CHANNEL}analysis{harmony.HEADER_END})"
        rf"|(?<text>{_STRAY}{harmony.CHANNEL}\w+{harmony.HEADER_END}))"
    )

    def is_in(self, prompt: str) -> bool:
        """Other templates have `<|end|>` too."""
        return harmony.header("final") in prompt

    def state_after(self, prompt: str) -> ReasoningState:
        if prompt.endswith(harmony.header("final")):
            return ReasoningState.OVER
        return ReasoningState.UNDER_WAY if prompt.endswith(self.start) else ReasoningState.MAY_BEGIN

    def rules(self, state: ReasoningState, bodies: Sequence[Body]) -> list[str]:
        """A schema or a forced call allows one thought and no preamble, so the model must go on."""
        ending = lark.literal(harmony.NEXT_MESSAGE)
        if state is ReasoningState.OVER:  # The answer is already in its final message.
            ways = {
                "answer": "answer",
                "only_calls": f"{ending} only_calls",
                "text_or_calls": "TEXT",
            }
        else:
            first = "REST_OF_THOUGHT" if state is ReasoningState.UNDER_WAY else "THOUGHT?"
            ways = {
                "answer": f"{first} FINAL answer",
                "only_calls": f"{first} only_calls",
                "text_or_calls": f"{first} (THOUGHT | PREAMBLE)* (FINAL text_or_calls | only_calls)",
            }
        return [
            f"start: {' | '.join(ways[body] for body in bodies)}",
            f"TEXT: {lark.text_without(markers.HARMONY)}",
            f"REST_OF_THOUGHT: TEXT {ending}",
            f"THOUGHT: {lark.literal(self.start)} REST_OF_THOUGHT",
            f"PREAMBLE: {lark.literal(harmony.header('commentary'))} TEXT {ending}",
            f"FINAL: {lark.regex(f'{harmony.CHANNEL}final{harmony.HEADER_END}')}",
        ]

    def parser(self, answer_format: AnswerFormat) -> ReasoningParser:
        return ChannelParser(self._SWITCH, answer_format)


# A template gets the first whose markers it writes, or strips from a past answer.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    each.name: each for each in (HarmonyChannels(), Gemma4Thought(), Think(), MistralThink())
}
