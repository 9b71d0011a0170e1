"""Chooses a replica for each request: by cached prefix, and then by load.

A replica that stops takes only its own requests with it, and is sent no more. Nor is one that has
stalled, until it moves again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from jetllama.errors import OverloadedError, RequestError, UnavailableError
from jetllama.runtime.loop import EngineLoop
from jetllama.scheduler.request_state import RequestState

# A prefix that everyone sends, such as a system prompt, must not keep them all on one replica. It
# is computed on one more once its holders have had this many requests each.
USES_PER_COPY = 16


@dataclass(slots=True)
class _Prefix:
    holders: set[int] = field(default_factory=set)
    uses: int = 0


class Router:
    """Remembers where prompts went, so a prefix is found even before it has been computed."""

    def __init__(self, page_size: int, pages: int) -> None:
        """The replicas have `pages` pages in all, so no more than that can still be cached."""
        self._page_size = page_size
        self._prefixes: LRUCache[bytes, _Prefix] = LRUCache(pages)

    def route(self, state: RequestState, loads: Mapping[int, int]) -> int:
        """Chooses among `loads`: the replicas that have room, each with its unfinished sequences."""
        digests = self._digests(state)
        replica = min(loads, key=loads.__getitem__)
        if prefix := self._longest_held(digests, loads):
            holder = min(prefix.holders & loads.keys(), key=loads.__getitem__)
            popular = prefix.uses >= USES_PER_COPY * len(prefix.holders)
            if not popular or loads[holder] == loads[replica]:
                replica = holder
        self._remember(digests, replica)
        return replica

    def _digests(self, state: RequestState) -> list[bytes]:
        """A digest for each of the prompt's full pages."""
        sequence, size = state.new_sequence(), self._page_size
        return [sequence.digest(index, size) for index in range(len(sequence.tokens) // size)]

    def _longest_held(self, digests: list[bytes], loads: Mapping[int, int]) -> _Prefix | None:
        for digest in reversed(digests):
            prefix = self._prefixes.get(digest)
            if prefix and prefix.holders & loads.keys():
                return prefix
        return None

    def _remember(self, digests: list[bytes], replica: int) -> None:
        # All are looked up first, or adding the prompt's new pages could evict its known ones.
        prefixes = [(digest, self._prefixes.get(digest) or _Prefix()) for digest in digests]
        for digest, prefix in reversed(prefixes):  # So that a prefix outlives what follows it.
            prefix.holders.add(replica)
            prefix.uses += 1
            self._prefixes[digest] = prefix


def share_out(
    states: Sequence[RequestState], loops: Sequence[EngineLoop], router: Router
) -> dict[int, list[RequestState]]:
    """Each replica's share of one call's requests. Raises unless there is room for them all."""
    working = {n: loop for n, loop in enumerate(loops) if loop.live and not loop.stalled}
    if not working:
        raise UnavailableError("the engine has stopped")
    capacity = loops[0].capacity
    _refuse_what_never_fits([state.request.width for state in states], capacity, len(loops))
    shares: dict[int, list[RequestState]] = {}
    added: Counter[int] = Counter()
    for state in states:
        request = state.request
        roomy = {
            number: loop.unfinished + added[number]
            for number, loop in working.items()
            if loop.unfinished_of(request.tenant) + added[number] + request.width <= capacity
        }
        if not roomy:
            raise OverloadedError("the queue is full; try again shortly")
        replica = router.route(state, roomy)
        added[replica] += request.width
        shares.setdefault(replica, []).append(state)
    return shares


def _refuse_what_never_fits(widths: list[int], capacity: float, replicas: int) -> None:
    """A request's answers share pages, so they all run on one replica."""
    widest = max(widths, default=1)
    fit_on_one = len(widths) * widest <= capacity
    if not fit_on_one and len(widths) > capacity // widest * replicas:
        raise RequestError(
            f"this asks for {sum(widths)} sequences, and the limit is {capacity} on each of "
            f"{replicas} replicas"
        )
