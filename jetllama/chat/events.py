"""What happens in an answer, in terms that every protocol can spell in its own way."""

from collections.abc import Sequence
from typing import NamedTuple

from jetllama.api.request import Logprob


class Text(NamedTuple):
    """More of an answer. Every token is among some event's ids, even one that adds no text."""

    answer: int  # Which of the call's answers, counted through all its prompts.
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Logprob]


class Reasoning(NamedTuple):
    """More of the reasoning that comes before an answer's text."""

    answer: int
    text: str


class CallStart(NamedTuple):
    """A tool call begins. An answer's calls come after all of its text."""

    answer: int
    number: int  # Among the answer's calls, from 0.
    id: str
    name: str


class Arguments(NamedTuple):
    """More of the JSON of a call's arguments."""

    answer: int
    number: int
    text: str


class Finish(NamedTuple):
    """The end of an answer. It comes in the same batch as the answer's last token."""

    answer: int
    reason: str  # "stop", "length" or "tool_calls".
    # With "stop": the stop token, or the token that completed a stop string or a grammar.
    stopped_by: int | None = None


Event = Text | Reasoning | CallStart | Arguments | Finish
