"""JetStream's gRPC messages, and a client for them.

They live in a private descriptor pool: in the default one they would clash with JetStream's own.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

SERVICE = "jetstream_proto.Orchestrator"
ADAPTER_SERVICE = "v1"
POOL = descriptor_pool.DescriptorPool()
for _file in ("jetstream.textproto", "jetstream_adapters.textproto"):
    _text = (files("jetllama.server.grpc") / _file).read_text()
    POOL.Add(text_format.Parse(_text, descriptor_pb2.FileDescriptorProto()))


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


DecodeRequest = _message("jetstream_proto.DecodeRequest")
DecodeResponse = _message("jetstream_proto.DecodeResponse")
HealthCheckRequest = _message("jetstream_proto.HealthCheckRequest")
HealthCheckResponse = _message("jetstream_proto.HealthCheckResponse")


def adapter_call(method: str) -> tuple[Any, Any]:
    """The request and response types of one of the adapter service's methods."""
    found = POOL.FindServiceByName(ADAPTER_SERVICE).methods_by_name[method]
    return _message(found.input_type.full_name), _message(found.output_type.full_name)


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
