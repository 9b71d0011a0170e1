"""Carries deltas from the engine's thread to the asyncio tasks that send them.

A write to a socket costs the host far more than a token does. So the server makes only so many
writes a second: below that rate each token goes as it is made, and above it streams take turns,
and each write carries all that has gathered.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence

from jetllama.api.outputs import Delta, Output
from jetllama.api.request import Request
from jetllama.errors import JetllamaError
from jetllama.runtime.answers import Answers
from jetllama.server.limits import entries_per_token
from jetllama.server.metrics import Metrics
from jetllama.server.vllm_metrics import AnswerTimes

WRITES_PER_SECOND = 3000
_BURST = 64  # Writes that may go at once, after a quiet spell.
_TICK_SECONDS = 0.01  # How often turns are given out, while streams are waiting for one.
_MOST_IN_A_BATCH = 256  # This many deltas keep a slow reader's messages small.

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


class Stream:
    """The deltas of one call's requests. They pile up here, so a slow reader holds no pages."""

    def __init__(
        self, requests: Sequence[Request], metrics: Metrics, pacer: Pacer, *, streamed: bool
    ) -> None:
        """Unless it is `streamed`, the reader is woken only when an answer ends."""
        self.answers = Answers(requests)
        self.was_refused = False  # Whether the engine turned its requests away.
        self._metrics = metrics
        self._times = [AnswerTimes() for _ in range(self.answers.count)]
        self._pacer = pacer
        self._streamed = streamed
        self._entries_per_delta = entries_per_token(requests[0].params.logprobs)
        self._inbox: deque[Delta] = deque()
        self._error: JetllamaError | None = None
        self._is_closed = False
        self._in_line = False
        self._woken = asyncio.Event()

    @property
    def unread_entries(self) -> int:
        """How far its reader has fallen behind, in tokens and logprobs."""
        return len(self._inbox) * self._entries_per_delta if self._streamed else 0

    def put(self, request: Request, output: Output) -> None:
        """The requests' `Sink`. A first token, a finish and an error do not wait for a turn."""
        if self._is_closed:
            return
        progress = self.answers.progress[request]
        is_first = progress.first_token_at is None
        try:
            delta = self.answers.add(request, output)
        except JetllamaError as error:
            self._error = error
            self._pacer.now(self._woken.set)
            return
        if delta is None:
            return
        self._metrics.vllm.record(delta, self._times[delta.answer], request, progress)
        self._inbox.append(delta)
        if not progress.answers_left:
            self._metrics.answered(request, progress)
        if delta.finish_reason is not None or (is_first and self._streamed):
            self._pacer.now(self._woken.set)
        elif self._streamed and not self._in_line:
            self._in_line = True
            self._pacer.in_turn(self._take_turn)

    def close(self, error: JetllamaError | None = None) -> None:
        """Forgets what is unread, and ignores later outputs. A reader gets `error` in their place."""
        if not self.was_refused:
            unfinished = sum(each.answers_left for each in self.answers.progress.values())
            self._metrics.vllm.count_unfinished(unfinished, failed=self._error is not None)
        self._is_closed = True
        self._error = error
        self._inbox.clear()
        self._woken.set()

    def _take_turn(self) -> None:
        self._in_line = False
        self._woken.set()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Batches of deltas. The first has only one, so that nothing holds up the first token."""
        answers_left = self.answers.count
        most = 1
        while answers_left:
            await self._woken.wait()
            self._woken.clear()
            error = self._error  # Read first, since the deltas that came before it are still sent.
            ready = len(self._inbox)
            while count := min(ready, most, len(self._inbox)):
                ready -= count
                most = _MOST_IN_A_BATCH
                deltas = [self._inbox.popleft() for _ in range(count)]
                answers_left -= count - [delta.finish_reason for delta in deltas].count(None)
                yield deltas
            if error:
                raise error
