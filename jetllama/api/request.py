"""A request, as the engine is given it."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from jetllama.api.params import SamplingParams
from jetllama.grammar.spec import GrammarSpec
from jetllama.pooling import Pooling
from jetllama.vision import Tile

_ids = count()


class ReasoningState(Enum):
    """Where an answer stands with its reasoning."""

    MAY_BEGIN = auto()
    UNDER_WAY = auto()
    JUST_ENDED = auto()  # Line breaks may follow, which belong to neither part.
    OVER = auto()


class AnswerFormat(NamedTuple):
    """How to find the reasoning before an answer's text, and the tool calls after it."""

    reasoning: ReasoningState = ReasoningState.OVER  # The state in which the prompt ends.
    call_trigger: str | None = None  # A pattern for where tool calls begin, if there may be any.
    tool_format: str | None = None  # A key of `TOOL_FORMATS`.
    reasoning_format: str = "think"  # A key of `REASONING_FORMATS`.
    follows_schema: bool = False  # Whether the text is held to the caller's schema or regex.


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt that has been tokenized and checked, and the answers that are wanted for it.

    It is plain data, and crosses to the engine's process as it is. The engine keeps its progress in
    a `RequestState`.
    """

    prompt: list[int]
    params: SamplingParams
    max_tokens: int  # `params.max_tokens`, cut to the room that is left after the prompt.
    starts_turn: bool = False  # Whether its answers begin a chat turn, or continue the prompt.
    grammar: GrammarSpec | None = None
    answer_format: AnswerFormat | None = None  # None if the answers are only text.
    lora: str | None = None  # The name of its adapter.
    tenant: str = ""  # The name of its API key, on a server that has keys.
    pooling: Pooling | None = None  # The model's, if the prompt is to be embedded or scored.
    second_text: range = range(0)  # The positions that are marked as those of a pair's second text.
    tiles: tuple[Tile, ...] = ()  # Those of the prompt's images, in order.
    id: int = field(default_factory=_ids.__next__)  # Unique in the process that made it.
    created_at: float = field(default_factory=time.monotonic)

    @property
    def is_beam_search(self) -> bool:
        """A request for no tokens has nothing to search for."""
        return self.params.num_beams > 1 and self.max_tokens > 0

    @property
    def width(self) -> int:
        """How many of the batch's sequences its answers take, together."""
        return self.params.num_beams if self.is_beam_search else self.params.n
