"""The Python API."""

import os
import queue
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, Self

from jetllama.api.config import EngineConfig
from jetllama.api.generation_config import suggested_sampling
from jetllama.api.params import SamplingParams
from jetllama.api.request import Completion, Delta, Logprob, Request
from jetllama.chat.conversation import Conversation, Message
from jetllama.errors import JetllamaError, RequestError
from jetllama.runtime.answers import Answers, Transcript
from jetllama.runtime.input_processor import naming_prompt
from jetllama.runtime.startup import start_loop
from jetllama.util.progress import progress_bar

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = str | Sequence[str | None] | None
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Arrival = tuple[Request, Delta | JetllamaError]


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


def _choose_adapters(requests: list[Request], lora: Loras) -> list[Request]:
    names = [lora] * len(requests) if lora is None or isinstance(lora, str) else lora
    if not (isinstance(names, Sequence) and all(isinstance(name, str | None) for name in names)):
        raise RequestError("`lora` must be an adapter's name, or a list with one for each prompt")
    if len(names) != len(requests):
        raise RequestError(f"`lora` has {len(names)} names, for {len(requests)} prompts")
    for request, name in zip(requests, names):
        request.lora = name
    return requests


class Pending:
    """Submitted requests, and how many answers each is still owed."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.left = {request: request.params.n for request in requests}

    def take(self, arrival: Arrival) -> tuple[Request, Delta]:
        """Counts what has come from the engine, and raises it if it is an error."""
        request, event = arrival
        if isinstance(event, JetllamaError):
            raise event
        if event.finish_reason is not None:
            self.left[request] -= 1
        if not self.left[request]:
            del self.left[request]
        return request, event


class Results:
    """Puts requests' deltas together."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._answers = Answers(requests)
        self._transcript = Transcript()

    def add(self, request: Request, delta: Delta) -> None:
        self._transcript.add(self._answers.read([(request, delta)]))

    def in_order(self) -> list[Result]:
        completions = (each for _, each in sorted(self._transcript.completions.items()))
        return [
            Result(
                request.prompt,
                list(islice(completions, request.params.n)),
                request.prompt_logprobs,
                request.cached_tokens,
            )
            for request in self._answers.requests
        ]


class LoadedModel:
    """What `LLM` and `AsyncLLM` share: all but the waiting."""

    def __init__(self, checkpoint_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Takes the command line's engine flags as keywords: see `EngineConfig`."""
        if "model_name" in flags:
            flags["model"] = flags.pop("model_name")
        flags["checkpoint_path"] = checkpoint_path
        flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
        self._loop = start_loop(EngineConfig(**flags))
        self.tokenizer = self._loop.input_processor.tokenizer
        self.layout = self._loop.layout
        self._close = weakref.finalize(self, self._loop.close)

    def _requests(
        self,
        make: Callable[[Any, SamplingParams], Request],
        prompts: Sequence[Any],
        params: Params,
        lora: Loras,
    ) -> list[Request]:
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, _one_each(params, len(prompts)))):
            with naming_prompt(index, of=len(prompts)):
                requests.append(self._loop.input_processor.constrain(make(prompt, own)))
        return _choose_adapters(requests, lora)

    def _raw_requests(self, prompts: Any, params: Params, lora: Loras) -> list[Request]:
        single = isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral))
        make = self._loop.input_processor.request
        return self._requests(make, [prompts] if single else prompts, params, lora)

    def _chat_requests(
        self, messages: Any, params: Params, lora: Loras, options: Mapping[str, Any]
    ) -> list[Request]:
        def make(conversation: Sequence[Message], own: SamplingParams) -> Request:
            return self._loop.input_processor.chat(Conversation.of(conversation, **options), own)

        single = not messages or isinstance(messages[0], Mapping)
        return self._requests(
            make, [messages] if single else messages, self._for_chat(params), lora
        )

    def _for_chat(self, params: Params) -> Params:
        """With none, a conversation is answered as the checkpoint's makers suggest."""
        if params is not None:
            return params
        return SamplingParams(**suggested_sampling(self.tokenizer.generation_config))

    def _streamed_request(
        self, prompt: Any, params: SamplingParams | None, lora: str | None
    ) -> Request:
        if params and params.num_beams > 1:
            raise RequestError(
                "beam search cannot be streamed, since its best answer is known only at the end"
            )
        processor = self._loop.input_processor
        if len(prompt) and isinstance(prompt[0], Mapping):
            (request,) = self._requests(processor.chat, [prompt], self._for_chat(params), lora)
        else:
            (request,) = self._requests(processor.request, [prompt], params, lora)
        return request

    @contextmanager
    def _submitted(
        self, requests: list[Request], post: Callable[[Arrival], None]
    ) -> Iterator[Pending]:
        """The engine's thread calls `post`. On exit, requests that have not ended are cancelled."""

        def sink(request: Request, event: Delta | JetllamaError) -> None:
            post((request, event))

        for request in requests:
            request.sink = partial(sink, request)
        pending = Pending(requests)
        try:
            self._loop.submit(requests)
            yield pending
        finally:
            for request in pending.left:
                self._loop.cancel(request)


class LLM(LoadedModel):
    """A model, ready to generate. Threads may share one; their requests are batched together."""

    def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when first needed."""
        self._loop.warm_up()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        lora: Loras = None,
    ) -> list[Result]:
        """Continues raw prompts, each of them text or token ids.

        With `progress`, several prompts get a bar, if stderr is a terminal. `lora` is the name of
        an adapter, or a list with a name or None for each prompt.
        """
        return self._collect(self._raw_requests(prompts, params, lora), progress)

    def chat(
        self,
        messages: Conversations,
        params: Params = None,
        *,
        progress: bool = True,
        lora: Loras = None,
        **options: Any,
    ) -> list[Result]:
        """Answers one conversation, or a list of them.

        `options` are those of the HTTP API, such as `tools`: see `Conversation.of`.
        """
        return self._collect(self._chat_requests(messages, params, lora, options), progress)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora: str | None = None,
    ) -> Generator[Delta, None, None]:
        """Streams the answer to a raw prompt or a conversation. Closing the generator cancels it."""
        return (delta for _, delta in self._run([self._streamed_request(prompt, params, lora)]))

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Adds an adapter, from a folder, a gs:// path or the Hub."""
        self._loop.adapters.load(name, os.fspath(path))

    def unload_lora(self, name: str) -> None:
        """Requests that already have the adapter go on with it."""
        self._loop.adapters.unload(name)

    def close(self) -> None:
        """Stops the engine and frees its cache."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: list[Request]) -> Generator[tuple[Request, Delta], None, None]:
        arrivals: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        with self._submitted(requests, arrivals.put) as pending:
            while pending.left:
                yield pending.take(arrivals.get())

    def _collect(self, requests: list[Request], progress: bool) -> list[Result]:
        results = Results(requests)
        answers = sum(request.params.n for request in requests)
        bar = progress_bar("Generating", answers, wanted=progress and len(requests) > 1)
        with bar as advance, closing(self._run(requests)) as deltas:
            for request, delta in deltas:
                results.add(request, delta)
                if delta.finish_reason is not None:
                    advance()
        return results.in_order()
