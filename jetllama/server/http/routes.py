"""The HTTP application: the table of its routes, with health and metrics."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import fastapi
import prometheus_client
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from jetllama import errors
from jetllama.server.access import LOCAL_ONLY, AccessPolicy
from jetllama.server.calls import ID_HEADER
from jetllama.server.dialects.anthropic.bodies import CountBody
from jetllama.server.dialects.bodies import AnyObject, Body
from jetllama.server.dialects.dialect import ServedModel
from jetllama.server.dialects.openai.envelope import OpenAIDialect, error_json
from jetllama.server.dialects.registry import HTTP_DIALECTS
from jetllama.server.dialects.responses.bodies import ResponsesBody
from jetllama.server.dialects.tokenize import (
    DetokenizeBody,
    DetokenizeReply,
    TokenizeBody,
    TokenizeReply,
)
from jetllama.server.http import playground
from jetllama.server.http.admin_routes import (
    AdminRoutes,
    LoadAdapterBody,
    UnloadAdapterBody,
    UpdateWeightsBody,
)
from jetllama.server.http.generation import refusal
from jetllama.server.http.middleware import RecordCalls, call_of
from jetllama.server.http.model_routes import ModelRoutes
from jetllama.server.http.openapi import Description
from jetllama.server.http.prompt_routes import Handler, PromptRoutes
from jetllama.server.service import Service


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
    models = ModelRoutes(service, served, only_that_model)
    prompts = PromptRoutes(service, served, models)
    admin = AdminRoutes(service, weights_dir)
    release = version("jetllama")
    description = Description(release)

    def post(
        path: str,
        handler: Handler,
        body: type[Body],
        reply: type[Body] = AnyObject,
        streams: bool = False,
    ) -> None:
        app.post(path, openapi_extra=description.operation(body, reply, streams=streams))(handler)

    for path, kind in HTTP_DIALECTS.items():
        post(path, prompts.route_for(kind), kind.request_type, kind.reply_type, kind.streams)
    post("/v1/messages/count_tokens", prompts.count_tokens, CountBody)
    post("/v1/responses/input_tokens", prompts.input_tokens, ResponsesBody)
    app.get("/v1/responses/{response_id}")(prompts.stored_response)
    app.delete("/v1/responses/{response_id}")(prompts.delete_response)
    app.get("/v1/models")(models.models)
    app.get("/v1/models/{name:path}")(models.one_model)
    post("/v1/load_lora_adapter", admin.load_adapter, LoadAdapterBody)
    post("/v1/unload_lora_adapter", admin.unload_adapter, UnloadAdapterBody)
    post("/tokenize", prompts.tokenize, TokenizeBody, TokenizeReply)
    post("/detokenize", prompts.detokenize, DetokenizeBody, DetokenizeReply)
    app.get("/tokenizer_info")(models.tokenizer_info)
    app.get("/")(playground.page)
    app.get("/playground/{name:path}", include_in_schema=False)(playground.asset)
    _add_probes(app, service)
    post("/v1/update_weights", admin.update_weights, UpdateWeightsBody)
    document = cache(partial(description.document, app))

    @app.get("/version")
    async def release_number() -> Response:
        return JSONResponse({"version": release})

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return JSONResponse(document())

    return app
