"""The HTTP response that generates: one JSON body, or server-sent events."""

import asyncio
import json
from collections.abc import Iterable
from functools import partial

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jetllama.chat.answers import Answers, Transcript
from jetllama.errors import JetllamaError, OverloadedError, UnavailableError
from jetllama.scheduler.request import Delta, Request
from jetllama.server import limits
from jetllama.server.calls import Call
from jetllama.server.dialects.dialect import HttpDialect, Json, Query, http_status
from jetllama.server.http_calls import call_of
from jetllama.server.service import LARGE_BYTES, Service
from jetllama.server.streams import Stream

_LOGPROB_BYTES = 32  # About what one takes in a reply. `Service.prepare` judges work by its bytes.


def refusal(call: Call, error: JetllamaError, body: Json) -> Response:
    """The response to a call that failed before any of its reply was sent."""
    call.error = error.with_traceback(None)  # Its frames hold the call, and the body.
    may_pass = isinstance(error, OverloadedError | UnavailableError)
    headers = {"Retry-After": "1"} if may_pass else None
    return JSONResponse(body, http_status(error), headers)


def to_json(content: Json, size: int) -> bytes:
    """Encodes about `size` bytes. `dumps` is the faster, but holds the GIL until it has done."""
    if size <= LARGE_BYTES:
        return json.dumps(content).encode()
    data = bytearray()
    for piece in json.JSONEncoder().iterencode(content):
        data += piece.encode()
    return bytes(data)


def _logprob_bytes(deltas: Iterable[tuple[Request, Delta]], begun: set[tuple[Request, int]]) -> int:
    """What their logprobs will take. An answer that had not `begun` brings its prompt's too."""
    entries = 0
    for request, delta in deltas:
        scored = len(delta.logprobs)
        if request.prompt_logprobs and (request, delta.answer) not in begun:
            begun.add((request, delta.answer))
            scored += len(request.prompt_logprobs)
        if scored:
            entries += scored * limits.entries_per_token(
                request.params.logprobs or request.params.prompt_logprobs or 0
            )
    return _LOGPROB_BYTES * entries


async def whole_reply(
    service: Service, dialect: HttpDialect, answers: Answers, stream: Stream
) -> bytes:
    """Waits for every answer, and returns the JSON of a reply that is not streamed."""
    transcript = Transcript()
    begun: set[tuple[Request, int]] = set()
    size = 0
    async for deltas in stream:
        transcript.add(answers.read(deltas))
        size += _logprob_bytes(deltas, begun)
        await asyncio.sleep(0)  # A long answer comes all at once, in many batches.
    return await service.prepare(
        size, lambda: to_json(dialect.whole(transcript.events(), answers), size)
    )


async def _departure(receive: Receive) -> None:
    """Returns when the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _start(send: Send, media_type: bytes) -> None:
    headers = [(b"content-type", media_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


class GenerationResponse(Response):
    """Admits and runs a query for as long as the client stays, whether it streams or not."""

    def __init__(self, service: Service, dialect: HttpDialect, query: Query, size: int) -> None:
        """The query came in a body of `size` bytes."""
        super().__init__()
        self._service = service
        self._dialect = dialect
        self._query = query
        self._size = size
        self._has_sent = False  # Anything, since `_keep_alive` last looked.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = asyncio.create_task(self._respond(scope, receive, send))
        departure = asyncio.create_task(_departure(receive))
        try:
            await asyncio.wait([reply, departure], return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                reply.result()  # Raises its error, if it had one.
        finally:
            reply.cancel()
            departure.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = call_of(scope)
        try:
            with self._dialect.spelling_fields():
                await self._generate(call, send)
        except JetllamaError as error:
            await refusal(call, error, self._dialect.error_body(error))(scope, receive, send)

    async def _generate(self, call: Call, send: Send) -> None:
        service = self._service
        answers = call.answers = await service.admit(self._query, self._size)
        with service.stream(answers.requests, streamed=self._query.stream) as call.stream:
            if self._query.stream:
                await call.stream.accepted()
                await _start(send, b"text/event-stream; charset=utf-8")
                keeping_alive = asyncio.create_task(self._keep_alive(send))
                try:
                    await self._send_frames(answers, call.stream, send)
                    last = self._dialect.last_frames(answers).encode()
                except JetllamaError as error:
                    call.error = error
                    last = self._dialect.error_frames(error).encode()
                finally:
                    keeping_alive.cancel()
            else:
                last = await whole_reply(service, self._dialect, answers, call.stream)
                await _start(send, b"application/json")
            await send({"type": "http.response.body", "body": last})

    async def _send_frames(self, answers: Answers, stream: Stream, send: Send) -> None:
        begun: set[tuple[Request, int]] = set()
        async for deltas in stream:
            if size := _logprob_bytes(deltas, begun):
                data = await self._service.prepare(size, partial(self._frames, answers, deltas))
            else:
                data = self._frames(answers, deltas)
            if data:
                self._has_sent = True
                await send({"type": "http.response.body", "body": data, "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        """An agent's first prompt can take minutes on a CPU, and clients give up on silence."""
        while True:
            self._has_sent = False
            await asyncio.sleep(limits.KEEP_ALIVE_SECONDS)
            if not self._has_sent:
                data = self._dialect.keep_alive_frames().encode()
                await send({"type": "http.response.body", "body": data, "more_body": True})

    def _frames(self, answers: Answers, deltas: list[tuple[Request, Delta]]) -> bytes:
        return self._dialect.frames(answers.read(deltas), answers).encode()
