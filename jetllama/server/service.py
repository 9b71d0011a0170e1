"""What all protocols share: requests go to the engine, and its deltas come back to asyncio."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from jetllama.api.request import Request
from jetllama.chat.templates import profile_of
from jetllama.errors import (
    JetllamaError,
    OverloadedError,
    Param,
    TooSlowError,
    UnavailableError,
    UnsupportedError,
)
from jetllama.grammar.trials import GrammarTrials
from jetllama.runtime.client import EngineClient
from jetllama.runtime.input_processor import Query
from jetllama.server import limits
from jetllama.server.calls import Call
from jetllama.server.metrics import Metrics
from jetllama.server.served_loras import ServedLoras
from jetllama.server.streams import Pacer, Stream
from jetllama.server.tenants import UNAUTHENTICATED, Tenants
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.fair_threads import FairThreadPool

logger = logging.getLogger(__name__)
T = TypeVar("T")
_INLINE_BYTES = 2048  # A prompt this short is tokenized faster than a thread can be handed it.
LARGE_BYTES = 1 << 20


def _log_tool_format(tokenizer: Tokenizer) -> None:
    """This also probes the template, so that no request has to wait for the probes."""
    profile = profile_of(tokenizer, with_tools=True)
    whose = (
        "the chat template's own"
        if profile.has_own_format
        else "since the chat template has none that is known"
    )
    logger.info("Tool calls are in the %s format, %s", profile.tool_format.name, whose)


class Service:
    """An engine, as asyncio code sees it."""

    def __init__(
        self,
        client: EngineClient,
        metrics: Metrics,
        tenants: Tenants | None = None,
        adapters: ServedLoras | None = None,
    ) -> None:
        self.adapters = adapters or ServedLoras()
        self.client = client
        self.input_processor = client.input_processor
        self.metrics = metrics
        self.trials = GrammarTrials(client.input_processor.tokenizer)
        self.draining = False
        self.stalled = False
        self.open_streams: set[Stream] = set()
        self.tenants = tenants or Tenants()
        self.connections = math.inf  # The most connections that the HTTP port takes.
        self._open_calls: Counter[str] = Counter()  # Open HTTP calls, by tenant.
        self._image_bytes: Counter[str] = Counter()  # What those calls hold, by tenant.
        self._preparing_threads = FairThreadPool(limits.PREPARING_THREADS)
        # Only one, since each piece of large work takes much memory and a share of the GIL.
        self._large_work_thread = FairThreadPool(1)
        if client.input_processor.tokenizer.chat_template is not None:
            _log_tool_format(client.input_processor.tokenizer)

    @property
    def live(self) -> bool:
        return self.client.live and not (self.draining or self.stalled)

    @cached_property
    def _pacer(self) -> Pacer:
        return Pacer(asyncio.get_running_loop())

    def waiting_adapters(self) -> set[str]:
        """The adapters of the requests that have no token yet."""
        return {
            request.lora
            for stream in self.open_streams
            for request, progress in stream.answers.progress.items()
            if request.lora and progress.first_token_at is None
        }

    def count_open_call(self, call: Call) -> None:
        """Counts an HTTP call until `count_closed_call`. One of several keys gets half the connections."""
        self._open_calls[call.tenant.name] += 1
        if len(self.tenants) > 1 and self._open_calls[call.tenant.name] > self.connections / 2:
            raise OverloadedError("this key has too many requests open; try again shortly")

    def count_image_bytes(self, call: Call, size: int) -> None:
        """Counts images until `count_closed_call`. A small file can decode to many megabytes."""
        held = self._image_bytes[call.tenant.name]
        if held > call.image_bytes and held + size > limits.MAX_OPEN_IMAGE_BYTES:
            raise OverloadedError("too many images are waiting; try again shortly")
        call.image_bytes += size
        self._image_bytes[call.tenant.name] += size

    def count_closed_call(self, call: Call) -> None:
        if call.tenant != UNAUTHENTICATED:
            self._open_calls[call.tenant.name] -= 1
            self._image_bytes[call.tenant.name] -= call.image_bytes

    async def in_thread(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        """Runs work that may be slow whatever its `size` in bytes, as a chat template's is."""
        threads = self._large_work_thread if size > LARGE_BYTES else self._preparing_threads
        return await threads.run(tenant, work)

    async def in_thread_if_large(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        """Runs `work` on `size` bytes without stalling other streams."""
        return work() if size <= _INLINE_BYTES else await self.in_thread(tenant, size, work)

    @property
    def pooled_width(self) -> int:
        """How many numbers each input gives, which is none if the model generates."""
        sizes = self.input_processor.limits
        return sizes.pooled_width if sizes.pooling else 0

    @property
    def reads_images(self) -> bool:
        return self.input_processor.limits.vision is not None

    @property
    def max_body_bytes(self) -> int:
        return limits.MAX_BODY_BYTES_WITH_IMAGES if self.reads_images else limits.MAX_BODY_BYTES

    async def requests_for(self, query: Query, size: int, tenant: str = "") -> list[Request]:
        """Admits the query of a body of `size` bytes, and holds it to the limits on a client."""
        if query.lora is not None and not self.adapters.on:
            raise UnsupportedError(Param("lora"), "needs a server that has --lora or --lora_dir")
        run = self.in_thread if query.has_chat else self.in_thread_if_large
        requests = await run(tenant, size, partial(self.input_processor.admit, query, tenant))
        requests = limits.fit_reply(requests, echo=query.echo)
        if grammar := requests[0].grammar:  # All of one call's requests have the same grammar.
            grammar = await self.trials.affordable(grammar, tenant)
            requests = [replace(request, grammar=grammar) for request in requests]
        return requests

    @asynccontextmanager
    async def stream(
        self, requests: Sequence[Request], *, streamed: bool = True
    ) -> AsyncIterator[Stream]:
        """Submits on entry. On exit, for whatever reason, cancels what has not finished."""
        if self.draining:
            raise UnavailableError("the server is shutting down")
        self._shed_unread()
        stream = Stream(requests, self.metrics, self._pacer, streamed=streamed)
        self.open_streams.add(stream)
        try:
            try:
                await asyncio.wrap_future(self.client.submit(requests, stream.put))
            except JetllamaError:
                stream.was_refused = True
                raise
            yield stream
        finally:
            if stream in self.open_streams:
                self._close(stream)

    def record(self, call: Call, route: str, status: int | str) -> None:
        """Logs and counts a call that has ended."""
        self.metrics.count_call(call.tenant.name, route, call.outcome)
        call.log(route, status)

    def _close(self, stream: Stream, error: JetllamaError | None = None) -> None:
        self.open_streams.remove(stream)
        stream.close(error)
        for request in list(stream.answers.unfinished):
            self.client.cancel(request)

    def _shed_unread(self) -> None:
        """Ends the streams whose readers are furthest behind, while too much is unread in all."""
        while sum(each.unread_entries for each in self.open_streams) > limits.MAX_UNREAD_ENTRIES:
            slowest = max(self.open_streams, key=lambda each: each.unread_entries)
            self._close(
                slowest, TooSlowError("the reply was read too slowly for the server to keep")
            )
