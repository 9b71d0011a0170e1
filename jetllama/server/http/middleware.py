"""Gives each HTTP request an id, and records how it ended."""

import logging

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jetllama.errors import JetllamaError
from jetllama.server.calls import ID_HEADER, Call, call_id
from jetllama.server.dialects.openai.envelope import OpenAIDialect
from jetllama.server.service import Service

logger = logging.getLogger(__name__)
_CALL_KEY = "jetllama.call"
_PROBES = ("/health", "/metrics")  # They are not counted, and are logged only at `debug`.
_CLIENT_LEFT = 499  # nginx's status for it. It is logged, and never sent.


def call_of(scope: Scope) -> Call:
    call: Call = scope[_CALL_KEY]
    return call


class _Reply:
    """Passes a reply on with the call's id, and notes how far it has got."""

    def __init__(self, call: Call, send: Send) -> None:
        self._id_header = (ID_HEADER.encode(), call.id.encode())
        self._send = send
        self.status: int | None = None
        self.complete = False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), self._id_header]
        await self._send(message)
        self.complete = message["type"] == "http.response.body" and not message.get("more_body")


class RecordCalls:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        call = scope[_CALL_KEY] = Call(call_id(Headers(scope=scope).get(ID_HEADER)))
        reply = _Reply(call, send)
        try:
            await self._app(scope, receive, reply.send)
        except Exception:
            logger.exception("Request %s failed", call.id)
            call.error = JetllamaError("the server failed; see its log")
            if reply.status is None:
                failure = JSONResponse(OpenAIDialect.error_body(call.error), 500)
                await failure(scope, receive, reply.send)
        finally:
            self._service.count_closed_call(call)
            if not reply.complete and call.error is None:
                call.client_left = True
            self._record(call, scope, _CLIENT_LEFT if call.client_left else reply.status or 500)

    def _record(self, call: Call, scope: Scope, status: int) -> None:
        """A route is named by its pattern, since the path itself is the client's text."""
        route = getattr(scope.get("route"), "path_format", "other")
        if route in _PROBES or route.startswith("/playground/"):
            call.log(route, status, logging.DEBUG)
        else:
            self._service.record(call, route, status)
