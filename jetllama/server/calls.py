"""What an operator learns of each call: one log line, and a count by outcome."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from jetllama.errors import (
    JetllamaError,
    OverloadedError,
    RequestError,
    TooSlowError,
    UnavailableError,
)
from jetllama.server.streams import Stream
from jetllama.server.tenants import UNAUTHENTICATED, Tenant

logger = logging.getLogger("jetllama.requests")
ID_HEADER = "x-request-id"
_SAFE_ID = re.compile(r"[\w.:/+=@;,-]{1,128}", re.ASCII)  # Nothing that could break a log line.


class Outcome(StrEnum):
    OK = "ok"
    REFUSED = "refused"  # The request was at fault, or the server had no room for it.
    CANCELLED = "cancelled"  # The client left, or was too slow.
    FAILED = "failed"  # The server was at fault.


def call_id(sent: object) -> str:
    """The id that the client sent, if it is a usable one, or else a new one."""
    return sent if isinstance(sent, str) and _SAFE_ID.fullmatch(sent) else uuid.uuid4().hex


@dataclass
class Call:
    """One HTTP request or gRPC call. It is filled in as it goes."""

    id: str
    started_at: float = field(default_factory=time.monotonic)
    tenant: Tenant = UNAUTHENTICATED  # It is nobody's until its key has been checked.
    stream: Stream | None = None  # Set once the engine has accepted the call's requests.
    error: JetllamaError | None = None
    client_left: bool = False
    image_bytes: int = 0  # Of its body, if that is large, and of its decoded images.

    @property
    def outcome(self) -> Outcome:
        if self.client_left or isinstance(self.error, TooSlowError):
            return Outcome.CANCELLED
        if self.error is None:
            return Outcome.OK
        turned_away = isinstance(self.error, UnavailableError) and self.stream is None
        if turned_away or isinstance(self.error, RequestError | OverloadedError):
            return Outcome.REFUSED
        return Outcome.FAILED

    def log(self, route: str, status: int | str, level: int = logging.INFO) -> None:
        """An error's message is left out, since it may quote the request."""
        if not logger.isEnabledFor(level):
            return
        fields = {"id": self.id, "route": route, "status": status, "outcome": self.outcome.value}
        if self.tenant.name:
            fields["tenant"] = self.tenant.name
        if self.error is not None:
            fields["error"] = type(self.error).__name__
        fields |= self._figures()
        line = " ".join(f"{name}={value}" for name, value in fields.items())
        logger.log(level, "request %s", line, extra={"fields": fields})

    def _figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {}
        if self.stream:
            usage = self.stream.answers.usage()
            figures["prompt_tokens"] = usage.prompt_tokens
            figures["cached_tokens"] = usage.cached_tokens
            figures["completion_tokens"] = usage.answer_tokens
            progress = self.stream.answers.progress.values()
            if starts := [each.prefill.started_at for each in progress if each.prefill.started_at]:
                figures["queue_ms"] = self._milliseconds(min(starts))
            if firsts := [each.first_token_at for each in progress if each.first_token_at]:
                figures["first_token_ms"] = self._milliseconds(min(firsts))
        return {**figures, "total_ms": self._milliseconds(time.monotonic())}

    def _milliseconds(self, moment: float) -> float:
        return round(1e3 * (moment - self.started_at), 1)
