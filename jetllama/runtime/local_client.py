"""The `EngineClient` of an engine in this process: one loop, or one for each replica."""

import queue
import threading
from collections import defaultdict
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial, reduce
from operator import add

from jetllama.api.config import EngineConfig
from jetllama.api.outputs import Delta, Output, Sink
from jetllama.api.request import Request
from jetllama.engine.devices import refuse_forked_process
from jetllama.engine.layout import Layout
from jetllama.errors import JetllamaError, Param, UnavailableError, UnsupportedError
from jetllama.grammar.compiler import Grammars
from jetllama.runtime.answers import Answers
from jetllama.runtime.client import AdapterInfo, Stats, run_now
from jetllama.runtime.input_processor import InputProcessor, RequestLimits, naming_prompt
from jetllama.runtime.lifecycle import Lifecycle
from jetllama.runtime.loop import EngineLoop
from jetllama.runtime.lora_registry import LoraRegistry
from jetllama.runtime.routing import Router, share_out
from jetllama.scheduler.request_state import RequestState
from jetllama.step import Adapter

_GRAMMAR_THREADS = 2  # Each tenant has its own, so that its slow schemas delay nobody else.


def request_limits(layout: Layout) -> RequestLimits:
    return RequestLimits(
        vocab=layout.model.vocab,
        context=layout.context,
        length=layout.length,
        sequences=layout.sequences,
        page_size=layout.page_size,
        pages=layout.pages,
        cache_groups=layout.cache_groups,
        model_length=layout.model.max_length,
        pooling=layout.model.pooling,
        pooled_width=layout.model.pooled_width,
        vision=layout.model.vision,
    )


class LocalClient:
    """Any thread may use it. Replicas share its compiled grammars and its adapters."""

    def __init__(
        self,
        loops: Sequence[EngineLoop],
        loras: LoraRegistry | None = None,
        config: EngineConfig | None = None,
    ) -> None:
        """Without `loras`, adapters are off."""
        self.loops = loops
        self.layout = layout = loops[0].layout
        self.input_processor = InputProcessor(loops[0].tokenizer, request_limits(layout), config)
        self.loras = loras or LoraRegistry.disabled(layout.model)
        self.grammars = Grammars(loops[0].tokenizer)
        cached_pages = max(group.pages + group.host_pages for group in layout.cache_groups)
        self._router = Router(layout.page_size, cached_pages * len(loops))
        # Under this lock, a cancel comes wholly before its submit or after it, and room that one
        # caller has found is not given to another. A stream's finalizer may cancel at any time.
        self._lock = threading.RLock()
        self._arriving: set[Request] = set()  # Submitted, and neither queued nor cancelled yet.
        self._grammar_threads: dict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, _GRAMMAR_THREADS)
        )
        self._adapter_thread = ThreadPoolExecutor(1)
        self._weights_thread = ThreadPoolExecutor(1)
        self.lifecycle = Lifecycle(loops, self._lock)

    @property
    def live(self) -> bool:
        return any(loop.live for loop in self.loops)

    def warm_up(self) -> None:
        """Does now whatever would otherwise hold up the first request that needs it."""
        self.lifecycle.check_awake()
        for loop in self.loops:
            loop.warm_up()
        if not self.layout.model.pooling:
            self.grammars.compiler()

    def submit(self, requests: Sequence[Request], sink: Sink) -> Future[None]:
        refuse_forked_process()  # In a fork, the threads below are gone.
        self._arriving.update(requests)
        enqueue = partial(self._enqueue, requests, sink)
        if any(request.grammar for request in requests):
            return self._grammar_threads[requests[0].tenant].submit(enqueue)
        return run_now(enqueue)

    def generate(self, answers: Answers) -> Generator[Delta, None, None]:
        """Submits the requests and waits for their deltas, all on the caller's thread.

        Closing the generator cancels those that have not ended.
        """
        refuse_forked_process()
        outputs: queue.SimpleQueue[tuple[Request, Output]] = queue.SimpleQueue()
        try:
            self._arriving.update(answers.requests)
            self._enqueue(answers.requests, lambda request, output: outputs.put((request, output)))
            while answers.unfinished:
                if delta := answers.add(*outputs.get()):
                    yield delta
        finally:
            for request in answers.unfinished:
                self.cancel(request)

    def cancel(self, request: Request) -> None:
        with self._lock:
            self._arriving.discard(request)
            for loop in self.loops:
                if loop.live:
                    loop.cancel(request)  # All but one ignore it.

    def list_adapters(self) -> Future[list[AdapterInfo]]:
        return run_now(lambda: self.loras.describe(on_device=self.stats().adapters))

    def change_adapter(self, name: str, path: str | None) -> Future[None]:
        if path is None:
            return self._adapter_thread.submit(self.loras.unload, name)
        return self._adapter_thread.submit(self.loras.load, name, path)

    def update_weights(self, path: str) -> Future[int]:
        return self._weights_thread.submit(self.lifecycle.update_weights, path)

    def stats(self) -> Stats:
        total = reduce(add, (loop.stats() for loop in self.loops))
        on_device = (each for loop in self.loops for each in loop.adapters_on_device)
        total.adapters = [each.name for each in on_device if self.loras.holds(each)]
        return total

    def close(self) -> None:
        for loop in self.loops:
            loop.close()

    def _enqueue(self, requests: Sequence[Request], sink: Sink) -> None:
        """Finds the requests' adapters, compiles their grammars, and hands them to the loops."""
        try:
            if not self.live:
                raise UnavailableError("the engine has stopped")
            states = []
            find_adapter = cache(self.loras.use)  # So that a call gets one version of each.
            for index, request in enumerate(requests):
                if request not in self._arriving:  # The caller has left.
                    return
                with naming_prompt(index, of=len(requests)):
                    adapter = None if request.lora is None else find_adapter(request.lora)
                    states.append(self._new_state(request, sink, adapter))
            with self._lock:
                self.lifecycle.check_awake()
                if self._arriving.issuperset(requests):
                    self._hand_over(states)
        finally:
            self._arriving.difference_update(requests)

    def _new_state(self, request: Request, sink: Sink, adapter: Adapter | None) -> RequestState:
        if adapter and adapter.changes_tower and request.tiles:
            raise UnsupportedError(
                Param("lora"),
                "changes the vision tower, which adapters share; to use it on images, serve the "
                "adapter itself as the checkpoint",
            )
        grammar = (
            self.grammars.compile(request.grammar, request.tenant) if request.grammar else None
        )
        return RequestState(request, sink, adapter, grammar)

    def _hand_over(self, states: list[RequestState]) -> None:
        if len(self.loops) == 1:
            self.loops[0].submit(states)
            return
        shares = share_out(states, self.loops, self._router)
        try:
            for replica, share in shares.items():
                self.loops[replica].submit(share)
        except JetllamaError:  # That replica has only just stopped.
            for state in states:
                self.cancel(state.request)
            raise
