"""The `EngineClient` that the frontend has, of the engine in the other process."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Any

from jetllama.api.outputs import Delta, Prefill, Sink
from jetllama.api.request import Request
from jetllama.errors import JetllamaError, UnavailableError
from jetllama.runtime.client import AdapterInfo, Stats
from jetllama.runtime.input_processor import InputProcessor
from jetllama.server.limits import LONGEST_SILENCE_SECONDS
from jetllama.server.process import messages


@dataclass(slots=True)
class _OpenRequest:
    request: Request
    sink: Sink
    answers_left: int


class RemoteClient:
    """Only `stats` and `close` may be called from another thread than the event loop's."""

    def __init__(self, loaded: messages.Loaded, engine: asyncio.StreamWriter) -> None:
        self.input_processor = InputProcessor(
            loaded.tokenizer, loaded.limits, loaded.settings.engine
        )
        self.live = True
        self.stop_signals = 0
        self._stats = loaded.stats
        self._heard_at = time.monotonic()
        self._engine = engine
        self._event_loop = asyncio.get_running_loop()
        self._open: dict[int, _OpenRequest] = {}  # By request id.
        self._message_ids = count()
        self._replies: dict[int, Future[Any]] = {}  # By message id.

    def stats(self) -> Stats:
        return self._stats

    def stalled(self) -> bool:
        """Whether the engine's process has gone quiet, or a replica has stopped finishing steps."""
        silent = time.monotonic() - self._heard_at > LONGEST_SILENCE_SECONDS
        return silent or self._stats.stalled_replicas > 0

    def submit(self, requests: Sequence[Request], sink: Sink) -> Future[None]:
        def forget_if_refused(reply: Future[None]) -> None:
            if not reply.cancelled() and reply.exception():
                for request in requests:
                    self._open.pop(request.id, None)

        self._open |= {each.id: _OpenRequest(each, sink, each.params.n) for each in requests}
        reply = self._ask(messages.Submit(next(self._message_ids), requests))
        reply.add_done_callback(forget_if_refused)
        return reply

    def cancel(self, request: Request) -> None:
        if self._open.pop(request.id, None):
            self._engine.write(messages.pack(messages.Cancel(request.id)))

    def list_adapters(self) -> Future[list[AdapterInfo]]:
        return self._ask(messages.ListAdapters(next(self._message_ids)))

    def change_adapter(self, name: str, path: str | None) -> Future[None]:
        return self._ask(messages.ChangeAdapter(next(self._message_ids), name, path))

    def update_weights(self, path: str) -> Future[int]:
        return self._ask(messages.UpdateWeights(next(self._message_ids), path))

    def close(self) -> None:
        """Fails what is open. The engine itself stops when this process has gone."""
        self._event_loop.call_soon_threadsafe(self._fail_all)

    async def wait_until_warm(self, engine: asyncio.StreamReader) -> bool:
        """Returns False if the engine's process went before it sent its first outputs."""
        outputs = await messages.read_async(engine)
        if outputs is not None:
            self._take(outputs)
        return outputs is not None

    async def listen(self, engine: asyncio.StreamReader) -> None:
        """Returns when the engine's process has gone."""
        while (outputs := await messages.read_async(engine)) is not None:
            self._take(outputs)

    def _ask(self, message: messages.Question) -> Future[Any]:
        reply: Future[Any] = Future()
        if self.live:
            self._replies[message.id] = reply
            self._engine.write(messages.pack(message))
        else:
            reply.set_exception(UnavailableError("the engine has stopped"))
        return reply

    def _take(self, outputs: messages.EngineOutputs) -> None:
        self._heard_at = time.monotonic()
        self._stats = outputs.stats
        self.stop_signals = outputs.stop_signals
        self.live = self.live and outputs.live
        for item in outputs.items:
            if isinstance(item, messages.Reply):
                self._resolve(item)
            elif opened := self._open.get(item[0]):
                self._deliver(opened, item[1] if len(item) == 2 else Delta._make(item[1:]))

    def _deliver(self, opened: _OpenRequest, output: Prefill | Delta | JetllamaError) -> None:
        if isinstance(output, Delta):
            opened.answers_left -= output.finish_reason is not None
        elif isinstance(output, JetllamaError):
            opened.answers_left = 0
        if not opened.answers_left:
            del self._open[opened.request.id]
        opened.sink(opened.request, output)

    def _resolve(self, reply: messages.Reply) -> None:
        future = self._replies.pop(reply.message_id, None)
        if future is None or future.cancelled():
            return
        if reply.error is None:
            future.set_result(reply.result)
        else:
            future.set_exception(reply.error)

    def _fail_all(self) -> None:
        self.live = False
        for message_id in list(self._replies):
            self._resolve(messages.Reply(message_id, UnavailableError("the engine has stopped")))
        for opened in list(self._open.values()):
            self._deliver(opened, UnavailableError("the engine has stopped"))
