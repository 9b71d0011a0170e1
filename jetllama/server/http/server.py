"""Accepts HTTP connections, and keeps slow clients from crowding out the others.

asyncio's own server would accept until the process ran out of files, which would stop gRPC too.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any

import uvicorn
from fastapi import FastAPI

from jetllama.server import limits
from jetllama.server.http.connection import HttpConnection, Waiting, raw_error_response
from jetllama.server.metrics import Metrics
from jetllama.server.network import Tls

GRACE_SECONDS = 2  # Time for the last frames to be sent, once the drain is over.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients' keep-alive, or a reuse races the close.
_SWEEP_SECONDS = 0.25
_ACCEPTS_IN_A_ROW = 16
_DAY_SECONDS = 86400
_FULL_MESSAGE = "the server has no room for this connection; try again shortly"


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # We handle signals ourselves, since HTTP and gRPC must drain together.


class HttpServer:
    def __init__(
        self,
        app: FastAPI,
        tls: Tls | None,
        metrics: Metrics,
        *,
        connections: int,
        client_timeout: float,
    ) -> None:
        settings = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
            log_config=None,
            log_level=logging.ERROR,  # It would warn of every odd client.
            access_log=False,
            proxy_headers=False,
            lifespan="off",
            h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        settings.load()
        self._uvicorn = _Uvicorn(settings)
        self._metrics = metrics
        self._max_connections = connections
        self._timeouts = {
            Waiting.FOR_REQUEST: client_timeout,
            Waiting.FOR_READER: limits.READ_TIMEOUT_FACTOR * client_timeout,
            Waiting.FOR_REUSE: _KEEP_ALIVE_SECONDS + 1,  # uvicorn closes most of these first.
        }
        self._open: set[HttpConnection] = set()
        # The connection that has waited longest comes first.
        self._waiting: OrderedDict[HttpConnection, None] = OrderedDict()

    async def serve(self, listener: socket.socket) -> None:
        """Returns once `stop` has been called and the last replies have left."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._accept(listener)), group.create_task(self._sweep())]
            await self._uvicorn.serve(sockets=[])
            for task in tasks:
                task.cancel()

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def on_waiting_changed(self, connection: HttpConnection) -> None:
        self._waiting.pop(connection, None)
        if connection.waiting and connection in self._open:
            self._waiting[connection] = None

    def on_closed(self, connection: HttpConnection, reason: str | None = None) -> None:
        if reason and connection in self._open:
            self._metrics.count_drop(reason)
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        for number in count(1):
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # The client has gone already, or the process is out of files.
                await asyncio.sleep(0.01)
                continue
            if self._make_room():
                self._open_connection(client)
            else:
                self._reject(client)
            if number % _ACCEPTS_IN_A_ROW == 0:
                await asyncio.sleep(0)  # Streams get their turn, and dropped sockets close.

    def _make_room(self) -> bool:
        """When full, drops the connection that has waited longest for its client."""
        if len(self._open) >= self._max_connections and self._waiting:
            next(iter(self._waiting)).drop("full", HTTPStatus.SERVICE_UNAVAILABLE, _FULL_MESSAGE)
        return len(self._open) < self._max_connections

    def _reject(self, client: socket.socket) -> None:
        self._metrics.count_drop("full")
        with client, contextlib.suppress(OSError):
            if self._uvicorn.config.ssl is None:
                client.send(raw_error_response(HTTPStatus.SERVICE_UNAVAILABLE, _FULL_MESSAGE))

    def _open_connection(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        connection = HttpConnection(self._uvicorn, self)
        self._open.add(connection)
        self.on_waiting_changed(connection)
        tls = self._uvicorn.config.ssl
        # The sweep decides when a last reply has taken too long to leave.
        options: Any = {"ssl": tls, "ssl_shutdown_timeout": _DAY_SECONDS} if tls else {}
        connection.setup_task = loop.create_task(
            loop.connect_accepted_socket(lambda: connection, client, **options)
        )
        connection.setup_task.add_done_callback(partial(self._on_setup_done, connection, client))

    def _on_setup_done(
        self, connection: HttpConnection, client: socket.socket, setup_task: asyncio.Task[object]
    ) -> None:
        connection.setup_task = None
        if setup_task.cancelled() or setup_task.exception():
            client.close()
            self.on_closed(connection)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in self._open:
                connection.check_reader()
            self._drop_overdue()
            self._drop_largest_buffers()

    def _drop_overdue(self) -> None:
        now = time.monotonic()
        for connection in list(self._waiting):
            assert connection.waiting is not None
            seconds = self._timeouts[connection.waiting]
            if now - connection.waiting_since > seconds:
                message = f"the request did not arrive in {seconds:g} s"
                connection.drop("timeout", HTTPStatus.REQUEST_TIMEOUT, message)

    def _drop_largest_buffers(self) -> None:
        """While waiting connections buffer too many bytes in all, drops the largest."""
        excess = sum(each.buffered_bytes for each in self._waiting) - limits.MAX_BUFFERED_BYTES
        if excess <= 0:
            return
        for connection in sorted(self._waiting, key=lambda each: -each.buffered_bytes):
            if excess > 0:
                excess -= connection.buffered_bytes
                connection.drop("memory", HTTPStatus.SERVICE_UNAVAILABLE, _FULL_MESSAGE)
