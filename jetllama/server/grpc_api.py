"""JetStream's gRPC service, with gRPC's standard health and reflection services beside it."""

from typing import Any

import grpc
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from jetllama import errors
from jetllama.scheduler.params import SamplingParams
from jetllama.server import protocol
from jetllama.server.config import MAX_BODY_BYTES
from jetllama.server.dialects.jetstream_grpc import JetStreamGrpc
from jetllama.server.service import Service


class GrpcApi:
    """A gRPC server, not yet started. Requests carry no sampling options, so all use `params`."""

    def __init__(self, service: Service, params: SamplingParams) -> None:
        self._service = service
        self._params = params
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
        # Reflection describes what is in one pool, so the standard services join ours.
        for module in (health_pb2, reflection_pb2):
            protocol.POOL.Add(
                descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            )
        names = [protocol.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server, protocol.POOL)

    async def report_health(self) -> None:
        """Tells the standard health service whether requests are being taken."""
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if self._service.live else statuses.NOT_SERVING
        for name in (health.OVERALL_HEALTH, protocol.SERVICE):
            await self._health.set(name, status)

    async def _health_check(self, message: Any, context: Any) -> Any:
        return protocol.HealthCheckResponse(is_live=self._service.live)

    async def _decode(self, message: Any, context: Any) -> None:
        dialect = JetStreamGrpc(message, self._service.intake.tokenizer, self._params)
        try:
            with dialect.spelling_fields():
                await self._generate(dialect, message.ByteSize(), context)
        except errors.JetllamaError as error:
            await context.abort(*dialect.error_status(error))

    async def _generate(self, dialect: JetStreamGrpc, size: int, context: Any) -> None:
        service = self._service
        if not service.authorized(dialect.api_key(dict(context.invocation_metadata()))):
            raise errors.AuthenticationError("send `authorization: Bearer KEY`")
        query = await service.prepare(size, dialect.query)
        answers = await service.admit(query, size)
        with service.stream(answers.requests) as stream:
            async for deltas in stream:
                await context.write(dialect.frames(answers.read(deltas), answers))
