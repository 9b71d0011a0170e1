"""JetStream's gRPC service for LoRA adapters. Its clients expect a failure inside an OK reply."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from jetllama import errors
from jetllama.server.calls import ID_HEADER, Call, call_id
from jetllama.server.grpc import protocol
from jetllama.server.grpc.dialect import JetStreamGrpc
from jetllama.server.served_loras import ServedLoras
from jetllama.server.service import Service
from jetllama.server.tenants import Tenant

_SPELLING = {"lora": "adapter_id", "lora_path": "adapter_path"}
Method = Callable[[ServedLoras, Tenant, Any, Any], Awaitable[None]]  # It fills in the response.


async def _list(adapters: ServedLoras, tenant: Tenant, _: Any, response: Any) -> None:
    for each in await adapters.describe(tenant):
        response.adapter_infos.add(
            adapter_id=each.name,
            status="loaded_hbm" if each.on_device else "loaded_cpu",
            loading_cost=0 if each.on_device else 1,
            size_hbm=each.size if each.on_device else 0,
            size_cpu=each.size,
            last_accessed=each.used_at,
        )


async def _load(adapters: ServedLoras, tenant: Tenant, request: Any, _: Any) -> None:
    await adapters.load(tenant, request.adapter_id, request.adapter_path)


async def _unload(adapters: ServedLoras, tenant: Tenant, request: Any, _: Any) -> None:
    await adapters.unload(tenant, request.adapter_id)


_METHODS: dict[str, Method] = {
    "models": _list,
    "load_lora_adapter": _load,
    "unload_lora_adapter": _unload,
}


async def _answer(service: Service, method: str, data: bytes, context: Any) -> bytes:
    metadata = dict(context.invocation_metadata())
    call = Call(call_id(metadata.get(ID_HEADER)))
    route = f"/{protocol.ADAPTER_SERVICE}/{method}"
    try:
        call.tenant = service.tenants.authenticate(JetStreamGrpc.api_key(metadata))
    except errors.AuthenticationError as error:
        call.error = error
        status, details = JetStreamGrpc.error_status(call.error)
        service.record(call, route, status.name)
        await context.abort(status, details)
    request_type, response_type = protocol.adapter_call(method)
    response = response_type(success=True)
    try:
        with errors.spelling_params(_SPELLING):
            message = request_type.FromString(data)
            await _METHODS[method](service.adapters, call.tenant, message, response)
    except DecodeError:
        call.error = errors.RequestError(f"the message is not a valid {request_type.__name__}")
    except errors.JetllamaError as error:
        call.error = error
    if call.error:
        response = response_type(success=False, error_message=str(call.error))
    service.record(call, route, grpc.StatusCode.OK.name)
    return bytes(response.SerializeToString())


def adapter_handler(service: Service) -> grpc.GenericRpcHandler:
    methods: dict[str, Any] = {
        method: grpc.unary_unary_rpc_method_handler(partial(_answer, service, method))
        for method in _METHODS
    }
    return grpc.method_handlers_generic_handler(protocol.ADAPTER_SERVICE, methods)
