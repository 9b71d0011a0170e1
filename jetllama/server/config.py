"""What a user can set about serving. Each field is a flag."""

import os
from dataclasses import dataclass

from jetllama.engine.config import check_options, option
from jetllama.errors import ConfigError

MAX_BODY_BYTES = 4 << 20


@dataclass(frozen=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = option(9000, "For JetStream gRPC; 0 picks a free one.", least=0)
    http_port: int = option(
        8000, "For the OpenAI API; 0 picks a free one, -1 turns it off.", least=-1
    )
    orchestrator: str = option(
        "jetllama",
        "Whose scheduler runs. JetStream's serves gRPC only.",
        among=("jetllama", "jetstream"),
    )
    served_model_name: str | None = option(None, "If set, HTTP requests must name this model.")
    api_key: str | None = option(None, "Required as a bearer token. Default: $JETLLAMA_API_KEY.")
    tls_cert: str | None = option(None, "A PEM certificate chain, for both protocols.")
    tls_key: str | None = option(None, "Its PEM private key.")
    max_queue: int = option(256, "Answers that may wait, beyond --batch_size.", least=0)
    drain_seconds: float = option(120.0, "How long SIGTERM waits for accepted requests.", least=0.0)

    def __post_init__(self) -> None:
        check_options(self)
        if max(self.port, self.http_port) > 65535 or 0 < self.port == self.http_port:
            raise ConfigError("--port and --http_port must differ, and be at most 65535")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ConfigError("--tls_cert and --tls_key go together; give both")
        if self.key == "":
            raise ConfigError("the API key is empty; give one, or unset it to serve without")

    @property
    def key(self) -> str | None:
        return os.environ.get("JETLLAMA_API_KEY") if self.api_key is None else self.api_key
