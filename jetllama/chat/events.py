"""What happens in an answer, in terms that every protocol can spell in its own way."""

from collections.abc import Sequence
from typing import NamedTuple

from jetllama.scheduler.request import Logprob


class Text(NamedTuple):
    """More of an answer. A stop token is among the ids, and adds no text."""

    answer: int  # Which of the call's answers, counted through all its prompts.
    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Logprob]


class Finish(NamedTuple):
    """The end of an answer. It comes in the same batch as the answer's last text, right after it."""

    answer: int
    reason: str  # "stop" or "length".
    # With "stop": the stop token, or the token that completed a stop string or a grammar.
    stopped_by: int | None = None


Event = Text | Finish
