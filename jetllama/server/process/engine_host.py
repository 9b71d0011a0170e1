"""The engine's end of the link: it submits what the frontend sends, and sends back what is made."""

import logging
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from jetllama.api.request import Delta, Request
from jetllama.errors import JetllamaError
from jetllama.runtime.startup import Loops
from jetllama.server.limits import GRAMMAR_THREADS
from jetllama.server.process import messages

logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 0.1  # With nothing else to say, news still brings the stats and the signals.


class EngineHost:
    def __init__(self, driver: Loops, frontend: socket.socket, stops: Callable[[], int]) -> None:
        self._driver = driver
        self._frontend = frontend
        self._stops = stops
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()
        self._lock = threading.Lock()  # A cancel comes wholly before its submit, or after it.
        self._grammar_threads: dict[str, ThreadPoolExecutor] = defaultdict(  # By tenant.
            partial(ThreadPoolExecutor, GRAMMAR_THREADS)
        )
        self._adapter_thread = ThreadPoolExecutor(1)
        self._outbox: deque[messages.Item] = deque()
        self._news_due = False
        self._wake_sender = threading.Event()

    def run(self) -> None:
        """Returns when the frontend has gone."""
        self._wake()  # The first news tells the frontend to open its ports.
        threading.Thread(target=self._send_news, name="jetllama-news", daemon=True).start()
        with self._frontend.makefile("rb") as source:
            while (message := messages.read(source)) is not None:
                match message:
                    case messages.Submit(wanted):
                        self._take(wanted)
                    case messages.Cancel(key):
                        self._cancel(key)
                    case messages.ListAdapters(key):
                        on_device = self._driver.stats().adapters
                        self._answer(key, partial(self._driver.adapters.describe, on_device))
                    case messages.ChangeAdapter(key, name, path):
                        change = partial(self._driver.adapters.change, name, path)
                        self._adapter_thread.submit(self._answer, key, change)
        for threads in (*self._grammar_threads.values(), self._adapter_thread):
            threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, key: int, work: Callable[[], object]) -> None:
        """Sends the verdict on a message."""
        try:
            verdict = messages.Verdict(key, None, work())
        except JetllamaError as error:
            verdict = messages.Verdict(key, error.with_traceback(None))
        except Exception:
            logger.exception("A message from the frontend failed")
            verdict = messages.Verdict(key, JetllamaError("the server failed; see its log"))
        self._post(verdict)

    def _take(self, wanted: list[messages.Wanted]) -> None:
        requests = []
        for key, prompt, params, max_tokens, is_chat, grammar, framing, lora, tenant in wanted:
            request = Request(
                prompt,
                params,
                max_tokens,
                is_chat,
                grammar=grammar,
                framing=framing,
                lora=lora,
                tenant=tenant,
                sink=partial(self._first, key),
            )
            self._requests[key] = request
            requests.append(request)
        key = wanted[0].key
        submit = partial(self._submit, key, requests)
        if requests[0].grammar:
            self._grammar_threads[requests[0].tenant].submit(self._answer, key, submit)
        else:
            self._answer(key, submit)

    def _submit(self, key: int, requests: list[Request]) -> None:
        for request in requests:
            if key in self._requests:  # Otherwise the client has left already.
                self._driver.input_processor.constrain(request)
        with self._lock:
            if key in self._requests:
                self._driver.submit(requests)

    def _cancel(self, key: int) -> None:
        with self._lock:
            if request := self._requests.pop(key, None):
                self._driver.cancel(request)

    def _first(self, key: int, event: Delta | JetllamaError) -> None:
        """A request's sink, for its first event alone."""
        if request := self._requests.get(key):
            self._post(
                messages.Started(
                    key, request.started_at, request.cached_tokens, request.prompt_logprobs
                )
            )
            request.sink = partial(self._later, key)
            self._later(key, event)

    def _later(self, key: int, event: Delta | JetllamaError) -> None:
        self._outbox.append(
            (key, *event) if isinstance(event, Delta) else messages.Failed(key, event)
        )
        if not self._news_due:
            self._wake()

    def _post(self, item: messages.Item) -> None:
        """The sender gets the GIL when the engine next waits, so one message carries a whole step."""
        self._outbox.append(item)
        self._wake()

    def _wake(self) -> None:
        self._news_due = True
        self._wake_sender.set()

    def _send_news(self) -> None:
        with suppress(OSError):  # The frontend has gone, and `run` will see that.
            while True:
                self._wake_sender.wait(_HEARTBEAT_SECONDS)
                self._wake_sender.clear()
                self._news_due = False
                items = [self._outbox.popleft() for _ in range(len(self._outbox))]
                news = messages.News(items, self._driver.live, self._stops(), self._driver.stats())
                self._frontend.sendall(messages.pack(news))
