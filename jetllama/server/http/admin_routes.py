"""The routes that change what is served: its adapters and its weights. Each needs a permission."""

import fastapi
from fastapi.responses import JSONResponse, Response

from jetllama.errors import spelling_params
from jetllama.server import weight_updates
from jetllama.server.dialects.bodies import Body
from jetllama.server.http.incoming import authenticate, read_body
from jetllama.server.service import Service

_LORA_SPELLING = {"lora": "lora_name"}


class LoadAdapterBody(Body):
    lora_name: str
    lora_path: str


class UnloadAdapterBody(Body):
    lora_name: str
    lora_int_id: int | None = None  # vLLM takes this, and goes by the name.


class UpdateWeightsBody(Body):
    path: str


class AdminRoutes:
    def __init__(self, service: Service, weights_dir: str | None) -> None:
        self._service = service
        self._weights_dir = weights_dir

    async def load_adapter(self, request: fastapi.Request) -> Response:
        tenant = authenticate(self._service, request)
        body = LoadAdapterBody.parse(await read_body(self._service, request))
        with spelling_params(_LORA_SPELLING):
            await self._service.adapters.load(tenant, body.lora_name, body.lora_path)
        return JSONResponse({"id": body.lora_name, "loaded": True})

    async def unload_adapter(self, request: fastapi.Request) -> Response:
        tenant = authenticate(self._service, request)
        body = UnloadAdapterBody.parse(await read_body(self._service, request))
        with spelling_params(_LORA_SPELLING):
            await self._service.adapters.unload(tenant, body.lora_name)
        return JSONResponse({"id": body.lora_name, "loaded": False})

    async def update_weights(self, request: fastapi.Request) -> Response:
        tenant = authenticate(self._service, request)
        body = UpdateWeightsBody.parse(await read_body(self._service, request))
        version = await weight_updates.update_weights(
            self._service.client, self._weights_dir, tenant, body.path
        )
        return JSONResponse({"weight_version": version})
