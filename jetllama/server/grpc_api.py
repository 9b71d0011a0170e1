"""JetStream's gRPC service, with gRPC's standard health and reflection services beside it."""

from dataclasses import replace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from jetllama import errors
from jetllama.scheduler.params import SamplingParams
from jetllama.scheduler.request import Delta, Request
from jetllama.server import protocol
from jetllama.server.config import MAX_BODY_BYTES
from jetllama.server.service import Service

_CODES = {
    errors.JetllamaError: grpc.StatusCode.INTERNAL,
    errors.UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}


def _response(deltas: list[tuple[Request, Delta]], answers: int, with_text: bool) -> Any:
    """Clients index `samples` by answer, so every message has them all."""
    response = protocol.DecodeResponse()
    samples = [response.stream_content.samples.add() for _ in range(answers)]
    for _, delta in deltas:
        # JetStream leaves the stop token out.
        ids = delta.token_ids[:-1] if delta.finish_reason == "stop" else delta.token_ids
        samples[delta.answer].token_ids.extend(ids)
        if with_text:
            samples[delta.answer].text += delta.text
    return response


class GrpcApi:
    """Requests carry no sampling options, so all use `params`. Their text is raw."""

    def __init__(self, service: Service, params: SamplingParams) -> None:
        self._service, self._params = service, params
        self._health = health.aio.HealthServicer()
        # With gRPC's default, a second server on the same port would quietly take half the calls.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
        self.server = grpc.aio.server(options=options)
        methods: dict[str, Any] = {
            "Decode": grpc.unary_stream_rpc_method_handler(
                self._decode,
                protocol.DecodeRequest.FromString,
                protocol.DecodeResponse.SerializeToString,
            ),
            "HealthCheck": grpc.unary_unary_rpc_method_handler(
                self._health_check,
                protocol.HealthCheckRequest.FromString,
                protocol.HealthCheckResponse.SerializeToString,
            ),
        }
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(protocol.SERVICE, methods)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        for module in (health_pb2, reflection_pb2):
            protocol.POOL.Add(
                descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            )
        names = [protocol.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server, protocol.POOL)

    async def report_health(self) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", protocol.SERVICE):
            await self._health.set(
                name, status.SERVING if self._service.live else status.NOT_SERVING
            )

    async def _health_check(self, message: Any, context: Any) -> Any:
        return protocol.HealthCheckResponse(is_live=self._service.live)

    def _request(self, message: Any) -> Request:
        for name in ("session_cache", "lora_adapter_id"):
            if getattr(message, name):
                raise errors.UnsupportedError(f"`{name}` is not supported")
        intake = self._service.intake
        params = replace(self._params, max_tokens=message.max_tokens, n=message.num_samples or 1)
        if message.HasField("text_content"):
            return intake.request(message.text_content.text, params)
        ids = list(message.token_content.token_ids)
        if ids and not message.has_bos:
            ids = intake.tokenizer.with_bos(ids)
        return intake.request(ids, params)

    async def _decode(self, message: Any, context: Any) -> None:
        service, metadata = self._service, dict(context.invocation_metadata())
        if not service.authorized(metadata.get("authorization", "")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send `authorization: Bearer KEY`")
        wants_text = message.HasField("text_content")
        try:
            request = await service.prepare(message.ByteSize(), lambda: self._request(message))
            with service.stream([request]) as stream:
                async for deltas in stream:
                    await context.write(_response(deltas, request.params.n, wants_text))
        except errors.JetllamaError as error:
            await context.abort(errors.by_class(_CODES, error), str(error))
