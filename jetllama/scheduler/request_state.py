"""What the engine holds for a request while it runs."""

from functools import partial

from jetllama.api.outputs import Logprob, Prefill, Sink
from jetllama.api.request import Request
from jetllama.chat.parser import AnswerParser
from jetllama.grammar.compiler import Grammar
from jetllama.scheduler.pages import salt_digest
from jetllama.step import Adapter


class RequestState:
    """All of a request's jobs share one."""

    def __init__(
        self,
        request: Request,
        sink: Sink,
        adapter: Adapter | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        """`adapter` is the one that the request names. `grammar` is its spec, compiled."""
        self.request = request
        self.send = partial(sink, request)
        self.adapter = adapter
        self.grammar = grammar
        # A parser for each answer. Its patterns can be slow to compile, and no lock is held here.
        tools = grammar.property_types if grammar else {}
        self.parsers = [
            AnswerParser(request.answer_format, tools) if request.answer_format else None
            for _ in range(request.params.n)
        ]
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
