"""The life of the ports: open, serve, and drain when asked to stop."""

import asyncio
import logging
import time
from collections.abc import Callable

from jetllama.server import limits, network
from jetllama.server.grpc.decode_service import GrpcApi
from jetllama.server.http.routes import build_app, build_probes
from jetllama.server.http.server import GRACE_SECONDS, HttpServer
from jetllama.server.service import Service
from jetllama.server.settings import Settings
from jetllama.util import termination

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.05
_DRAIN_POLL_SECONDS = 0.02
_SPARE_CALLS = 1024  # On one gRPC connection, past a full queue, so that they are told it is full.

Stops = Callable[[], int]  # How many signals have come. One starts the drain, and two cut it short.


async def _drain(service: Service, seconds: float, stops: Stops) -> None:
    """Waits up to `seconds` for open requests to finish."""
    logger.info("Draining %d open request(s)", len(service.open_streams))
    deadline = time.monotonic() + seconds
    while service.open_streams and service.client.live:
        if stops() > 1 or time.monotonic() > deadline:
            return
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


def _connections(settings: Settings, ports: network.Ports) -> int:
    return limits.connections_per_port(settings.server.max_connections, 2 if ports.http else 1)


def http_server(service: Service, settings: Settings, ports: network.Ports) -> HttpServer | None:
    """It is not yet listening, so it can be built while the engine warms up."""
    if not ports.http:
        return None
    config = settings.server
    service.connections = _connections(settings, ports)
    if config.orchestrator == "jetstream":
        app = build_probes(service, config.access)
    else:
        app = build_app(
            service,
            settings.model_name,
            only_that_model=config.served_model_name is not None,
            other_names=config.model_names(settings.engine)[1:],
            defaults=settings.http_defaults(service.input_processor.tokenizer),
            access=config.access,
            weights_dir=config.weights_dir,
        )
    return HttpServer(
        app,
        ports.tls,
        service.metrics,
        connections=service.connections,
        client_timeout=config.client_timeout,
    )


def _grpc_api(service: Service, settings: Settings, connections: int) -> GrpcApi:
    each = settings.engine.batch_size + settings.server.max_queue
    accepted = each * max(len(settings.tenants), 1)
    return GrpcApi(
        service,
        settings.grpc_params(service.input_processor.tokenizer),
        connections=connections,
        calls=min(accepted * settings.engine.data_parallel + _SPARE_CALLS, 2**31 - 1),
        client_timeout=settings.server.client_timeout,
    )


async def listen(
    service: Service,
    settings: Settings,
    ports: network.Ports,
    http: HttpServer | None,
    stops: Stops,
    launched_at: float,
    stalled: Callable[[], bool] = lambda: False,
) -> int:
    """Serves until a signal comes or the engine dies, and returns the exit status."""
    config = settings.server
    connections = int(service.connections) if http else _connections(settings, ports)
    api = _grpc_api(service, settings, connections)
    addresses = f"JetStream gRPC on {ports.hand_to_grpc(api.server)}"
    async with asyncio.TaskGroup() as tasks:
        if http and ports.http:
            offered = "metrics" if config.orchestrator == "jetstream" else "OpenAI API"
            addresses += f", {offered} on {ports.listen_for_http()}"
            tasks.create_task(http.serve(ports.http))
        await api.report_health()
        await api.server.start()
        service.metrics.startup.set(time.time() - launched_at)
        logger.info("Serving %s: %s", settings.model_name, addresses)

        while service.client.live and not stops():
            await asyncio.sleep(_POLL_SECONDS)
            if stalled() != service.stalled:
                service.stalled = not service.stalled
                logger.warning("The engine has %s", "stalled" if service.stalled else "resumed")
                await api.report_health()
        service.draining = True
        await api.report_health()
        await _drain(service, config.drain_seconds, stops)
        termination.exit_within(limits.EXIT_SECONDS)
        healthy = service.client.live
        if healthy:
            await asyncio.to_thread(service.client.close)
        if http:
            http.stop()
        await api.server.stop(grace=GRACE_SECONDS)
    return 0 if healthy else 1
