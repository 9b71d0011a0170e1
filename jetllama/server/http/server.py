"""Accepts HTTP connections, and sees that clients which dawdle cannot crowd out the others.

asyncio's own server would accept until the process had no files left, and both protocols with it.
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
from jetllama.server.http.connection import HttpConnection, Waiting, bare_response
from jetllama.server.metrics import Metrics
from jetllama.server.network import Tls

GRACE_SECONDS = 2  # For the last frames to leave, once the drain is over.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep theirs, or a reuse races the close.
_SWEEP_SECONDS = 0.25
_ACCEPTS_IN_A_ROW = 16
_A_DAY = 86400
_FULL = "the server has no room for this connection; try again shortly"


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours, since both protocols must drain together.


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
        self._most = connections
        self._patience = {
            Waiting.FOR_REQUEST: client_timeout,
            Waiting.FOR_READER: limits.READ_PATIENCE * client_timeout,
            Waiting.FOR_REUSE: _KEEP_ALIVE_SECONDS + 1,  # uvicorn closes most of these first.
        }
        self._open: set[HttpConnection] = set()
        self._waiting: OrderedDict[HttpConnection, None] = OrderedDict()  # Longest first.

    async def serve(self, listener: socket.socket) -> None:
        """Returns once `stop` has been called and the last replies have left."""
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(self._accept(listener)), group.create_task(self._sweep())]
            await self._uvicorn.serve(sockets=[])
            for chore in chores:
                chore.cancel()

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def changed(self, connection: HttpConnection) -> None:
        self._waiting.pop(connection, None)
        if connection.waiting and connection in self._open:
            self._waiting[connection] = None

    def closed(self, connection: HttpConnection, reason: str | None = None) -> None:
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
            except OSError:  # The client has gone already, or something else has all the files.
                await asyncio.sleep(0.01)
                continue
            if self._make_room():
                self._take(client)
            else:
                self._turn_away(client)
            if number % _ACCEPTS_IN_A_ROW == 0:
                await asyncio.sleep(0)  # Streams get their turn, and dropped sockets close.

    def _make_room(self) -> bool:
        """When full, drops the connection that has waited longest for its client."""
        if len(self._open) >= self._most and self._waiting:
            next(iter(self._waiting)).drop("full", HTTPStatus.SERVICE_UNAVAILABLE, _FULL)
        return len(self._open) < self._most

    def _turn_away(self, client: socket.socket) -> None:
        self._metrics.count_drop("full")
        with client, contextlib.suppress(OSError):
            if self._uvicorn.config.ssl is None:
                client.send(bare_response(HTTPStatus.SERVICE_UNAVAILABLE, _FULL))

    def _take(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        connection = HttpConnection(self._uvicorn, self)
        self._open.add(connection)
        self.changed(connection)
        tls = self._uvicorn.config.ssl
        # The sweep decides when a last reply has taken too long to leave.
        options: Any = {"ssl": tls, "ssl_shutdown_timeout": _A_DAY} if tls else {}
        connection.opening = loop.create_task(
            loop.connect_accepted_socket(lambda: connection, client, **options)
        )
        connection.opening.add_done_callback(partial(self._opened, connection, client))

    def _opened(
        self, connection: HttpConnection, client: socket.socket, opening: asyncio.Task[object]
    ) -> None:
        connection.opening = None
        if opening.cancelled() or opening.exception():
            client.close()
            self.closed(connection)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in self._open:
                connection.check_reader()
            self._drop_overdue()
            self._drop_hoarders()

    def _drop_overdue(self) -> None:
        now = time.monotonic()
        for connection in list(self._waiting):
            assert connection.waiting is not None
            seconds = self._patience[connection.waiting]
            if now - connection.waiting_since > seconds:
                message = f"the request did not arrive in {seconds:g} s"
                connection.drop("timeout", HTTPStatus.REQUEST_TIMEOUT, message)

    def _drop_hoarders(self) -> None:
        """Drops those that hold the most, while waiting connections hold too much in all."""
        excess = sum(each.buffered_bytes for each in self._waiting) - limits.MAX_BUFFERED_BYTES
        if excess <= 0:
            return
        for connection in sorted(self._waiting, key=lambda each: -each.buffered_bytes):
            if excess > 0:
                excess -= connection.buffered_bytes
                connection.drop("memory", HTTPStatus.SERVICE_UNAVAILABLE, _FULL)
