"""The Python API, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self

import numpy as np

from jetllama.api.outputs import Delta, Output, Result
from jetllama.api.params import SamplingParams
from jetllama.api.request import Request
from jetllama.chat.conversation import Message
from jetllama.llm import BaseLLM, Conversations, Loras, Params, PathOrArrays
from jetllama.pooling import Vector
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import RawPrompt


class AsyncLLM(BaseLLM):
    """`LLM`, with methods to await. Cancelling a task cancels its requests.

    The constructor loads the model, and blocks until it has.
    """

    async def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when first needed."""
        await asyncio.to_thread(self.client.warm_up)

    async def generate(
        self, prompts: RawPrompt | Sequence[RawPrompt], params: Params = None, *, lora: Loras = None
    ) -> list[Result]:
        """Continues raw prompts, each of them text or token ids."""
        return await self._collect(await asyncio.to_thread(self._admit_raw, prompts, params, lora))

    async def chat(
        self, messages: Conversations, params: Params = None, *, lora: Loras = None, **options: Any
    ) -> list[Result]:
        """Answers one conversation, or a list of them."""
        return await self._collect(
            await asyncio.to_thread(self._admit_chat, messages, params, lora, options)
        )

    async def stream(
        self,
        prompt: RawPrompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora: str | None = None,
        **options: Any,
    ) -> AsyncGenerator[Delta, None]:
        """Streams the answer to a raw prompt, or to a conversation with the `options` of `chat`.

        Closing the generator cancels the request.
        """
        answers = await asyncio.to_thread(self._admit_streamed, prompt, params, lora, options)
        async with aclosing(self._run(answers)) as deltas:
            async for delta in deltas:
                yield delta

    async def embed(
        self,
        texts: RawPrompt | Sequence[RawPrompt],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        lora: Loras = None,
    ) -> Vector:
        """Returns an array with a row for each text."""
        options = {"truncate": truncate, "prompt_name": prompt_name, "dimensions": dimensions}
        answers = await asyncio.to_thread(self._admit_texts, texts, lora, **options)
        await self._collect(answers)
        return np.stack(answers.embeddings(dimensions))

    async def score(
        self,
        query: str,
        documents: str | Sequence[str],
        *,
        truncate: bool = False,
        lora: Loras = None,
    ) -> list[float]:
        """How well each document answers the query, by a reranker. Higher is better."""
        answers = await asyncio.to_thread(self._admit_pairs, query, documents, truncate, lora)
        await self._collect(answers)
        return answers.scores()

    async def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Adds an adapter, from a folder, a gs:// path or the Hub."""
        await asyncio.to_thread(self._load_lora, name, path)

    async def update_lora(
        self, name: str, source: PathOrArrays, *, alpha: float | None = None
    ) -> None:
        """Adds an adapter or replaces it, from a path, or from arrays by PEFT's names and their `alpha`."""
        await asyncio.to_thread(self._load_lora, name, source, alpha, replaces=True)

    async def unload_lora(self, name: str) -> None:
        """Removes an adapter. Requests that already have it go on with it."""
        await asyncio.to_thread(self._unload_lora, name)

    async def update_weights(self, source: PathOrArrays) -> int:
        """Replaces all of the weights or none, and returns their version. Cancelling does not stop it."""
        return await asyncio.to_thread(self._update_weights, source)

    async def sleep(self, *, offload_weights: bool = False) -> None:
        """Frees the KV cache once running requests have ended, and may move the weights to the host."""
        await asyncio.to_thread(self.client.lifecycle.sleep, offload_weights)

    async def wake_up(self) -> None:
        """Undoes `sleep`."""
        await asyncio.to_thread(self.client.lifecycle.wake_up)

    async def close(self) -> None:
        """Stops the engine and frees its cache."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, answers: Answers) -> AsyncGenerator[Delta, None]:
        event_loop = asyncio.get_running_loop()
        outputs: asyncio.Queue[tuple[Request, Output]] = asyncio.Queue()

        def sink(request: Request, output: Output) -> None:
            with suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
                event_loop.call_soon_threadsafe(outputs.put_nowait, (request, output))

        try:
            await asyncio.wrap_future(self.client.submit(answers.requests, sink))
            while answers.unfinished:
                if delta := answers.add(*await outputs.get()):
                    yield delta
        finally:
            for request in answers.unfinished:
                self.client.cancel(request)

    async def _collect(self, answers: Answers) -> list[Result]:
        completions = answers.new_completions()
        async with aclosing(self._run(answers)) as deltas:
            async for delta in deltas:
                completions[delta.answer].add(delta)
        return answers.results(completions)
