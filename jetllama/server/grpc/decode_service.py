"""JetStream's gRPC service, with gRPC's standard health and reflection services beside it."""

import asyncio
import logging
from typing import Any

import grpc
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from jetllama import errors
from jetllama.api.params import SamplingParams
from jetllama.server import limits
from jetllama.server.calls import ID_HEADER, Call, call_id
from jetllama.server.grpc import protocol
from jetllama.server.grpc.dialect import JetStreamGrpc
from jetllama.server.grpc.lora_service import adapter_handler
from jetllama.server.service import Service

logger = logging.getLogger(__name__)
_DECODE_ROUTE = f"/{protocol.SERVICE}/Decode"
# gRPC turns newcomers away when it is full, so a silent connection must not keep its place long.
_HANDSHAKE_SECONDS = 5
_IDLE_SECONDS = 75


def _options(connections: int, calls: int, client_timeout: float) -> list[tuple[str, int]]:
    return [
        # With gRPC's default, a second server on the same port would quietly take half the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", limits.MAX_BODY_BYTES),
        ("grpc.max_allowed_incoming_connections", connections),
        ("grpc.max_concurrent_streams", calls),
        ("grpc.server_handshake_timeout_ms", int(1e3 * min(client_timeout, _HANDSHAKE_SECONDS))),
        ("grpc.max_connection_idle_ms", 1000 * _IDLE_SECONDS),
    ]


class GrpcApi:
    """A gRPC server, not yet started. Requests carry no sampling options, so all use `params`."""

    def __init__(
        self,
        service: Service,
        params: SamplingParams,
        *,
        connections: int,
        calls: int,
        client_timeout: float,
    ) -> None:
        """Each of `connections` may have `calls` open at once. Its client holds back any more."""
        self._service = service
        self._params = params
        self._client_timeout = client_timeout
        self._health = health.aio.HealthServicer()
        self.server = grpc.aio.server(options=_options(connections, calls, client_timeout))
        methods: dict[str, Any] = {
            # It takes one message. As a stream, we read that ourselves, and can stop waiting.
            "Decode": grpc.stream_stream_rpc_method_handler(
                self._decode, response_serializer=protocol.DecodeResponse.SerializeToString
            ),
            "HealthCheck": grpc.unary_unary_rpc_method_handler(
                self._health_check,
                response_serializer=protocol.HealthCheckResponse.SerializeToString,
            ),
        }
        self.server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(protocol.SERVICE, methods),
                adapter_handler(service),
            ]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        # Reflection describes what is in one pool, so the standard services join ours.
        for module in (health_pb2, reflection_pb2):
            protocol.POOL.Add(
                descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            )
        names = [
            protocol.SERVICE,
            protocol.ADAPTER_SERVICE,
            health.SERVICE_NAME,
            reflection.SERVICE_NAME,
        ]
        reflection.enable_server_reflection(names, self.server, protocol.POOL)

    async def report_health(self) -> None:
        """Tells the standard health service whether requests are being taken."""
        statuses = health_pb2.HealthCheckResponse
        status = statuses.SERVING if self._service.live else statuses.NOT_SERVING
        for name in (health.OVERALL_HEALTH, protocol.SERVICE):
            await self._health.set(name, status)

    async def _health_check(self, _: bytes, context: Any) -> Any:
        return protocol.HealthCheckResponse(is_live=self._service.live)

    async def _decode(self, _: Any, context: Any) -> None:
        metadata = dict(context.invocation_metadata())
        call = Call(call_id(metadata.get(ID_HEADER)))
        context.set_trailing_metadata([(ID_HEADER, call.id)])
        try:
            await self._answer(call, metadata, context)
        except errors.JetllamaError as error:
            call.error = error
        except (asyncio.CancelledError, grpc.aio.BaseError):
            call.client_left = True
            self._service.record(call, _DECODE_ROUTE, grpc.StatusCode.CANCELLED.name)
            return
        except Exception:
            logger.exception("Request %s failed", call.id)
            call.error = errors.JetllamaError("the server failed; see its log")
        if call.error is None:
            self._service.record(call, _DECODE_ROUTE, grpc.StatusCode.OK.name)
            return
        status, details = JetStreamGrpc.error_status(call.error)
        self._service.record(call, _DECODE_ROUTE, status.name)
        await context.abort(status, details)

    async def _answer(self, call: Call, metadata: dict[str, str], context: Any) -> None:
        service = self._service
        call.tenant = service.tenants.authenticate(JetStreamGrpc.api_key(metadata))
        data = await self._read(context)
        dialect = JetStreamGrpc(data, metadata, service.input_processor.tokenizer, self._params)
        with errors.spelling_params(dialect.spelling()):
            query = await service.in_thread_if_large(call.tenant.name, len(data), dialect.query)
            requests = await service.requests_for(query, len(data), call.tenant.name)
            async with service.stream(requests) as call.stream:
                # Only now, since a client may retry a refusal only if it has had no headers.
                await context.send_initial_metadata([(ID_HEADER, call.id)])
                async for deltas in call.stream:
                    await self._write(dialect.frames(deltas, call.stream.answers), context)

    async def _read(self, context: Any) -> bytes:
        try:
            async with asyncio.timeout(self._client_timeout):
                data = await context.read()
        except TimeoutError:
            raise errors.TooSlowError(f"no message came in {self._client_timeout:g} s") from None
        if not isinstance(data, bytes):
            raise errors.RequestError(
                f"the call has no message, or one over {limits.MAX_BODY_BYTES} bytes"
            )
        return data

    async def _write(self, response: Any, context: Any) -> None:
        seconds = limits.READ_TIMEOUT_FACTOR * self._client_timeout
        try:
            async with asyncio.timeout(seconds):
                await context.write(response)
        except TimeoutError:
            raise errors.TooSlowError(f"the reply was not read for {seconds:g} s") from None
