"""The HTTP routes: OpenAI's API, with health, metrics and the tokenizer beside it."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import fastapi
import prometheus_client
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jetllama import errors
from jetllama.scheduler.request import Delta, Request
from jetllama.server import openai_requests as bodies
from jetllama.server.config import MAX_BODY_BYTES
from jetllama.server.openai_replies import ChatReply, CompletionReply, Json, Reply
from jetllama.server.service import Service, Stream

B = TypeVar("B", bound=bodies.Body)
T = TypeVar("T")
_STATUSES: dict[type, int] = {
    errors.RequestError: 400,
    errors.PromptTooLongError: 400,
    errors.UnsupportedError: 400,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
}
_CODES = {401: "invalid_api_key", 404: "not_found", 429: "rate_limit_exceeded"}


def _error_body(error: Exception) -> tuple[int, Json]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = _STATUSES.get(type(error), 500), str(error)
    kind = (
        "server_error"
        if status >= 500
        else "rate_limit_error"
        if status == 429
        else "invalid_request_error"
    )
    code = (
        "context_length_exceeded"
        if isinstance(error, errors.PromptTooLongError)
        else _CODES.get(status)
    )
    param = message.split("`")[1] if message.startswith("`") else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def _error_response(_: fastapi.Request, error: Exception) -> Response:
    status, body = _error_body(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status in (429, 503) else None)


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


class _Generation(Response):
    """Runs the requests for as long as the client stays, whether it streams or not."""

    def __init__(self, service: Service, body: bodies.Generation, reply: Reply) -> None:
        super().__init__()
        self._service, self._body, self._reply = service, body, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self._service.stream(self._reply.requests) as stream:
            work = (
                self._send_events(stream, send)
                if self._body.stream
                else self._send_whole(stream, send)
            )
            tasks = [asyncio.create_task(work), asyncio.create_task(departure())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if tasks[0].done():
                    tasks[0].result()
            finally:
                for task in tasks:
                    task.cancel()

    async def _start(self, send: Send, media_type: bytes) -> None:
        headers = [(b"content-type", media_type), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _send_whole(self, stream: Stream, send: Send) -> None:
        size = 0
        async for deltas in stream:
            for request, delta in deltas:
                self._reply.add(request, delta)
                size += 100 * len(delta.logprobs)
        size += sum(100 * len(request.prompt_logprobs) for request in self._reply.requests)
        data = await self._service.prepare(size, lambda: json.dumps(self._reply.whole()).encode())
        await self._start(send, b"application/json")
        await send({"type": "http.response.body", "body": data})

    def _events(self, deltas: list[tuple[Request, Delta]]) -> str:
        return "".join(_event(self._reply.chunk(*pair)) for pair in deltas)

    async def _send_events(self, stream: Stream, send: Send) -> None:
        await self._start(send, b"text/event-stream; charset=utf-8")
        try:
            async for deltas in stream:
                scored = sum(len(d.logprobs) + len(r.prompt_logprobs) for r, d in deltas)
                data = await self._service.prepare(
                    len(deltas) + 20 * scored, partial(self._events, deltas)
                )
                await send({"type": "http.response.body", "body": data.encode(), "more_body": True})
            last = (
                _event(self._reply.usage_chunk()) if self._body.stream_options.include_usage else ""
            )
        except errors.JetllamaError as error:
            last = _event(_error_body(error)[1])
        await send({"type": "http.response.body", "body": f"{last}data: [DONE]\n\n".encode()})


def build_app(service: Service, model: str, only_that_model: bool) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    for kind in (errors.JetllamaError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    grammar_threads = ThreadPoolExecutor(2)  # Apart, so that slow schemas delay only each other.
    intake, tokenizer = service.intake, service.intake.tokenizer
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "jetllama",
            "max_model_len": intake.layout.length}  # fmt: skip

    def check(request: fastapi.Request, name: str | None = None) -> None:
        if not service.authorized(request.headers.get("authorization", "")):
            raise HTTPException(
                401, "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            )
        if only_that_model and name not in (None, model):
            raise HTTPException(404, f"`model` {name!r:.80} is not served here; use {model!r}")

    async def read(request: fastapi.Request, kind: type[B], work: Callable[[B], T]) -> tuple[B, T]:
        check(request)
        data = bytearray()
        try:
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY_BYTES:
                    raise HTTPException(
                        413, f"the body is over the limit of {MAX_BODY_BYTES} bytes"
                    )
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut short") from None

        body = await service.prepare(len(data), lambda: kind.parse(bytes(data)))
        check(request, getattr(body, "model", None))
        if getattr(body, "guided", False):
            return body, await asyncio.wrap_future(grammar_threads.submit(work, body))
        return body, await service.prepare(len(data), lambda: work(body))

    @app.post("/v1/completions")
    async def completions(request: fastapi.Request) -> Response:
        body, requests = await read(request, bodies.CompletionBody, lambda b: b.requests(intake))
        echo = body.prompts if body.echo else ()
        return _Generation(service, body, CompletionReply(requests, model, tokenizer, echo))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: fastapi.Request) -> Response:
        body, requests = await read(request, bodies.ChatBody, lambda b: b.requests(intake))
        return _Generation(service, body, ChatReply(requests, model, tokenizer))

    @app.get("/v1/models")
    async def models(request: fastapi.Request) -> Any:
        check(request)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(request: fastapi.Request, name: str) -> Any:
        check(request)
        if name != model:
            raise HTTPException(404, f"`model` {name!r:.80} is not served here; use {model!r}")
        return card

    @app.post("/tokenize")
    async def tokenize(request: fastapi.Request) -> Response:
        _, tokens = await read(request, bodies.TokenizeBody, lambda b: b.tokens(intake))
        return JSONResponse(
            {"tokens": tokens, "count": len(tokens), "max_model_len": intake.layout.length}
        )

    @app.post("/detokenize")
    async def detokenize(request: fastapi.Request) -> Response:
        _, text = await read(request, bodies.DetokenizeBody, lambda b: b.text(intake))
        return JSONResponse({"prompt": text})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"live": service.live}, 200 if service.live else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return app
