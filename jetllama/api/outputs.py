"""What comes back for a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jetllama.api.request import Request
from jetllama.errors import JetllamaError
from jetllama.pooling import Vector


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]  # The likeliest tokens at this position, best first.


class Delta(NamedTuple):
    """More of one answer. Its reasoning comes before its text, and its tool calls after.

    Every token is among some delta's ids, even one that adds no text, such as a stop token.
    """

    answer: int  # Which of the `n` answers.
    token_ids: Sequence[int]
    text: str
    logprobs: Sequence[Logprob] = ()
    finish_reason: str | None = None  # On the last delta: "stop", "length" or "tool_calls".
    reasoning_content: str = ""
    # In the shape of OpenAI's chunks. Each has its call's `index` and more `function.arguments`,
    # and a call's first also has `id`, `type` and `function.name`.
    tool_calls: Sequence[dict[str, Any]] = ()
    # The entry of `stop` or of `stop_token_ids` that ended the answer, if one did.
    stop_reason: str | int | None = None
    reasoning_tokens: int = 0  # How many of `token_ids` are reasoning.
    weight_version: int | None = None  # On the last delta: see `Result`.


class Prefill(NamedTuple):
    """What running a request's prompt showed. It comes once, before the request's first delta."""

    started_at: float | None = None  # When the request left the queue, by `time.monotonic`.
    cached_tokens: int = 0
    prompt_logprobs: Sequence[Logprob] = ()  # From the second token on, if they were asked for.
    pooled: Vector | None = None  # What a model that embeds or scores made of the prompt.
    weight_version: int = 0


Output = Prefill | Delta | JetllamaError  # An error ends all of a request's answers.
Sink = Callable[[Request, Output], None]  # The engine's thread calls it, so it must not block.


@dataclass
class Completion:
    """One whole answer, put together from its deltas."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: str | None = None
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # In OpenAI's shape.
    stop_reason: str | int | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        extras = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}

    def add(self, delta: Delta) -> None:
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.reasoning_content += delta.reasoning_content
        self.finish_reason = delta.finish_reason
        self.stop_reason = delta.stop_reason
        for call in delta.tool_calls:
            function = call["function"]
            if "id" in call:
                self.tool_calls.append(
                    {"id": call["id"], "type": "function", "function": {**function}}
                )
            else:
                self.tool_calls[call["index"]]["function"]["arguments"] += function["arguments"]


@dataclass(frozen=True)
class Result:
    """The answers to one prompt. `text`, `token_ids` and `finish_reason` are the first answer's."""

    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[Logprob]  # From the second token on, if they were asked for.
    cached_tokens: int
    weight_version: int = 0  # How many times the weights had been updated when it was made.

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.outputs[0].finish_reason
