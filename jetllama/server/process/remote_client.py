"""The frontend's end of the link: the `Driver` and `Adapters` of an engine in another process."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from jetllama.api.request import Delta, Request
from jetllama.errors import UnavailableError
from jetllama.runtime.client import AdapterInfo, Stats
from jetllama.runtime.input_processor import InputProcessor
from jetllama.server.limits import LONGEST_SILENCE_SECONDS
from jetllama.server.process import messages


class RemoteDriver:
    """All but `close` are for the event loop's thread. A request is forgotten when its call is."""

    def __init__(self, loaded: messages.Loaded, engine: asyncio.StreamWriter) -> None:
        self.input_processor = InputProcessor(loaded.tokenizer, loaded.limits, constrains=False)
        self.live = True
        self.stops = 0
        self._stats = loaded.stats
        self._heard_at = time.monotonic()
        self._engine = engine
        self._event_loop = asyncio.get_running_loop()
        self._new_keys = count()
        self._keys: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()
        self._verdicts: dict[int, asyncio.Future[Any]] = {}

    def stats(self) -> Stats:
        return self._stats

    def stalled(self) -> bool:
        """Whether the engine's process has gone quiet, or a replica has stopped finishing steps."""
        silent = time.monotonic() - self._heard_at > LONGEST_SILENCE_SECONDS
        return silent or self._stats.stalled_replicas > 0

    def submit(self, requests: Sequence[Request]) -> Awaitable[None]:
        wanted = []
        for request in requests:
            key = self._keys[request] = next(self._new_keys)
            self._requests[key] = request
            wanted.append(
                messages.Wanted(
                    key,
                    request.prompt,
                    request.params,
                    request.max_tokens,
                    request.is_chat,
                    request.grammar,
                    request.framing,
                    request.lora,
                    request.tenant,
                )
            )
        return self._ask(wanted[0].key, messages.Submit(wanted))

    async def describe(self) -> list[AdapterInfo]:
        key = next(self._new_keys)
        return list(await self._ask(key, messages.ListAdapters(key)))

    async def change(self, name: str, path: str | None) -> None:
        key = next(self._new_keys)
        await self._ask(key, messages.ChangeAdapter(key, name, path))

    def _ask(
        self, key: int, message: messages.Submit | messages.ListAdapters | messages.ChangeAdapter
    ) -> Awaitable[Any]:
        if not self.live:
            raise UnavailableError("the engine has stopped")
        self._engine.write(messages.pack(message))
        verdict = self._verdicts[key] = self._event_loop.create_future()
        return verdict

    def cancel(self, request: Request) -> None:
        self._engine.write(messages.pack(messages.Cancel(self._keys[request])))

    def close(self) -> None:
        """Fails what is open. The engine itself stops when this process has gone."""
        self._event_loop.call_soon_threadsafe(self._fail_all)

    async def wait_until_warm(self, engine: asyncio.StreamReader) -> bool:
        """Returns False if the engine's process went before its first news."""
        news = await messages.read_async(engine)
        if news is not None:
            self._take(news)
        return news is not None

    async def listen(self, engine: asyncio.StreamReader) -> None:
        """Returns when the engine's process has gone."""
        while (news := await messages.read_async(engine)) is not None:
            self._take(news)

    def _take(self, news: messages.News) -> None:
        self._heard_at = time.monotonic()
        self._stats = news.stats
        self.stops = news.stops
        self.live = self.live and news.live
        for item in news.items:
            self._deliver(item)

    def _deliver(self, item: messages.Item) -> None:
        request = self._requests.get(item[0])
        if type(item) is tuple:
            if request is not None:
                request.sink(Delta._make(item[1:]))
        elif isinstance(item, messages.Verdict):
            self._decide(item)
        elif request is not None and isinstance(item, messages.Started):
            _, request.started_at, request.cached_tokens, request.prompt_logprobs = item
        elif request is not None and isinstance(item, messages.Failed):
            request.sink(item.error)

    def _decide(self, verdict: messages.Verdict) -> None:
        awaited = self._verdicts.pop(verdict.key, None)
        if awaited is None or awaited.cancelled():
            return
        if verdict.refusal is None:
            awaited.set_result(verdict.result)
        else:
            awaited.set_exception(verdict.refusal)

    def _fail_all(self) -> None:
        self.live = False
        for key in list(self._verdicts):
            self._decide(messages.Verdict(key, UnavailableError("the engine has stopped")))
        for request in list(self._requests.values()):
            request.sink(UnavailableError("the engine has stopped"))
