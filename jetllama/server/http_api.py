"""The HTTP routes: OpenAI's API, with health, metrics and the tokenizer beside it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fastapi
import prometheus_client
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jetllama import errors
from jetllama.server import openai_requests as bodies
from jetllama.server.config import MAX_BODY_BYTES
from jetllama.server.http_generation import GenerationResponse
from jetllama.server.openai_errors import error_response
from jetllama.server.openai_replies import ChatReply, CompletionReply
from jetllama.server.service import Service

B = TypeVar("B", bound=bodies.Body)
T = TypeVar("T")


async def _receive(request: fastapi.Request) -> bytes:
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return bytes(data)


def build_app(service: Service, model: str, only_that_model: bool) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    for kind in (errors.JetllamaError, HTTPException):
        app.add_exception_handler(kind, error_response)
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
            raise errors.UnknownModelError(
                f"`model` {name!r:.80} is not served here; use {model!r}"
            )

    async def read(request: fastapi.Request, kind: type[B], work: Callable[[B], T]) -> tuple[B, T]:
        check(request)
        data = await _receive(request)
        body = await service.prepare(len(data), lambda: kind.parse(data))
        check(request, getattr(body, "model", None))
        if getattr(body, "guided", False):
            return body, await asyncio.wrap_future(grammar_threads.submit(work, body))
        return body, await service.prepare(len(data), lambda: work(body))

    @app.post("/v1/completions")
    async def completions(request: fastapi.Request) -> Response:
        body, requests = await read(request, bodies.CompletionBody, lambda b: b.requests(intake))
        echo = body.prompts if body.echo else ()
        return GenerationResponse(service, body, CompletionReply(requests, model, tokenizer, echo))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: fastapi.Request) -> Response:
        body, requests = await read(request, bodies.ChatBody, lambda b: b.requests(intake))
        return GenerationResponse(service, body, ChatReply(requests, model, tokenizer))

    @app.get("/v1/models")
    async def models(request: fastapi.Request) -> Any:
        check(request)
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(request: fastapi.Request, name: str) -> Any:
        check(request)
        if name != model:
            raise errors.UnknownModelError(
                f"`model` {name!r:.80} is not served here; use {model!r}"
            )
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
