"""The HTTP routes: one for each dialect, with the models, the tokenizer, health and metrics."""

import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import fastapi
import prometheus_client
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from jetllama import errors
from jetllama.chat.conversation import Conversation
from jetllama.server.access import LOCAL_ONLY, AccessPolicy
from jetllama.server.calls import ID_HEADER
from jetllama.server.dialects.anthropic.bodies import CountBody
from jetllama.server.dialects.anthropic.messages import AnthropicMessages
from jetllama.server.dialects.bodies import AnyObject, Body
from jetllama.server.dialects.dialect import HttpDialect, Json, ServedModel
from jetllama.server.dialects.openai.envelope import OpenAIDialect, error_json
from jetllama.server.dialects.registry import HTTP_DIALECTS
from jetllama.server.dialects.response_store import ResponseStore
from jetllama.server.dialects.responses.bodies import ResponsesBody
from jetllama.server.dialects.responses.responses import Responses
from jetllama.server.dialects.tokenize import (
    DetokenizeBody,
    DetokenizeReply,
    TokenizeBody,
    TokenizeReply,
)
from jetllama.server.http import playground
from jetllama.server.http.generation import GenerationResponse, refusal, to_json
from jetllama.server.http.middleware import RecordCalls, call_of
from jetllama.server.http.openapi import Description
from jetllama.server.limits import MAX_BODY_BYTES, check_mostly_base64
from jetllama.server.service import Service
from jetllama.server.tenants import Tenant
from jetllama.server.weight_updates import update_weights

_LORA_SPELLING = {"lora": "lora_name"}
_Countable = tuple[str | None, Conversation]  # A body's model, and what it says.


class LoadAdapterBody(Body):
    lora_name: str
    lora_path: str


class UnloadAdapterBody(Body):
    lora_name: str
    lora_int_id: int | None = None  # vLLM takes this, and goes by the name.


class UpdateWeightsBody(Body):
    path: str


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise errors.BodyTooLargeError(f"the body is over the limit of {limit} bytes")


async def _receive(request: fastapi.Request, service: Service) -> bytes:
    """Reads a body, up to the limit."""
    _check_size(int(request.headers.get("content-length", 0)), service.max_body_bytes)
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            _check_size(len(data), service.max_body_bytes)
    except ClientDisconnect:
        call_of(request.scope).client_left = True
        raise errors.RequestError("the body was cut short") from None
    body = bytes(data)
    if len(body) > MAX_BODY_BYTES:
        check_mostly_base64(body)
        service.count_image_bytes(call_of(request.scope), len(body))
    return body


async def _refuse(request: fastapi.Request, error: Exception) -> Response:
    """Answers an error that belongs to no dialect, such as an unknown path, in OpenAI's shape."""
    call = call_of(request.scope)
    if isinstance(error, HTTPException):
        routes = (each for each in request.app.routes if each.include_in_schema)
        served = ", ".join(f"{min(each.methods)} {each.path_format}" for each in routes)
        message = (
            f"{request.method} {request.url.path:.100} is not served here; these are: {served}"
        )
        call.error = errors.RequestError(message)
        return JSONResponse(
            error_json(error.status_code, message), error.status_code, error.headers
        )
    assert isinstance(error, errors.JetllamaError)
    return refusal(call, error, OpenAIDialect.error_body(error))


class _Routes:
    def __init__(self, service: Service, served: ServedModel, only_that_model: bool) -> None:
        self._service = service
        self._served = served
        self._served_to: dict[Tenant, ServedModel] = defaultdict(
            lambda: replace(served, responses=ResponseStore(len(service.tenants)))
        )
        self._only_that_model = only_that_model
        self._created = int(time.time())

    async def _cards(self, tenant: Tenant) -> list[Json]:
        """The base model's card under each of its names, and then each adapter's."""
        base: Json = {
            "id": self._served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "jetllama",
            "max_model_len": self._service.input_processor.limits.length,
            "input_modalities": ["text", "image"] if self._service.reads_images else ["text"],
        }
        adapters = await self._service.adapters.describe(tenant)
        cards = [base | {"id": name} for name in self._served.names]
        return cards + [base | {"id": each.name, "parent": base["id"]} for each in adapters]

    def _tenant(self, request: fastapi.Request, kind: type[HttpDialect] = OpenAIDialect) -> Tenant:
        """Checks the key, which `kind` knows where to find."""
        call = call_of(request.scope)
        call.tenant = self._service.tenants.authenticate(kind.api_key(request.headers))
        self._service.count_open_call(call)
        return call.tenant

    async def _card(self, tenant: Tenant, name: str) -> Json:
        cards = {card["id"]: card for card in await self._cards(tenant)}
        if name not in cards:
            others = ", or an adapter from /v1/models" if self._served.has_adapters else ""
            raise errors.UnknownModelError(
                errors.Param("model"),
                f"{name!r:.80} is not served here; use {self._served.name!r}{others}",
            )
        return cards[name]

    async def _check_model(self, tenant: Tenant, name: str | None) -> None:
        is_strict = self._only_that_model or self._served.has_adapters
        if is_strict and name is not None and name not in self._served.names:
            await self._card(tenant, name)

    def route_for(
        self, kind: type[HttpDialect]
    ) -> Callable[[fastapi.Request], Awaitable[Response]]:
        """The route that generates in a dialect, and refuses in it too."""

        async def generate(request: fastapi.Request) -> Response:
            try:
                return await self._generate(kind, request)
            except errors.JetllamaError as error:
                return refusal(call_of(request.scope), error, kind.error_body(error))

        return generate

    async def _generate(self, kind: type[HttpDialect], request: fastapi.Request) -> Response:
        service = self._service
        tenant = self._tenant(request, kind)
        served = self._served_to[tenant]
        data = await _receive(request, self._service)
        dialect, query = await service.in_thread(
            tenant.name, len(data), partial(kind.read, data, served)
        )
        if query.lora is None:  # The engine checks an adapter's name.
            await self._check_model(tenant, dialect.model)
        return GenerationResponse(service, dialect, query, len(data))

    async def models(self, request: fastapi.Request) -> Response:
        return JSONResponse({"object": "list", "data": await self._cards(self._tenant(request))})

    async def one_model(self, request: fastapi.Request, name: str) -> Response:
        return JSONResponse(await self._card(self._tenant(request), name))

    async def load_adapter(self, request: fastapi.Request) -> Response:
        tenant = self._tenant(request)
        body = LoadAdapterBody.parse(await _receive(request, self._service))
        with errors.spelling_params(_LORA_SPELLING):
            await self._service.adapters.load(tenant, body.lora_name, body.lora_path)
        return JSONResponse({"id": body.lora_name, "loaded": True})

    async def unload_adapter(self, request: fastapi.Request) -> Response:
        tenant = self._tenant(request)
        body = UnloadAdapterBody.parse(await _receive(request, self._service))
        with errors.spelling_params(_LORA_SPELLING):
            await self._service.adapters.unload(tenant, body.lora_name)
        return JSONResponse({"id": body.lora_name, "loaded": False})

    async def update_weights(self, root: str | None, request: fastapi.Request) -> Response:
        tenant = self._tenant(request)
        body = UpdateWeightsBody.parse(await _receive(request, self._service))
        weight_version = await update_weights(self._service.client, root, tenant, body.path)
        return JSONResponse({"weight_version": weight_version})

    async def tokenize(self, request: fastapi.Request) -> Response:
        return await self._use_tokenizer(TokenizeBody, request)

    async def detokenize(self, request: fastapi.Request) -> Response:
        return await self._use_tokenizer(DetokenizeBody, request)

    async def _use_tokenizer(
        self, kind: type[TokenizeBody | DetokenizeBody], request: fastapi.Request
    ) -> Response:
        service = self._service
        tenant = self._tenant(request)
        data = await _receive(request, self._service)
        body = await service.in_thread_if_large(tenant.name, len(data), lambda: kind.parse(data))
        await self._check_model(tenant, body.model)
        reply = await service.in_thread(
            tenant.name,
            len(data),
            lambda: to_json(body.reply(service.input_processor, tenant.name), len(data)),
        )
        return Response(reply, media_type="application/json")

    async def _count(
        self, tenant: Tenant, request: fastapi.Request, read: Callable[[bytes], _Countable]
    ) -> int:
        """The tokens in the prompt that a body would make."""
        service = self._service
        data = await _receive(request, self._service)
        model, conversation = await service.in_thread(tenant.name, len(data), partial(read, data))
        await self._check_model(tenant, model)
        encode = partial(service.input_processor.encode_chat, conversation, tenant.name)
        return len(await service.in_thread(tenant.name, len(data), encode))

    async def count_tokens(self, request: fastapi.Request) -> Response:
        def read(data: bytes) -> _Countable:
            body = CountBody.parse(data)
            return body.model, body.conversation()

        try:
            tenant = self._tenant(request, AnthropicMessages)
            return JSONResponse({"input_tokens": await self._count(tenant, request, read)})
        except errors.JetllamaError as error:
            return refusal(call_of(request.scope), error, AnthropicMessages.error_body(error))

    async def input_tokens(self, request: fastapi.Request) -> Response:
        tenant = self._tenant(request)
        served = self._served_to[tenant]

        def read(data: bytes) -> _Countable:
            dialect = Responses(data, served)
            with errors.spelling_params(dialect.spelling()):
                return dialect.body.model, dialect.conversation()

        tokens = await self._count(tenant, request, read)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})

    async def stored_response(self, request: fastapi.Request, response_id: str) -> Response:
        tenant = self._tenant(request)
        if request.query_params.get("stream") == "true":
            raise errors.UnsupportedError(
                errors.Param("stream"), "is not supported for a stored response"
            )
        store = self._served_to[tenant].responses
        reply = await self._service.in_thread(
            tenant.name, 0, lambda: json.dumps(store.response(response_id))
        )
        return Response(reply, media_type="application/json")

    async def delete_response(self, request: fastapi.Request, response_id: str) -> Response:
        self._served_to[self._tenant(request)].responses.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def tokenizer_info(self, request: fastapi.Request) -> Response:
        self._tenant(request)
        tokenizer = self._served.tokenizer
        names = {"bos_token": tokenizer.bos_token or None, "eos_token": tokenizer.eos_token or None}
        return JSONResponse(
            {**tokenizer.other_tokens, **names, "chat_template": tokenizer.chat_template}
        )


def _new_app(service: Service, access: AccessPolicy) -> fastapi.FastAPI:
    async def check_access(request: fastapi.Request) -> None:
        client = request.client.host if request.client else ""
        access.check(client, request.headers.get("host"), request.headers.get("origin"))

    guards = [] if service.tenants else [fastapi.Depends(check_access)]
    app = fastapi.FastAPI(openapi_url=None, dependencies=guards)
    app.add_exception_handler(errors.JetllamaError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    return app


def _add_probes(app: fastapi.FastAPI, service: Service) -> None:
    @app.head("/health")
    @app.get("/health")
    async def health() -> Response:
        live = service.live
        return JSONResponse({"live": live}, 200 if live else 503)

    @app.get("/metrics")
    async def metrics(request: fastapi.Request) -> Response:
        viewer = service.tenants.find(OpenAIDialect.api_key(request.headers))
        seen = service.metrics.seen_by(
            viewer,
            among_others=len(service.tenants) > 1,
            waiting_adapters=service.waiting_adapters(),
        )
        text = prometheus_client.generate_latest(seen)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


def build_probes(service: Service, access: AccessPolicy) -> fastapi.FastAPI:
    """The ASGI application of a server that has only health and metrics over HTTP."""
    app = _new_app(service, access)
    app.add_middleware(RecordCalls, service=service)
    _add_probes(app, service)
    return app


def build_app(
    service: Service,
    model: str,
    only_that_model: bool,
    *,
    other_names: Sequence[str] = (),
    defaults: Mapping[str, Any] | None = None,
    access: AccessPolicy = LOCAL_ONLY,
    weights_dir: str | None = None,
) -> fastapi.FastAPI:
    """The ASGI application. With `only_that_model`, a request that names another is a 404.

    `defaults` are for sampling options.
    """
    app = _new_app(service, access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER, "retry-after"],
        )
    app.add_middleware(RecordCalls, service=service)

    tokenizer = service.input_processor.tokenizer
    served = ServedModel(
        model, tokenizer, defaults or {}, has_adapters=service.adapters.on, other_names=other_names
    )
    routes = _Routes(service, served, only_that_model)
    release = version("jetllama")
    description = Description(release)
    describe = description.operation
    for path, dialect in HTTP_DIALECTS.items():
        operation = describe(dialect.request_type, dialect.reply_type, streams=dialect.streams)
        app.post(path, openapi_extra=operation)(routes.route_for(dialect))
    app.post("/v1/messages/count_tokens", openapi_extra=describe(CountBody, AnyObject))(
        routes.count_tokens
    )
    app.post("/v1/responses/input_tokens", openapi_extra=describe(ResponsesBody, AnyObject))(
        routes.input_tokens
    )
    app.get("/v1/responses/{response_id}")(routes.stored_response)
    app.delete("/v1/responses/{response_id}")(routes.delete_response)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.one_model)
    app.post("/v1/load_lora_adapter", openapi_extra=describe(LoadAdapterBody, AnyObject))(
        routes.load_adapter
    )
    app.post("/v1/unload_lora_adapter", openapi_extra=describe(UnloadAdapterBody, AnyObject))(
        routes.unload_adapter
    )
    app.post("/tokenize", openapi_extra=describe(TokenizeBody, TokenizeReply))(routes.tokenize)
    app.post("/detokenize", openapi_extra=describe(DetokenizeBody, DetokenizeReply))(
        routes.detokenize
    )
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/")(playground.page)
    app.get("/playground/{name:path}", include_in_schema=False)(playground.asset)
    _add_probes(app, service)
    document = cache(partial(description.document, app))

    @app.post("/v1/update_weights", openapi_extra=describe(UpdateWeightsBody, AnyObject))
    async def new_weights(request: fastapi.Request) -> Response:
        return await routes.update_weights(weights_dir, request)

    @app.get("/version")
    async def release_number() -> Response:
        return JSONResponse({"version": release})

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(document())

    return app
