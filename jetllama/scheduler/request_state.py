"""What the engine holds for a request while it runs."""

from collections.abc import Callable
from functools import partial

from jetllama.api.outputs import Logprob, Prefill, Sink
from jetllama.api.request import Request
from jetllama.grammar.constraint import Constraint
from jetllama.scheduler.pages import salt_digest
from jetllama.step import Adapter


class RequestState:
    """All of a request's jobs share one."""

    def __init__(
        self,
        request: Request,
        sink: Sink,
        adapter: Adapter | None = None,
        new_constraint: Callable[[], Constraint] | None = None,
    ) -> None:
        """`adapter` is the one that the request names. `new_constraint` is its compiled grammar."""
        self.request = request
        self.send = partial(sink, request)
        self.adapter = adapter
        self.new_constraint = new_constraint
        # Requests share cached pages only if their salts are the same.
        adapter_digest = adapter.digest if adapter else b""
        self.salt = salt_digest(request.params.cache_salt, adapter_digest, request.tenant)
        self.started_at: float | None = None
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] = []
        self._has_sent_prefill = False

    def send_prefill_once(self) -> None:
        if not self._has_sent_prefill:
            self._has_sent_prefill = True
            self.send(Prefill(self.started_at, self.cached_tokens, self.prompt_logprobs))
