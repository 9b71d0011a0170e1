"""Several engine loops behind one driver. Each has its own devices, thread, cache and queue."""

import threading
from collections import Counter
from collections.abc import Sequence

from jetllama.api.request import Request
from jetllama.errors import JetllamaError, OverloadedError, RequestError, UnavailableError
from jetllama.runtime.client import Stats
from jetllama.runtime.loop import EngineLoop
from jetllama.runtime.routing import Router


class Replicas:
    """A replica that stops takes only its own requests with it, and is sent no more.

    Nor is one that has stalled, until it moves again.
    """

    def __init__(self, loops: Sequence[EngineLoop]) -> None:
        self.loops = loops
        self.input_processor = loops[0].input_processor
        self.adapters = loops[0].adapters
        self.layout = layout = loops[0].layout
        self._router = Router(layout.page_size, layout.pages * len(loops))
        self._lock = threading.Lock()  # Room that one caller has found is not given to another.

    @property
    def live(self) -> bool:
        return any(loop.live for loop in self.loops)

    def warm_up(self) -> None:
        for loop in self.loops:
            loop.warm_up()

    def stats(self) -> Stats:
        return sum((loop.stats() for loop in self.loops), Stats())

    def submit(self, requests: Sequence[Request]) -> None:
        """Takes all of the requests, or raises and takes none."""
        for request in requests:
            self.adapters.resolve(request)  # A prefix is cached for one adapter.
        with self._lock:
            shares = self._share_out(requests)
            try:
                for replica, share in shares.items():
                    self.loops[replica].submit(share)
            except JetllamaError:  # That replica has only just stopped.
                for request in requests:
                    self.cancel(request)
                raise

    def cancel(self, request: Request) -> None:
        for loop in self.loops:
            if loop.live:
                loop.cancel(request)  # All but one ignore it.

    def close(self) -> None:
        for loop in self.loops:
            loop.close()

    def _share_out(self, requests: Sequence[Request]) -> dict[int, list[Request]]:
        working = {n: loop for n, loop in enumerate(self.loops) if loop.live and not loop.stalled}
        if not working:
            raise UnavailableError("the engine has stopped")
        capacity = self.loops[0].capacity
        self._refuse_what_never_fits(requests, capacity)
        shares: dict[int, list[Request]] = {}
        added: Counter[int] = Counter()
        for request in requests:
            roomy = {
                number: loop.unfinished + added[number]
                for number, loop in working.items()
                if loop.unfinished_of(request.tenant) + added[number] + request.width <= capacity
            }
            if not roomy:
                raise OverloadedError("the queue is full; try again shortly")
            replica = self._router.route(request, roomy)
            added[replica] += request.width
            shares.setdefault(replica, []).append(request)
        return shares

    def _refuse_what_never_fits(self, requests: Sequence[Request], capacity: float) -> None:
        """A request's answers share pages, so they all run on one replica."""
        widest = max((request.width for request in requests), default=1)
        fit_on_one = len(requests) * widest <= capacity
        if not fit_on_one and len(requests) > capacity // widest * len(self.loops):
            raise RequestError(
                f"this asks for {sum(request.width for request in requests)} sequences, and the "
                f"limit is {capacity} on each of {len(self.loops)} replicas"
            )
