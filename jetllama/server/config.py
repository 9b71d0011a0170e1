"""What a user can set about serving. Each field is a flag."""

import os
import re
from dataclasses import dataclass, fields

from jetllama.engine.config import DEFAULT_CHECKPOINT, EngineConfig
from jetllama.errors import ConfigError
from jetllama.options import check_options, option

_HIGHEST_PORT = 65535


@dataclass(frozen=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = option(9000, "For JetStream gRPC; 0 picks a free one.", least=0)
    http_port: int = option(
        8000, "For the OpenAI API; 0 picks a free one, -1 turns it off.", least=-1
    )
    orchestrator: str = option(
        "jetllama",
        "Whose scheduler runs. JetStream's serves gRPC, and over HTTP only metrics and health.",
        among=("jetllama", "jetstream"),
    )
    served_model_name: str | None = option(None, "If set, HTTP requests must name this model.")
    api_key: str | None = option(None, "Required as a bearer token. Default: $JETLLAMA_API_KEY.")
    tls_cert: str | None = option(None, "A PEM certificate chain, for both protocols.")
    tls_key: str | None = option(None, "Its PEM private key.")
    max_queue: int = option(256, "Answers that may wait, beyond --batch_size.", least=0)
    drain_seconds: float = option(120.0, "How long SIGTERM waits for accepted requests.", least=0.0)
    coordinator_address: str | None = option(
        None, "Process 0's host:port, for a model on several hosts."
    )
    num_processes: int | None = option(None, "How many hosts there are.", least=1)
    process_id: int | None = option(
        None,
        "Which this is, from 0; on a TPU slice, its worker number. Only process 0 serves.",
        least=0,
    )
    prefill_devices: int | None = option(
        None, "Devices that only prefill. For --orchestrator=jetstream.", least=1
    )
    generate_devices: int | None = option(None, "Devices that only generate.", least=1)
    max_connections: int = option(4096, "The most that may be open on each port.", least=1)
    client_timeout: float = option(
        30.0, "Seconds to send a request. A reader may pause ten times as long.", 0.1, 86400
    )
    cors_origins: str | None = option(
        None, "Web origins that may call the HTTP API, separated by commas; * for any."
    )

    generation_config: bool = option(
        False, "Take the sampling defaults from the checkpoint's generation_config.json."
    )

    def __post_init__(self) -> None:
        check_options(self)
        if max(self.port, self.http_port) > _HIGHEST_PORT or 0 < self.port == self.http_port:
            raise ConfigError(f"--port and --http_port must differ, and be at most {_HIGHEST_PORT}")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ConfigError("--tls_cert and --tls_key go together; give both")
        if bool(self.prefill_devices) != bool(self.generate_devices) or (
            self.prefill_devices and self.orchestrator != "jetstream"
        ):
            raise ConfigError(
                "--prefill_devices and --generate_devices go together, with --orchestrator=jetstream"
            )
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise ConfigError(f"--process_id runs from 0 to {self.num_processes - 1}")
        if self.coordinator_address is not None and not re.fullmatch(
            r"\S+:\d{1,5}", self.coordinator_address
        ):
            raise ConfigError("--coordinator_address must be host:port")
        if (self.coordinator_address or self.num_processes) and self.orchestrator != "jetllama":
            raise ConfigError("several hosts need --orchestrator=jetllama")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ConfigError(
                    f"--cors_origins has {origin!r}; write each as https://example.com, or use *"
                )
        if self.key == "":
            raise ConfigError("the API key is empty; give one, or unset it to serve without")

    @property
    def key(self) -> str | None:
        """The API key, from the flag or else the environment."""
        return os.environ.get("JETLLAMA_API_KEY") if self.api_key is None else self.api_key

    @property
    def origins(self) -> list[str]:
        """Those of `cors_origins`, as a browser would send them."""
        listed = (each.strip().rstrip("/").lower() for each in (self.cors_origins or "").split(","))
        return [origin for origin in listed if origin]

    def model_name(self, engine: EngineConfig) -> str:
        """The name that replies and `/v1/models` give the model."""
        if engine.random_weights:
            return self.served_model_name or "-".join(
                filter(None, ["random", engine.model, engine.size])
            )
        return self.served_model_name or engine.checkpoint_path or DEFAULT_CHECKPOINT

    def refuse_all_but(self, *names: str, because: str) -> None:
        """Refuses any other option that is set, since it would be ignored."""
        for entry in fields(self):
            if entry.name not in names and getattr(self, entry.name) != entry.default:
                raise ConfigError(f"{entry.name} has no effect {because}; remove it")
