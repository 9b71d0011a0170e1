"""The routes that describe the model and its adapters, and the check of a request's `model`."""

import time

import fastapi
from fastapi.responses import JSONResponse, Response

from jetllama.errors import Param, UnknownModelError
from jetllama.server.dialects.anthropic.messages import AnthropicMessages
from jetllama.server.dialects.dialect import Json, ServedModel
from jetllama.server.http.incoming import authenticate
from jetllama.server.service import Service
from jetllama.server.tenants import Tenant


class ModelRoutes:
    def __init__(self, service: Service, served: ServedModel, only_that_model: bool) -> None:
        self._service = service
        self._served = served
        self._only_that_model = only_that_model
        self._created = int(time.time())

    async def models(self, request: fastapi.Request) -> Response:
        return JSONResponse({"object": "list", "data": await self._cards(self._tenant(request))})

    async def one_model(self, request: fastapi.Request, name: str) -> Response:
        return JSONResponse(await self._card(self._tenant(request), name))

    async def tokenizer_info(self, request: fastapi.Request) -> Response:
        authenticate(self._service, request)
        tokenizer = self._served.tokenizer
        names = {"bos_token": tokenizer.bos_token or None, "eos_token": tokenizer.eos_token or None}
        return JSONResponse(
            {**tokenizer.other_tokens, **names, "chat_template": tokenizer.chat_template}
        )

    async def check_name(self, tenant: Tenant, name: str | None) -> None:
        """Refuses a model that is not served, unless this server answers to any name."""
        is_strict = self._only_that_model or self._served.has_adapters
        if is_strict and name is not None and name not in self._served.names:
            await self._card(tenant, name)

    def _tenant(self, request: fastapi.Request) -> Tenant:
        """Anthropic's clients list models at the same path, with their own header for the key."""
        if "anthropic-version" in request.headers:
            return authenticate(self._service, request, AnthropicMessages)
        return authenticate(self._service, request)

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

    async def _card(self, tenant: Tenant, name: str) -> Json:
        cards = {card["id"]: card for card in await self._cards(tenant)}
        if name not in cards:
            others = ", or an adapter from /v1/models" if self._served.has_adapters else ""
            raise UnknownModelError(
                Param("model"),
                f"{name!r:.80} is not served here; use {self._served.name!r}{others}",
            )
        return cards[name]
