"""A request, and what comes back for it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jetllama.api.params import SamplingParams
from jetllama.errors import JetllamaError
from jetllama.grammar.constraint import Constraint
from jetllama.grammar.spec import GrammarSpec
from jetllama.scheduler.pages import salt_digest
from jetllama.step import Adapter
from jetllama.tokenization.framing import AnswerFormat


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # The likeliest tokens at this position, best first.


class Delta(NamedTuple):
    """More of one answer. A stop token is among the ids, and adds no text."""

    answer: int  # Which of the request's `n`.
    token_ids: Sequence[int]
    text: str
    logprobs: Sequence[Logprob] = ()
    finish_reason: str | None = None  # "stop" or "length", on the answer's last delta.


def _drop(_: object) -> None:
    pass


@dataclass(eq=False)
class Request:
    """The engine's thread calls `sink`, which must not block. An error ends all the answers."""

    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    is_chat: bool = False
    new_constraint: Callable[[], Constraint] | None = None  # Called once for each answer.
    sink: Callable[[Delta | JetllamaError], None] = _drop
    grammar: GrammarSpec | None = None  # What `new_constraint` is compiled from.
    framing: AnswerFormat | None = None  # Set if the answers may hold reasoning or tool calls.
    lora: str | None = None  # The name of its adapter.
    adapter: Adapter | None = None  # What that name meant when it was submitted.
    tenant: str = ""  # Whose it is, on a server that has keys.
    # These are set before the first delta is sent.
    cached_tokens: int = 0
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # From the second token on.
    created_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None

    @property
    def salt(self) -> bytes:
        """Requests share cached pages only if this is the same."""
        adapter = self.adapter.digest if self.adapter else b""
        return salt_digest(self.params.cache_salt, adapter, self.tenant)

    @property
    def searches(self) -> bool:
        """Whether its answers come from a beam search. With no tokens to find, there is none."""
        return self.params.num_beams > 1 and self.max_tokens > 0

    @property
    def width(self) -> int:
        """How much of the batch its answers take, together."""
        return self.params.num_beams if self.searches else self.params.n


@dataclass
class Completion:
    """One whole answer, put together from its deltas."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    reasoning_content: str = field(default="", kw_only=True)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, kw_only=True)  # As OpenAI's.

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        extras = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.finish_reason = delta.finish_reason
