"""The Python API, for asyncio."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self

from jetllama.api.params import SamplingParams
from jetllama.api.request import Delta, Request
from jetllama.chat.conversation import Message
from jetllama.llm import Arrival, Conversations, LoadedModel, Loras, Params, Prompt, Result, Results


class AsyncLLM(LoadedModel):
    """`LLM`, with methods to await. Cancelling a task cancels its requests.

    The constructor loads the model, and blocks until it has.
    """

    async def warm_up(self) -> None:
        """Compiles every shape now. Otherwise each is compiled when first needed."""
        await asyncio.to_thread(self._loop.warm_up)

    async def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, lora: Loras = None
    ) -> list[Result]:
        """Continues raw prompts, each of them text or token ids."""
        return await self._collect(
            await asyncio.to_thread(self._raw_requests, prompts, params, lora)
        )

    async def chat(
        self, messages: Conversations, params: Params = None, *, lora: Loras = None, **options: Any
    ) -> list[Result]:
        """Answers one conversation, or a list of them."""
        return await self._collect(
            await asyncio.to_thread(self._chat_requests, messages, params, lora, options)
        )

    async def stream(
        self,
        prompt: Prompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora: str | None = None,
    ) -> AsyncGenerator[Delta, None]:
        """Streams the answer to a raw prompt or a conversation. Closing the generator cancels it."""
        request = await asyncio.to_thread(self._streamed_request, prompt, params, lora)
        async with aclosing(self._run([request])) as deltas:
            async for _, delta in deltas:
                yield delta

    async def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        """Adds an adapter, from a folder, a gs:// path or the Hub."""
        await asyncio.to_thread(self._loop.adapters.load, name, os.fspath(path))

    async def unload_lora(self, name: str) -> None:
        """Requests that already have the adapter go on with it."""
        await asyncio.to_thread(self._loop.adapters.unload, name)

    async def close(self) -> None:
        """Stops the engine and frees its cache."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, requests: list[Request]) -> AsyncGenerator[tuple[Request, Delta], None]:
        event_loop = asyncio.get_running_loop()
        arrivals: asyncio.Queue[Arrival] = asyncio.Queue()

        def post(arrival: Arrival) -> None:
            with suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
                event_loop.call_soon_threadsafe(arrivals.put_nowait, arrival)

        with self._submitted(requests, post) as pending:
            while pending.left:
                yield pending.take(await arrivals.get())

    async def _collect(self, requests: list[Request]) -> list[Result]:
        results = Results(requests)
        async with aclosing(self._run(requests)) as deltas:
            async for request, delta in deltas:
                results.add(request, delta)
        return results.in_order()
