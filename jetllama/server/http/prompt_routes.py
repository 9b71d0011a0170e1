"""The routes that take a prompt, to answer, tokenize or count it, and those of stored responses."""

import json
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import fastapi
from fastapi.responses import JSONResponse, Response

from jetllama.chat.conversation import Conversation
from jetllama.errors import JetllamaError, Param, UnsupportedError, spelling_params
from jetllama.server.dialects.anthropic.bodies import CountBody
from jetllama.server.dialects.anthropic.messages import AnthropicMessages
from jetllama.server.dialects.dialect import HttpDialect, ServedModel
from jetllama.server.dialects.response_store import ResponseStore
from jetllama.server.dialects.responses.responses import Responses
from jetllama.server.dialects.tokenize import DetokenizeBody, TokenizeBody
from jetllama.server.http.generation import GenerationResponse, refusal, to_json
from jetllama.server.http.incoming import authenticate, read_body
from jetllama.server.http.middleware import call_of
from jetllama.server.http.model_routes import ModelRoutes
from jetllama.server.service import Service
from jetllama.server.tenants import Tenant

Handler = Callable[[fastapi.Request], Awaitable[Response]]
_Countable = tuple[str | None, Conversation]  # A body's model, and what it says.


class PromptRoutes:
    def __init__(self, service: Service, served: ServedModel, models: ModelRoutes) -> None:
        self._service = service
        self._models = models
        self._served_to: dict[Tenant, ServedModel] = defaultdict(
            lambda: replace(served, responses=ResponseStore(len(service.tenants)))
        )

    def route_for(self, kind: type[HttpDialect]) -> Handler:
        """The route that generates in a dialect, and refuses in it too."""

        async def generate(request: fastapi.Request) -> Response:
            try:
                return await self._generate(kind, request)
            except JetllamaError as error:
                return refusal(call_of(request.scope), error, kind.error_body(error))

        return generate

    async def _generate(self, kind: type[HttpDialect], request: fastapi.Request) -> Response:
        service = self._service
        tenant = authenticate(service, request, kind)
        served = self._served_to[tenant]
        data = await read_body(service, request)
        dialect, query = await service.in_thread(
            tenant.name, len(data), partial(kind.read, data, served)
        )
        if query.lora is None:  # The engine checks an adapter's name.
            await self._models.check_name(tenant, dialect.model)
        return GenerationResponse(service, dialect, query, len(data))

    async def tokenize(self, request: fastapi.Request) -> Response:
        return await self._use_tokenizer(TokenizeBody, request)

    async def detokenize(self, request: fastapi.Request) -> Response:
        return await self._use_tokenizer(DetokenizeBody, request)

    async def _use_tokenizer(
        self, kind: type[TokenizeBody | DetokenizeBody], request: fastapi.Request
    ) -> Response:
        service = self._service
        tenant = authenticate(service, request)
        data = await read_body(service, request)
        body = await service.in_thread_if_large(tenant.name, len(data), lambda: kind.parse(data))
        await self._models.check_name(tenant, body.model)
        reply = await service.in_thread(
            tenant.name,
            len(data),
            lambda: to_json(body.reply(service.input_processor, tenant.name), len(data)),
        )
        return Response(reply, media_type="application/json")

    async def count_tokens(self, request: fastapi.Request) -> Response:
        def read(data: bytes) -> _Countable:
            body = CountBody.parse(data)
            return body.model, body.conversation()

        try:
            tenant = authenticate(self._service, request, AnthropicMessages)
            return JSONResponse({"input_tokens": await self._count(tenant, request, read)})
        except JetllamaError as error:
            return refusal(call_of(request.scope), error, AnthropicMessages.error_body(error))

    async def input_tokens(self, request: fastapi.Request) -> Response:
        tenant = authenticate(self._service, request)
        served = self._served_to[tenant]

        def read(data: bytes) -> _Countable:
            dialect = Responses(data, served)
            return dialect.model, dialect.conversation()

        with spelling_params(Responses.SPELLING):
            tokens = await self._count(tenant, request, read)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": tokens})

    async def _count(
        self, tenant: Tenant, request: fastapi.Request, read: Callable[[bytes], _Countable]
    ) -> int:
        """The tokens in the prompt that a body would make."""
        service = self._service
        data = await read_body(service, request)
        model, conversation = await service.in_thread(tenant.name, len(data), partial(read, data))
        await self._models.check_name(tenant, model)
        encode = partial(service.input_processor.encode_chat, conversation, tenant.name)
        return len(await service.in_thread(tenant.name, len(data), encode))

    async def stored_response(self, request: fastapi.Request, response_id: str) -> Response:
        tenant = authenticate(self._service, request)
        if request.query_params.get("stream") == "true":
            raise UnsupportedError(Param("stream"), "is not supported for a stored response")
        store = self._served_to[tenant].responses
        reply = await self._service.in_thread(
            tenant.name, 0, lambda: json.dumps(store.response(response_id))
        )
        return Response(reply, media_type="application/json")

    async def delete_response(self, request: fastapi.Request, response_id: str) -> Response:
        self._served_to[authenticate(self._service, request)].responses.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})
