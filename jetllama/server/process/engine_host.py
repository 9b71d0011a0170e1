"""In the engine's process: passes the frontend's messages to the engine, and sends its outputs back."""

import logging
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from jetllama.api.outputs import Delta, Output
from jetllama.api.request import Request
from jetllama.errors import JetllamaError
from jetllama.runtime.client import EngineClient
from jetllama.server.process import messages

logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.1  # With no outputs, a message still brings the stats and the signals.


class EngineHost:
    def __init__(
        self, client: EngineClient, frontend: socket.socket, stop_signals: Callable[[], int]
    ) -> None:
        self._client = client
        self._frontend = frontend
        self._stop_signals = stop_signals
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()  # By id.
        self._outbox: deque[messages.Reply | messages.RequestOutput] = deque()
        self._send_is_due = False  # Cheaper to read for each token than the event is to set.
        self._wake_sender = threading.Event()

    def run(self) -> None:
        """Returns when the frontend has gone."""
        self._wake()  # The first message tells the frontend to open its ports.
        threading.Thread(target=self._send_outputs, name="jetllama-outputs", daemon=True).start()
        with self._frontend.makefile("rb") as source:
            while (message := messages.read(source)) is not None:
                self._handle(message)

    def _handle(self, message: messages.Question | messages.Cancel) -> None:
        work: Future[Any]
        match message:
            case messages.Cancel(request_id):
                if request := self._requests.pop(request_id, None):
                    self._client.cancel(request)
                return
            case messages.Submit(_, requests):
                self._requests.update({request.id: request for request in requests})
                work = self._client.submit(requests, self._sink)
            case messages.ListAdapters():
                work = self._client.list_adapters()
            case messages.ChangeAdapter(_, name, path):
                work = self._client.change_adapter(name, path)
            case messages.UpdateWeights(_, path):
                work = self._client.update_weights(path)
        work.add_done_callback(partial(self._reply, message.id))

    def _reply(self, message_id: int, work: Future[Any]) -> None:
        try:
            reply = messages.Reply(message_id, None, work.result())
        except JetllamaError as error:
            reply = messages.Reply(message_id, error.with_traceback(None))
        except Exception:
            logger.exception("A message from the frontend failed")
            reply = messages.Reply(message_id, JetllamaError("the server failed; see its log"))
        self._outbox.append(reply)
        self._wake()

    def _sink(self, request: Request, output: Output) -> None:
        """The sender gets the GIL when the engine next waits, so one message carries a whole step."""
        self._outbox.append(
            (request.id, *output) if isinstance(output, Delta) else (request.id, output)
        )
        if not self._send_is_due:
            self._wake()

    def _wake(self) -> None:
        self._send_is_due = True
        self._wake_sender.set()

    def _send_outputs(self) -> None:
        client = self._client
        with suppress(OSError):  # The frontend has gone, and `run` will see that.
            while True:
                self._wake_sender.wait(_HEARTBEAT_SECONDS)
                self._wake_sender.clear()
                self._send_is_due = False
                items = [self._outbox.popleft() for _ in range(len(self._outbox))]
                outputs = messages.EngineOutputs(
                    items, client.live, self._stop_signals(), client.stats()
                )
                self._frontend.sendall(messages.pack(outputs))
