"""Replicas of the OpenAI API on Ray Serve: `serve run jetllama.server.ray_serve:build KEY=VALUE...`."""

import gc
import logging
from typing import Any

from ray import serve

from jetllama.api.config import EngineConfig
from jetllama.errors import ConfigError, UnavailableError
from jetllama.server.config import ServerConfig
from jetllama.server.served_loras import ServedLoras, check_adapter_flags
from jetllama.util.options import as_arguments, parse_flags


@serve.ingress()
class Replica:
    """One copy of the model, behind the HTTP application."""

    def __init__(self, engine: EngineConfig, config: ServerConfig) -> None:
        # Only replicas import JAX, so that nothing else claims their accelerators.
        from jetllama.runtime.startup import start_engine
        from jetllama.server.metrics import Metrics
        from jetllama.server.service import Service
        from jetllama.server.settings import Settings

        logging.getLogger("jetllama").setLevel(logging.INFO)
        self._client = start_engine(engine, max_queue=config.max_queue)
        self._client.warm_up()
        name = config.model_name(engine)
        adapters = ServedLoras(self._client, engine, config.model_names(engine))
        self._service = Service(
            self._client, Metrics(self._client, name), config.tenants(), adapters
        )
        settings = Settings(engine, config, self._service.tenants, sampling={})
        self._defaults = settings.http_defaults(self._client.input_processor.tokenizer)
        self._engine = engine
        self._config = config
        gc.freeze()  # Or each full collection would walk all of JAX, and stall every stream.

    def __serve_build_asgi_app__(self) -> Any:
        from jetllama.server.http.routes import build_app

        return build_app(
            self._service,
            self._config.model_name(self._engine),
            only_that_model=self._config.served_model_name is not None,
            other_names=self._config.model_names(self._engine)[1:],
            defaults=self._defaults,
            access=self._config.access,
        )

    async def check_health(self) -> None:
        if not self._client.live:
            raise UnavailableError("the engine has stopped")
        if self._client.stats().stalled_replicas:
            raise UnavailableError("the engine has stalled")

    def __del__(self) -> None:
        if hasattr(self, "_client"):
            self._client.close()


def build(args: dict[str, Any]) -> Any:
    """Builds the application from `jetllama serve`'s flags and `num_replicas`.

    Serve's other settings go in its own config file.
    """
    flags = dict(args)
    replicas = flags.pop("num_replicas", 1)
    groups = (EngineConfig, ServerConfig)
    engine, config = parse_flags(groups, as_arguments(groups, flags))
    if engine.lora_dir:
        raise ConfigError(
            "lora_dir cannot be used on Ray Serve, where a load would reach one replica"
        )
    check_adapter_flags(engine, config.model_names(engine))
    config.refuse_all_but(
        "served_model_name",
        "api_key",
        "api_keys_file",
        "allow_anonymous",
        "allowed_hosts",
        "generation_config",
        "max_queue",
        "drain_seconds",
        "cors_origins",
        because="on Ray Serve",
    )
    for_each_tenant = (engine.batch_size + config.max_queue) * engine.data_parallel
    deployment = serve.deployment(
        Replica,
        name="jetllama",
        num_replicas=replicas if replicas == "auto" else int(replicas),
        max_ongoing_requests=for_each_tenant * max(len(config.tenants()), 1),
        max_queued_requests=max(config.max_queue, 1),
        health_check_period_s=5,
        graceful_shutdown_timeout_s=config.drain_seconds,
    )
    return deployment.bind(engine, config)
