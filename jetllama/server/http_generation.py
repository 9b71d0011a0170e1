"""The HTTP response that generates: one JSON body, or server-sent events."""

import asyncio
import json
from functools import partial

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jetllama.chat.answers import Answers, Transcript
from jetllama.errors import JetllamaError, OverloadedError, UnavailableError
from jetllama.scheduler.request import Delta, Request
from jetllama.server.dialects.dialect import HttpDialect, Json, http_status
from jetllama.server.service import Service, Stream

# What a token's logprobs cost to write out, in the bytes by which `Service.prepare` judges work.
_LOGPROB_COST_WHOLE = 100
_LOGPROB_COST_STREAMED = 20


def refusal(error: JetllamaError, body: Json) -> Response:
    """The response to a call that failed before any of its reply was sent."""
    may_pass = isinstance(error, OverloadedError | UnavailableError)
    headers = {"Retry-After": "1"} if may_pass else None
    return JSONResponse(body, http_status(error), headers)


async def _departure(receive: Receive) -> None:
    """Returns when the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _start(send: Send, media_type: bytes) -> None:
    headers = [(b"content-type", media_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


class GenerationResponse(Response):
    """Runs the requests for as long as the client stays, whether it streams or not."""

    def __init__(
        self, service: Service, dialect: HttpDialect, answers: Answers, *, streamed: bool
    ) -> None:
        super().__init__()
        self._service = service
        self._dialect = dialect
        self._answers = answers
        self._streamed = streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._dialect.spelling_fields():
                await self._generate(receive, send)
        except JetllamaError as error:
            await refusal(error, self._dialect.error_body(error))(scope, receive, send)

    async def _generate(self, receive: Receive, send: Send) -> None:
        respond = self._send_frames if self._streamed else self._send_whole
        with self._service.stream(self._answers.requests) as stream:
            reply = asyncio.create_task(respond(stream, send))
            departure = asyncio.create_task(_departure(receive))
            try:
                await asyncio.wait([reply, departure], return_when=asyncio.FIRST_COMPLETED)
                if reply.done():
                    reply.result()  # Raises its error, if it had one.
            finally:
                reply.cancel()
                departure.cancel()

    async def _send_whole(self, stream: Stream, send: Send) -> None:
        transcript = Transcript()
        scored = 0
        async for deltas in stream:
            transcript.add(self._answers.read(deltas))
            scored += sum(len(delta.logprobs) for _, delta in deltas)
        scored += sum(len(request.prompt_logprobs) for request in self._answers.requests)
        write = partial(self._whole, transcript)
        data = await self._service.prepare(_LOGPROB_COST_WHOLE * scored, write)
        await _start(send, b"application/json")
        await send({"type": "http.response.body", "body": data})

    def _whole(self, transcript: Transcript) -> bytes:
        return json.dumps(self._dialect.whole(transcript.events(), self._answers)).encode()

    async def _send_frames(self, stream: Stream, send: Send) -> None:
        await _start(send, b"text/event-stream; charset=utf-8")
        try:
            async for deltas in stream:
                scored = sum(
                    len(delta.logprobs) + len(request.prompt_logprobs) for request, delta in deltas
                )
                cost = len(deltas) + _LOGPROB_COST_STREAMED * scored
                data = await self._service.prepare(cost, partial(self._frames, deltas))
                await send({"type": "http.response.body", "body": data, "more_body": True})
            last = self._dialect.last_frames(self._answers)
        except JetllamaError as error:
            last = self._dialect.error_frames(error)
        await send({"type": "http.response.body", "body": last.encode()})

    def _frames(self, deltas: list[tuple[Request, Delta]]) -> bytes:
        return self._dialect.frames(self._answers.read(deltas), self._answers).encode()
