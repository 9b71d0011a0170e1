"""Chooses a replica for a prompt: by cached prefix, and then by load."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

from jetllama.api.request import Request
from jetllama.scheduler.pages import page_digest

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
        self._pages = pages
        self._prefixes: OrderedDict[bytes, _Prefix] = OrderedDict()  # Least recently used first.

    def route(self, request: Request, loads: Mapping[int, int]) -> int:
        """One of the replicas in `loads`, which has the unfinished sequences of each that has room."""
        digests = self._digests(request)
        replica = min(loads, key=loads.__getitem__)
        if prefix := self._longest_held(digests, loads):
            holder = min(prefix.holders & loads.keys(), key=loads.__getitem__)
            popular = prefix.uses >= USES_PER_COPY * len(prefix.holders)
            if not popular or loads[holder] == loads[replica]:
                replica = holder
        self._remember(digests, replica)
        return replica

    def _digests(self, request: Request) -> list[bytes]:
        """Of the prompt's full pages."""
        size = self._page_size
        chain = [request.salt]
        for end in range(size, len(request.prompt) + 1, size):
            chain.append(page_digest(chain[-1], request.prompt[end - size : end]))
        return chain[1:]

    def _longest_held(self, digests: list[bytes], loads: Mapping[int, int]) -> _Prefix | None:
        for digest in reversed(digests):
            prefix = self._prefixes.get(digest)
            if prefix and prefix.holders & loads.keys():
                return prefix
        return None

    def _remember(self, digests: list[bytes], replica: int) -> None:
        for digest in reversed(digests):  # So that a prefix outlives what follows it.
            prefix = self._prefixes.setdefault(digest, _Prefix())
            prefix.holders.add(replica)
            prefix.uses += 1
            self._prefixes.move_to_end(digest)
        while len(self._prefixes) > self._pages:
            self._prefixes.popitem(last=False)
