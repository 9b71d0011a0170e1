"""Carries deltas from the driver's thread to the asyncio tasks that send them.

A write to a socket costs the host far more than a token does. So the server makes only so many
writes a second: below that rate each token goes as it is made, and above it streams take turns,
and each write carries all that has gathered.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from jetllama.api.request import Delta, Request
from jetllama.errors import JetllamaError
from jetllama.runtime.client import Driver
from jetllama.server.limits import entries_per_token
from jetllama.server.metrics import Metrics

WRITES_PER_SECOND = 3000
_BURST = 64  # Writes that may go at once, after a quiet spell.
_TICK_SECONDS = 0.01  # How often turns are given out, while streams are waiting for one.
_MOST_IN_A_BATCH = 256  # Deltas. It keeps a slow reader's messages small.

Wake = Callable[[], None]


class Pacer:
    """Runs streams' wake-ups on the event loop. Any thread may ask for one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._urgent: deque[Wake] = deque()
        self._in_line: deque[Wake] = deque()
        self._credit = float(_BURST)
        self._credited_at = loop.time()
        self._release_due = False
        self._tick_due = False

    def now(self, wake: Wake) -> None:
        self._urgent.append(wake)
        self._release_soon()

    def in_turn(self, wake: Wake) -> None:
        self._in_line.append(wake)
        if not self._tick_due:
            self._release_soon()

    def _release_soon(self) -> None:
        if not self._release_due:
            self._release_due = True
            self._loop.call_soon_threadsafe(self._release)

    def _tick(self) -> None:
        self._tick_due = False
        self._release()

    def _release(self) -> None:
        self._release_due = False
        while self._urgent:
            self._urgent.popleft()()
        now = self._loop.time()
        self._credit = min(self._credit + (now - self._credited_at) * WRITES_PER_SECOND, _BURST)
        self._credited_at = now
        while self._in_line and self._credit >= 1:
            self._credit -= 1
            self._in_line.popleft()()
        if self._in_line and not self._tick_due:
            self._tick_due = True
            self._loop.call_later(_TICK_SECONDS, self._tick)


@dataclass(slots=True)
class _Progress:
    """How far one request has got."""

    answers_left: int
    tokens: int = 0
    first_token_at: float = 0


class Stream:
    """The deltas of one call's requests. They pile up here, so a slow reader holds no pages."""

    def __init__(
        self, requests: Sequence[Request], metrics: Metrics, pacer: Pacer, *, streamed: bool
    ) -> None:
        """Unless it is `streamed`, the reader is woken only when an answer ends."""
        self._progress = [_Progress(request.params.n) for request in requests]
        self.unfinished = dict(zip(requests, self._progress))
        self._metrics = metrics
        self._pacer = pacer
        self._streamed = streamed
        self._entries_per_delta = entries_per_token(requests[0].params.logprobs)
        self._inbox: deque[tuple[Request, Delta]] = deque()
        self._error: JetllamaError | None = None
        self._in_line = False
        self._woken = asyncio.Event()
        self._verdict: Awaitable[None] | None = None
        self.was_accepted = False

    def submit_to(self, driver: Driver) -> None:
        self._verdict = driver.submit(list(self.unfinished))

    async def accepted(self) -> None:
        """Raises if the driver has turned the requests away."""
        if self._verdict is not None:
            verdict, self._verdict = self._verdict, None
            await verdict
        self.was_accepted = True

    @property
    def tokens(self) -> int:
        """How many have been generated, whether or not they have been read."""
        return sum(progress.tokens for progress in self._progress)

    @property
    def first_token_at(self) -> float | None:
        return min(filter(None, (each.first_token_at for each in self._progress)), default=None)

    @property
    def unread_entries(self) -> int:
        """How far its reader has fallen behind, in tokens and logprobs."""
        return len(self._inbox) * self._entries_per_delta if self._streamed else 0

    def put(self, request: Request, event: Delta | JetllamaError) -> None:
        """Takes a request's next delta or its error, on the driver's thread.

        A first token, a finish and an error do not wait for a turn.
        """
        if isinstance(event, JetllamaError):
            if request in self.unfinished:
                self._error = event
                self._pacer.now(self._wake)
            return
        self._inbox.append((request, event))
        progress = self.unfinished[request]
        progress.tokens += len(event.token_ids)
        if event.finish_reason is not None or not progress.first_token_at:
            self._note_first_or_last(request, event, progress)
        elif self._streamed and not self._in_line:
            self._in_line = True
            self._pacer.in_turn(self._take_turn)

    def abandon(self, error: JetllamaError) -> None:
        """Forgets what is unread. The reader gets the error in its place."""
        self._error = error
        self._inbox.clear()
        self._wake()

    def _note_first_or_last(self, request: Request, delta: Delta, progress: _Progress) -> None:
        progress.first_token_at = progress.first_token_at or time.monotonic()
        if delta.finish_reason is not None:
            progress.answers_left -= 1
        if not progress.answers_left:
            self._metrics.answered(request, progress.first_token_at, progress.tokens)
            del self.unfinished[request]
        if self._streamed or delta.finish_reason is not None:
            self._pacer.now(self._wake)

    def _wake(self) -> None:
        self._woken.set()

    def _take_turn(self) -> None:
        self._in_line = False
        self._woken.set()

    async def __aiter__(self) -> AsyncIterator[list[tuple[Request, Delta]]]:
        """Batches of deltas. The first has only one, so that nothing holds up the first token."""
        await self.accepted()
        most = 1
        while self.unfinished or self._inbox or self._error:
            await self._woken.wait()
            self._woken.clear()
            error = self._error  # Read first, since the deltas that came before it are still sent.
            ready = len(self._inbox)
            while count := min(ready, most, len(self._inbox)):
                ready -= count
                most = _MOST_IN_A_BATCH
                yield [self._inbox.popleft() for _ in range(count)]
            if error:
                raise error
