"""What all protocols share: requests go to a driver, and its deltas come back to asyncio."""

import asyncio
import hmac
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from jetllama.chat.answers import Answers
from jetllama.errors import JetllamaError, UnavailableError
from jetllama.runtime.driver import Driver
from jetllama.scheduler.request import Delta, Request
from jetllama.server.dialects.dialect import Query
from jetllama.server.metrics import Metrics

T = TypeVar("T")
_INLINE_BYTES = 2048  # A prompt this short is tokenized faster than a thread can be handed it.
_GRAMMAR_THREADS = 2


@dataclass
class _Progress:
    """How far one request has got, for its metrics."""

    answers_left: int
    tokens: int = 0
    first_token_at: float = 0


class Stream:
    """The deltas of one call's requests. They pile up here, so a slow reader holds no pages."""

    def __init__(self, requests: Sequence[Request], metrics: Metrics) -> None:
        self.unfinished = {request: _Progress(request.params.n) for request in requests}
        self._metrics = metrics
        self._deltas: list[tuple[Request, Delta]] = []
        self._error: JetllamaError | None = None
        self._arrived = asyncio.Event()

    def put(self, request: Request, event: Delta | JetllamaError) -> None:
        """Takes a request's next delta or its error, and wakes the reader."""
        self._arrived.set()
        if isinstance(event, JetllamaError):
            self._error = event
            return
        self._deltas.append((request, event))
        progress = self.unfinished[request]
        progress.first_token_at = progress.first_token_at or time.monotonic()
        progress.tokens += len(event.token_ids)
        if event.finish_reason is not None:
            progress.answers_left -= 1
        if not progress.answers_left:
            del self.unfinished[request]
            self._metrics.answered(request, progress.first_token_at, progress.tokens)

    async def __aiter__(self) -> AsyncIterator[list[tuple[Request, Delta]]]:
        """All that has arrived since the reader last looked."""
        while self.unfinished or self._deltas:
            if self._deltas:
                deltas, self._deltas = self._deltas, []
                yield deltas
            elif self._error:
                raise self._error
            else:
                self._arrived.clear()
                await self._arrived.wait()


class Service:
    """A driver, as asyncio code sees it."""

    def __init__(self, driver: Driver, metrics: Metrics, api_key: str | None) -> None:
        self.driver = driver
        self.intake = driver.intake
        self.metrics = metrics
        self.draining = False
        self.open_streams = 0
        self._api_key = api_key
        self._mail: deque[tuple[Stream, Request, Delta | JetllamaError]] = deque()
        self._delivery_due = False
        # Apart from the other threads, so that slow schemas delay only each other.
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS)

    @property
    def live(self) -> bool:
        return self.driver.live and not self.draining

    def authorized(self, key: str) -> bool:
        """Whether a caller that sent `key` may be served. Without an API key, everyone may."""
        return self._api_key is None or hmac.compare_digest(key.encode(), self._api_key.encode())

    async def prepare(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` on `size` bytes of input without stalling other streams."""
        return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)

    async def admit(self, query: Query, size: int) -> Answers:
        """Tokenizes and checks the query of a body of `size` bytes, and compiles its grammar."""
        work = partial(query.requests, self.intake)
        if query.params.guided:
            return Answers(await asyncio.wrap_future(self._grammar_threads.submit(work)))
        return Answers(await self.prepare(size, work))

    @contextmanager
    def stream(self, requests: Sequence[Request]) -> Iterator[Stream]:
        """Submits on entry. On exit, for whatever reason, cancels what has not finished."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        stream = Stream(requests, self.metrics)
        for request in requests:
            request.sink = partial(self._post, asyncio.get_running_loop(), stream, request)
        self.driver.submit(requests)
        self.open_streams += 1
        try:
            yield stream
        finally:
            self.open_streams -= 1
            for request in requests:
                request.sink = lambda _: None  # Breaks the cycle, so memory is freed at once.
            for request in stream.unfinished:
                self.driver.cancel(request)

    def _post(
        self,
        loop: asyncio.AbstractEventLoop,
        stream: Stream,
        request: Request,
        event: Delta | JetllamaError,
    ) -> None:
        """Passes a delta from the driver's thread to the event loop.

        One wake-up delivers a whole step's tokens.
        """
        self._mail.append((stream, request, event))
        if not self._delivery_due:
            self._delivery_due = True
            loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._mail:
            stream, request, event = self._mail.popleft()
            stream.put(request, event)
