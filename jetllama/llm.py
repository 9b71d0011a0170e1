"""The Python API."""

import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self

import numpy as np

from jetllama.api.generation_config import suggested_sampling
from jetllama.api.outputs import Delta, Result
from jetllama.api.params import SamplingParams
from jetllama.api.vllm.translation import engine_config
from jetllama.chat.conversation import Conversation, Message
from jetllama.checkpoint_convert.readers.arrays import NamedArrays
from jetllama.checkpoint_convert.readers.peft import ArrayAdapter
from jetllama.engine.devices import apart_from_callers_settings
from jetllama.errors import ConfigError, Param, RequestError
from jetllama.pooling import Vector
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query, RawPrompt, naming_prompt
from jetllama.runtime.local_client import LocalClient
from jetllama.runtime.pooling_inputs import PoolingInput
from jetllama.runtime.startup import start_engine
from jetllama.util.progress import progress_bar

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = str | Sequence[str | None] | None
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
PathOrArrays = str | os.PathLike[str] | NamedArrays


class BaseLLM:
    """What `LLM` and `AsyncLLM` share: loading the model, and admitting a call's arguments."""

    def __init__(self, checkpoint_path: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        """Takes the command line's engine flags as keywords (see `EngineConfig`), or vLLM's."""
        if "model_name" in flags:
            flags["model"] = flags.pop("model_name")
        if checkpoint_path is not None:
            flags["checkpoint_path"] = checkpoint_path
        flags = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in flags.items()}
        self._use(start_engine(engine_config(flags)))

    def _use(self, client: LocalClient) -> None:
        self.client = client
        self.tokenizer = self.client.input_processor.tokenizer
        self.layout = self.client.layout
        self._close = weakref.finalize(self, self.client.close)

    def _update_weights(self, source: PathOrArrays) -> int:
        given = source if isinstance(source, Mapping) else os.fspath(source)
        return self.client.lifecycle.update_weights(given)

    @apart_from_callers_settings()
    def _load_lora(
        self, name: str, source: PathOrArrays, alpha: float | None = None, replaces: bool = False
    ) -> None:
        self.client.lifecycle.check_awake()
        if isinstance(source, Mapping) and alpha is not None:
            self.client.loras.load(name, ArrayAdapter(source, alpha), replaces)
        elif not isinstance(source, Mapping) and alpha is None:
            self.client.loras.load(name, os.fspath(source), replaces)
        else:
            raise ConfigError("give `update_lora` either a path, or arrays with their `alpha`")

    def _unload_lora(self, name: str) -> None:
        self.client.lifecycle.check_awake()
        self.client.loras.unload(name)

    def _admit(self, query: Query) -> Answers:
        self.client.lifecycle.check_awake()
        return Answers(self.client.input_processor.admit(query))

    def _admit_raw(
        self, prompts: Any, params: Params, lora: Loras, stream: bool = False
    ) -> Answers:
        single = isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral))
        params = SamplingParams() if params is None else params
        return self._admit(Query([prompts] if single else prompts, params, lora, stream))

    def _admit_chat(
        self,
        messages: Any,
        params: Params,
        lora: Loras,
        options: Mapping[str, Any],
        stream: bool = False,
    ) -> Answers:
        """With no `params`, a conversation is answered as the checkpoint's makers suggest."""
        chats = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        conversations = []
        for index, chat in enumerate(chats):
            with naming_prompt(index, of=len(chats)):
                conversations.append(Conversation.of(chat, **options))
        if params is None:
            params = SamplingParams(**suggested_sampling(self.tokenizer.generation_config))
        return self._admit(Query(conversations, params, lora, stream))

    def _admit_streamed(
        self, prompt: Any, params: Params, lora: Loras, options: Mapping[str, Any]
    ) -> Answers:
        if len(prompt) and isinstance(prompt[0], Mapping):
            return self._admit_chat([prompt], params, lora, options, stream=True)
        for name in options:
            raise RequestError(Param(name), "needs a conversation, and this is a raw prompt")
        return self._admit_raw([prompt], params, lora, stream=True)

    def _admit_texts(self, texts: Any, lora: Loras, **options: Any) -> Answers:
        if not len(texts) and not isinstance(texts, str):
            raise RequestError("there are no texts")
        single = isinstance(texts, str) or isinstance(texts[0], Integral)
        inputs = [PoolingInput(text, **options) for text in ([texts] if single else texts)]
        return self._admit(Query(inputs, SamplingParams(), lora))

    def _admit_pairs(
        self, query: str, documents: str | Sequence[str], truncate: bool, lora: Loras
    ) -> Answers:
        documents = [documents] if isinstance(documents, str) else documents
        if not all(isinstance(each, str) for each in (query, *documents)):
            raise RequestError("the query and each document must be text")
        inputs = [PoolingInput(query, document, truncate) for document in documents]
        return self._admit(Query(inputs, SamplingParams(), lora))


class LLM(BaseLLM):
    """A model, ready to generate. Threads may share one; their requests are batched together."""

    def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when first needed."""
        self.client.warm_up()

    def generate(
        self,
        prompts: RawPrompt | Sequence[RawPrompt],
        params: Params = None,
        *,
        progress: bool = True,
        lora: Loras = None,
    ) -> list[Result]:
        """Continues raw prompts, each of them text or token ids.

        With `progress`, several prompts get a bar, if stderr is a terminal. `lora` is the name of
        an adapter, or a list with a name or None for each prompt.
        """
        return self._collect(self._admit_raw(prompts, params, lora), progress)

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
        return self._collect(self._admit_chat(messages, params, lora, options), progress)

    def stream(
        self,
        prompt: RawPrompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        **options: Any,
    ) -> Generator[Delta, None, None]:
        """Streams the answer to a raw prompt, or to a conversation with the `options` of `chat`.

        Closing the generator cancels the request.
        """
        return self._run(self._admit_streamed(prompt, params, lora, options))

    def embed(
        self,
        texts: RawPrompt | Sequence[RawPrompt],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        progress: bool = True,
        lora: Loras = None,
    ) -> Vector:
        """Returns an array with a row for each text. One that is too long is refused, unless `truncate`.

        `prompt_name` is one of the checkpoint's prompts, such as "query".
        """
        answers = self._admit_texts(
            texts, lora, truncate=truncate, prompt_name=prompt_name, dimensions=dimensions
        )
        self._collect(answers, progress)
        return np.stack(answers.embeddings(dimensions))

    def score(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        truncate: bool = False,
        progress: bool = True,
        lora: Loras = None,
    ) -> list[float]:
        """How well each document answers the query, by a reranker. Higher is better."""
        answers = self._admit_pairs(query, documents, truncate, lora)
        self._collect(answers, progress)
        return answers.scores()

    def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Adds an adapter, from a folder, a gs:// path or the Hub."""
        self._load_lora(name, path)

    def update_lora(self, name: str, source: PathOrArrays, *, alpha: float | None = None) -> None:
        """Adds an adapter or replaces it, from a path, or from arrays by PEFT's names and their `alpha`."""
        self._load_lora(name, source, alpha, replaces=True)

    def unload_lora(self, name: str) -> None:
        """Removes an adapter. Requests that already have it go on with it."""
        self._unload_lora(name)

    def update_weights(self, source: PathOrArrays) -> int:
        """Replaces all of the weights or none, and returns their version.

        `source` is a checkpoint, or JAX or NumPy arrays by their Hugging Face names, which are copied.
        Running requests finish on the old weights first.
        """
        return self._update_weights(source)

    def sleep(self, *, offload_weights: bool = False) -> None:
        """Frees the KV cache once running requests have ended, and may move the weights to the host."""
        self.client.lifecycle.sleep(offload_weights)

    def wake_up(self) -> None:
        """Undoes `sleep`."""
        self.client.lifecycle.wake_up()

    def close(self) -> None:
        """Stops the engine and frees its cache."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, answers: Answers) -> Generator[Delta, None, None]:
        """This generator holds `self`, so the engine stays open for as long as a stream does."""
        yield from self.client.generate(answers)

    def _collect(self, answers: Answers, progress: bool) -> list[Result]:
        completions = answers.new_completions()
        bar = progress_bar(
            "Generating", answers.count, wanted=progress and len(answers.requests) > 1
        )
        with bar as advance, closing(self._run(answers)) as deltas:
            for delta in deltas:
                completions[delta.answer].add(delta)
                if delta.finish_reason is not None:
                    advance()
        return answers.results(completions)
