"""The HTTP response that generates: one JSON body, or server-sent events."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jetllama.api.outputs import Delta
from jetllama.errors import JetllamaError, OverloadedError, UnavailableError, spelling_params
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server import limits
from jetllama.server.calls import Call
from jetllama.server.dialects.dialect import HttpDialect, Json, http_status
from jetllama.server.http.middleware import call_of
from jetllama.server.service import LARGE_BYTES, Service
from jetllama.server.streams import Stream

_QUICK_ECHO_BYTES = 64 << 10  # A reply may repeat its request. Past this, that is done in a thread.
_NUMBER_BYTES = 22  # About how many bytes one number of an embedding takes.
_LOGPROB_BYTES = 32  # About how many bytes one logprob takes in a reply.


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


def _logprob_bytes(deltas: Iterable[Delta], answers: Answers, begun: set[int]) -> int:
    """The bytes that deltas' logprobs will take. An answer that has not `begun` adds its prompt's."""
    params = answers.requests[0].params
    if params.logprobs is None and params.prompt_logprobs is None:
        return 0
    scored = 0
    for delta in deltas:
        scored += len(delta.logprobs)
        if delta.answer not in begun:
            begun.add(delta.answer)
            request = answers.requests[answers.request_number(delta.answer)]
            scored += len(answers.progress[request].prefill.prompt_logprobs)
    entries = scored * limits.entries_per_token(params.logprobs or params.prompt_logprobs or 0)
    return _LOGPROB_BYTES * entries


async def whole_reply(
    service: Service, dialect: HttpDialect, stream: Stream, echoed: int = 0
) -> bytes:
    """Waits for every answer, and returns the JSON of a reply that is not streamed.

    It may repeat `echoed` bytes of the request.
    """
    answers = stream.answers
    completions = answers.new_completions()
    begun: set[int] = set()
    size = echoed + _NUMBER_BYTES * len(answers.requests) * service.pooled_width
    async for deltas in stream:
        for delta in deltas:
            completions[delta.answer].add(delta)
        size += _logprob_bytes(deltas, answers, begun)
        await asyncio.sleep(0)  # A long answer comes all at once, in many batches.
    return await service.in_thread_if_large(
        answers.requests[0].tenant, size, lambda: to_json(dialect.whole(completions, answers), size)
    )


async def _departure(receive: Receive) -> None:
    """Returns when the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _start(send: Send, media_type: bytes, *others: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", media_type), (b"cache-control", b"no-cache"), *others]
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
        self._echoed = size if size > _QUICK_ECHO_BYTES else 0
        self._has_sent = False  # Whether anything has been sent since `_keep_alive` last looked.
        self._dialect_lock = asyncio.Lock()  # Frames are sent in the order that they are made.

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
            with spelling_params(self._dialect.spelling()):
                await self._generate(call, send)
        except JetllamaError as error:
            await refusal(call, error, self._dialect.error_body(error))(scope, receive, send)

    async def _generate(self, call: Call, send: Send) -> None:
        service = self._service
        requests = await service.requests_for(self._query, self._size, call.tenant.name)
        if tiles := [tile for request in requests for tile in request.tiles]:
            service.count_image_bytes(call, sum(tile.pixels.nbytes for tile in tiles))
        async with service.stream(requests, streamed=self._query.stream) as call.stream:
            if self._query.stream:
                await _start(send, b"text/event-stream; charset=utf-8")
                await self._stream(call, call.stream, send)
            else:
                reply = await whole_reply(service, self._dialect, call.stream, self._echoed)
                version = b"%d" % call.stream.answers.weight_version
                await _start(send, b"application/json", (b"x-weight-version", version))
                await send({"type": "http.response.body", "body": reply})

    async def _stream(self, call: Call, stream: Stream, send: Send) -> None:
        async def write(size: int, frames: Callable[[], str], is_last: bool = False) -> None:
            async with self._dialect_lock:
                data = await self._service.in_thread_if_large(call.tenant.name, size, frames)
                if data or is_last:
                    self._has_sent = True
                    body = {"body": data.encode(), "more_body": not is_last}
                    await send({"type": "http.response.body", **body})

        dialect, answers = self._dialect, stream.answers
        keep_alive = partial(write, self._echoed, dialect.keep_alive_frames)
        keeping_alive = asyncio.create_task(self._keep_alive(keep_alive))
        try:
            begun: set[int] = set()
            echoed = self._echoed  # Only the first frames and the last repeat the request.
            async for deltas in stream:
                size = echoed + _logprob_bytes(deltas, answers, begun)
                await write(size, partial(dialect.frames, deltas, answers))
                echoed = 0
            await write(self._echoed, partial(dialect.last_frames, answers), is_last=True)
        except JetllamaError as error:
            call.error = error
            await write(self._echoed, partial(dialect.error_frames, error), is_last=True)
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self, write: Callable[[], Awaitable[None]]) -> None:
        """An agent's first prompt can take minutes on a CPU, and clients give up on silence."""
        while True:
            self._has_sent = False
            await asyncio.sleep(limits.KEEP_ALIVE_SECONDS)
            if not self._has_sent:
                await write()
