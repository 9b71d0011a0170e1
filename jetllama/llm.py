"""The Python API."""

import os
import queue
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, Self

from jetllama.chat.conversation import Message
from jetllama.engine.config import EngineConfig
from jetllama.errors import JetllamaError, RequestError
from jetllama.runtime.driver import start_loop
from jetllama.runtime.intake import naming_prompt
from jetllama.scheduler.params import SamplingParams
from jetllama.scheduler.request import Completion, Delta, Logprob, Request

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Result:
    """The answers to one prompt. `text`, `token_ids` and `finish_reason` are the first answer's."""

    prompt_token_ids: list[int]
    outputs: list[Completion]
    prompt_logprobs: list[Logprob]  # From the second token on, if they were asked for.
    cached_tokens: int

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.outputs[0].finish_reason


def _one_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if len(params) != count:
        raise RequestError(f"there are {count} prompts but {len(params)} SamplingParams")
    return params


def _requests(
    make: Callable[[Any, SamplingParams], Request], prompts: Sequence[Any], params: Params
) -> list[Request]:
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, _one_each(params, len(prompts)))):
        with naming_prompt(index, of=len(prompts)):
            requests.append(make(prompt, own))
    return requests


class LLM:
    """A model, ready to generate. Threads may share one; their requests are batched together."""

    def __init__(self, checkpoint_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Takes the command line's engine flags as keywords: see `EngineConfig`."""
        if "model_name" in flags:
            flags["model"] = flags.pop("model_name")
        flags["checkpoint_path"] = checkpoint_path
        flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
        self._loop = start_loop(EngineConfig(**flags))
        self.tokenizer = self._loop.intake.tokenizer
        self.layout = self._loop.runner.layout
        self._close = weakref.finalize(self, self._loop.close)

    def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when first needed."""
        self._loop.warm_up()

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Continues raw prompts, each of them text or token ids."""
        given: Any = prompts
        single = isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral))
        batch = [given] if single else given
        return self._collect(_requests(self._loop.intake.request, batch, params))

    def chat(
        self, messages: Sequence[Message] | Sequence[Sequence[Message]], params: Params = None
    ) -> list[Result]:
        """Answers one conversation, or a list of them."""
        given: Any = messages
        batch = [given] if not messages or isinstance(messages[0], Mapping) else given
        return self._collect(_requests(self._loop.intake.chat, batch, params))

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> Generator[Delta, None, None]:
        """Streams the answer to a raw prompt or a conversation. Closing the generator cancels it."""
        given: Any = prompt
        if params and params.num_beams > 1:
            raise RequestError(
                "beam search cannot be streamed, since its best answer is known only at the end"
            )
        intake = self._loop.intake
        make = intake.chat if len(prompt) and isinstance(prompt[0], Mapping) else intake.request
        return (delta for _, delta in self._run([make(given, params or SamplingParams())]))

    def close(self) -> None:
        """Stops the engine and frees its cache."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: list[Request]) -> Generator[tuple[Request, Delta], None, None]:
        """Submits the requests and yields their deltas. Those that have not ended are cancelled."""
        events: queue.SimpleQueue[tuple[Request, Delta | JetllamaError]] = queue.SimpleQueue()
        left = {request: request.params.n for request in requests}

        def post(request: Request, event: Delta | JetllamaError) -> None:
            events.put((request, event))

        for request in requests:
            request.sink = partial(post, request)
        try:
            self._loop.submit(requests)
            while left:
                request, event = events.get()
                if isinstance(event, JetllamaError):
                    raise event
                if event.finish_reason is not None:
                    left[request] -= 1
                if not left[request]:
                    del left[request]
                yield request, event
        finally:
            for request in left:
                self._loop.cancel(request)

    def _collect(self, requests: list[Request]) -> list[Result]:
        answers = {request: [Completion() for _ in range(request.params.n)] for request in requests}
        for request, delta in self._run(requests):
            answers[request][delta.answer].add(delta)
        return [Result(r.prompt, answers[r], r.prompt_logprobs, r.cached_tokens) for r in requests]
