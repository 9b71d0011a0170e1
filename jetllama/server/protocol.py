"""JetStream's gRPC messages, and a client for them.

They live in a private descriptor pool: in the default one they would clash with JetStream's own.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

SERVICE = "jetstream_proto.Orchestrator"
POOL = descriptor_pool.DescriptorPool()
POOL.Add(
    text_format.Parse(
        (files("jetllama.server") / "jetstream.textproto").read_text(),
        descriptor_pb2.FileDescriptorProto(),
    )
)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"jetstream_proto.{name}"))


DecodeRequest = _message("DecodeRequest")
DecodeResponse = _message("DecodeResponse")
HealthCheckRequest = _message("HealthCheckRequest")
HealthCheckResponse = _message("HealthCheckResponse")


class Stub:
    """A client of the service, over a `grpc` or `grpc.aio` channel."""

    def __init__(self, channel: Any) -> None:
        self.decode = channel.unary_stream(
            f"/{SERVICE}/Decode", DecodeRequest.SerializeToString, DecodeResponse.FromString
        )
        self.health_check = channel.unary_unary(
            f"/{SERVICE}/HealthCheck",
            HealthCheckRequest.SerializeToString,
            HealthCheckResponse.FromString,
        )
