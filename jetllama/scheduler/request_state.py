"""What the engine holds for a request while it runs."""

from functools import partial

from jetllama.api.outputs import Delta, Logprob, Prefill, Sink
from jetllama.api.request import Request
from jetllama.chat.parser import AnswerParser
from jetllama.errors import JetllamaError
from jetllama.grammar.compiler import Grammar
from jetllama.pooling import Vector
from jetllama.scheduler.sequence import TokenSequence, salt_digest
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
        self._send_now = partial(sink, request)
        # The first answer's job scores the prompt. The others may skip it, and so be ready sooner.
        scores_prompt = request.params.prompt_logprobs is not None
        self.send = self._send_after_prefill if scores_prompt else self._send_now
        self._logprobs_owed = len(request.prompt) - 1 if scores_prompt else 0
        self._held: list[Delta] = []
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
        self.weight_version = 0
        self.cached_tokens: int | None = None  # Known once one of its jobs has pages.
        self.prompt_logprobs: list[Logprob] = []
        self.pooled: Vector | None = None
        self._has_sent_prefill = False

    def new_sequence(self) -> TokenSequence:
        return TokenSequence(list(self.request.prompt), self.salt, tiles=self.request.tiles)

    def send_prefill_once(self) -> None:
        if self._has_sent_prefill or len(self.prompt_logprobs) < self._logprobs_owed:
            return
        self._has_sent_prefill = True
        self._send_now(
            Prefill(
                self.started_at,
                self.cached_tokens or 0,
                self.prompt_logprobs,
                self.pooled,
                self.weight_version,
            )
        )
        for delta in self._held:
            self._send_now(delta)
        self._held = []

    def _send_after_prefill(self, output: Delta | JetllamaError) -> None:
        if self._has_sent_prefill or isinstance(output, JetllamaError):
            self._send_now(output)
        else:
            self._held.append(output)
