"""One HTTP connection, which knows when it is waiting for its client.

It is uvicorn's h11 protocol. uvicorn would choose httptools if that is installed, which puts no
limit on headers, and loses the body of a request that offers to upgrade to HTTP/2.
"""

import asyncio
import json
import time
from enum import Enum, auto
from http import HTTPStatus
from typing import Protocol

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from jetllama.server.dialects.openai.envelope import error_json
from jetllama.server.limits import MAX_HEADER_BYTES


class Waiting(Enum):
    FOR_REQUEST = auto()  # The client has just connected, or has sent part of a request.
    FOR_REUSE = auto()  # The connection is idle between requests.
    FOR_READER = auto()  # The client has stopped reading the response.


class ConnectionObserver(Protocol):
    def on_waiting_changed(self, connection: "HttpConnection") -> None:
        """The connection's `waiting` state has changed."""

    def on_closed(self, connection: "HttpConnection", reason: str | None = None) -> None:
        """The connection has closed, with a `reason` if the server dropped it. Calls may repeat."""


def raw_error_response(status: HTTPStatus, message: str) -> bytes:
    """A complete HTTP response, for a request that never reached the application."""
    body = json.dumps(error_json(status, message)).encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
    )
    return head.encode() + body


class HttpConnection(H11Protocol):
    def __init__(self, server: uvicorn.Server, observer: ConnectionObserver) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self._observer = observer
        self.setup_task: asyncio.Task[object] | None = None  # Set until any TLS handshake is over.
        self.waiting: Waiting | None = Waiting.FOR_REQUEST
        self.waiting_since = time.monotonic()
        self._raw_transport: asyncio.Transport | None = None  # The transport beneath any TLS.
        self._received_bytes = 0  # Bytes of the unfinished request.
        self._unsent_bytes = 0  # Bytes in the write buffers at the last `check_reader`.

    @property
    def buffered_bytes(self) -> int:
        return self._received_bytes + self._unsent_bytes

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Under TLS a reply waits in the transport beneath, which asyncio gives no public name.
        tls = getattr(transport, "_ssl_protocol", None)
        self._raw_transport = transport if tls is None else tls._transport

    def handle_events(self) -> None:
        """Skips blank lines before a request, which some clients send after a body."""
        if self.conn.their_state is self.conn.our_state is h11.IDLE:
            unread, _ = self.conn.trailing_data
            if unread.startswith((b"\r", b"\n")):
                self.conn = h11.Connection(h11.SERVER, MAX_HEADER_BYTES)
                if request := unread.lstrip(b"\r\n"):
                    self.conn.receive_data(request)
        super().handle_events()

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self.conn.their_state is h11.IDLE:
            # h11 measures only headers that are incomplete, so it is given none that are too long.
            room = MAX_HEADER_BYTES + 1 - len(self.conn.trailing_data[0])
            super().data_received(data[:room])
            data = data[room:]
        if data and not self.transport.is_closing():
            super().data_received(data)
        self._update_waiting()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._observer.on_closed(self)

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this for whatever h11 cannot parse."""
        is_head = self.conn.our_state is h11.IDLE
        if is_head and self._raw_transport and self._raw_transport.get_write_buffer_size():
            self.transport.close()  # The previous response must still be sent in full.
        elif is_head and len(self.conn.trailing_data[0]) > MAX_HEADER_BYTES:
            message = f"the headers are over the limit of {MAX_HEADER_BYTES} bytes"
            self.drop("headers", HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
        else:
            self.drop("malformed", HTTPStatus.BAD_REQUEST, "the request is not valid HTTP/1.1")

    def check_reader(self) -> None:
        """Notes whether the client has read any of the response since the last call."""
        if self._raw_transport is None:
            return
        unsent = self._raw_transport.get_write_buffer_size()
        if self._raw_transport is not self.transport and not self.transport.is_closing():
            unsent += self.transport.get_write_buffer_size()
        stalled = unsent == self._unsent_bytes and (unsent > 0 or self.transport.is_closing())
        self._unsent_bytes = unsent
        if stalled:
            self._set_waiting(Waiting.FOR_READER)
        elif self.waiting is Waiting.FOR_READER:
            self._set_waiting(self._awaited_input())

    def drop(self, reason: str, status: HTTPStatus, message: str) -> None:
        """Closes at once, with an error response if the client is still waiting for one."""
        self._observer.on_closed(self, reason)
        if self._raw_transport is None:
            assert self.setup_task is not None
            self.setup_task.cancel()
            return
        owed = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        idle = self.waiting is self._awaited_input() is Waiting.FOR_REUSE
        if owed and not idle and not self.transport.is_closing():
            self.transport.write(raw_error_response(status, message))
        if self.cycle is not None:
            self.cycle.disconnected = True
        self._raw_transport.abort()

    def _awaited_input(self) -> Waiting | None:
        state = self.conn.their_state
        if state is h11.SEND_BODY or (state is h11.IDLE and self.conn.trailing_data[0]):
            return Waiting.FOR_REQUEST
        return Waiting.FOR_REUSE if state is h11.IDLE else None

    def _update_waiting(self) -> None:
        # Sending more does not reset the timeout of a client that has stopped reading.
        if self.waiting is not Waiting.FOR_READER:
            self._set_waiting(self._awaited_input())

    def _set_waiting(self, waiting: Waiting | None) -> None:
        if waiting is not Waiting.FOR_REQUEST:
            self._received_bytes = 0
        if waiting is not self.waiting:
            self.waiting = waiting
            self.waiting_since = time.monotonic()
            self._observer.on_waiting_changed(self)
