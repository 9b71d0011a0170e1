"""What a user can set about serving. Each field is a flag."""

import os
import re
from dataclasses import dataclass, fields

from jetllama.api.config import DEFAULT_CHECKPOINT, EngineConfig
from jetllama.errors import ConfigError
from jetllama.server.access import AccessPolicy
from jetllama.server.tenants import Tenants, read_keys_file, unnamed_keys
from jetllama.util.options import check_options, option

_HIGHEST_PORT = 65535


def _listed(text: str | None) -> list[str]:
    return [each.strip().lower() for each in (text or "").split(",") if each.strip()]


@dataclass(frozen=True)
class ServerConfig:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for all, which needs a key.")
    port: int = option(
        9000,
        "For JetStream gRPC; 0 picks a free one. In a command line that could be vLLM's, it is for HTTP.",
        least=0,
    )
    http_port: int = option(
        8000, "For the HTTP APIs and the playground; 0 picks a free one, -1 turns it off.", least=-1
    )
    orchestrator: str = option(
        "jetllama",
        "Whose scheduler runs. JetStream's serves gRPC, and over HTTP only metrics and health.",
        among=("jetllama", "jetstream"),
    )
    served_model_name: list[str] | None = option(
        None, "If set, HTTP requests must name this model. Repeat it for other names."
    )
    api_key: list[str] | None = option(
        None, "Required as a bearer token. Repeat it for more tenants. Default: $JETLLAMA_API_KEY."
    )
    tls_cert: str | None = option(None, "A PEM certificate chain, for both protocols.")
    tls_key: str | None = option(None, "Its PEM private key.")
    max_queue: int = option(
        1024, "Answers that may wait, beyond --batch_size, for each key.", least=0
    )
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
    generation_config: bool | None = option(
        None, "Whether the checkpoint's sampling defaults apply. Default: to HTTP, and not to gRPC."
    )
    api_keys_file: str | None = option(None, "A YAML file of tenants' names and keys.")
    allow_anonymous: bool = option(False, "Serve other machines, even with no key.")
    allowed_hosts: str | None = option(
        None, "Host names of a server that has no key, separated by commas; * for any."
    )
    weights_dir: str | None = option(
        None, "A key with the `weights` permission may load new weights from under this folder."
    )

    def __post_init__(self) -> None:
        for name in ("api_key", "served_model_name"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, [getattr(self, name)])
        check_options(self)
        for name in ("host", "tls_cert", "tls_key", "api_keys_file"):
            if getattr(self, name) == "":
                raise ConfigError(f"--{name} is empty; give it a value, or leave it out")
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
        if self.weights_dir and self.orchestrator != "jetllama":
            raise ConfigError("--weights_dir needs --orchestrator=jetllama")
        for origin in self.origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise ConfigError(
                    f"--cors_origins has {origin!r}; write each as https://example.com, or use *"
                )
        for name in _listed(self.allowed_hosts):
            if not re.fullmatch(r"[\w*.-]+", name):
                raise ConfigError(
                    f"--allowed_hosts has {name!r}; write each as example.com, with no scheme or port"
                )

    def tenants(self) -> Tenants:
        """Those of the flags, or else the environment's key."""
        keys = unnamed_keys(self.api_key or ())
        if self.api_keys_file:
            keys += read_keys_file(self.api_keys_file)
        if not keys and "JETLLAMA_API_KEY" in os.environ:
            keys = unnamed_keys([os.environ["JETLLAMA_API_KEY"]])
        if not keys and os.environ.get("VLLM_API_KEY"):  # Whoever set it expects a locked server.
            keys = unnamed_keys([os.environ["VLLM_API_KEY"]])
        return Tenants(keys)

    @property
    def access(self) -> AccessPolicy:
        hosts = [self.host.lower(), *_listed(self.allowed_hosts)]
        return AccessPolicy(self.origins, hosts, remote=self.allow_anonymous)

    @property
    def origins(self) -> list[str]:
        """Those of `cors_origins`, as a browser would send them."""
        return [origin.rstrip("/") for origin in _listed(self.cors_origins)]

    def model_names(self, engine: EngineConfig) -> list[str]:
        """The names that requests may give the model. Replies have the first."""
        if names := list(dict.fromkeys(filter(None, self.served_model_name or ()))):
            return names
        if engine.random_weights:
            return ["-".join(filter(None, ["random", engine.model, engine.size]))]
        return [engine.checkpoint_path or DEFAULT_CHECKPOINT]

    def model_name(self, engine: EngineConfig) -> str:
        return self.model_names(engine)[0]

    def refuse_all_but(self, *names: str, because: str) -> None:
        """Refuses any other option that is set, since it would be ignored."""
        for entry in fields(self):
            if entry.name not in names and getattr(self, entry.name) != entry.default:
                raise ConfigError(f"{entry.name} has no effect {because}; remove it")
