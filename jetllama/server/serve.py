"""A server's life: start, serve, and drain on a signal."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil
import uvicorn

from jetllama.engine import cluster
from jetllama.engine.config import EngineConfig
from jetllama.engine.loading import Source
from jetllama.scheduler.params import SamplingParams
from jetllama.server import network
from jetllama.server.config import ServerConfig
from jetllama.server.drivers import start_jetstream, start_loop
from jetllama.server.grpc_api import GrpcApi
from jetllama.server.http_api import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service

logger = logging.getLogger(__name__)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours, since both protocols must drain together.


async def _run(
    service: Service,
    config: ServerConfig,
    params: SamplingParams,
    name: str,
    sockets: list[socket.socket],
    tls: tuple[Path, Path] | None,
) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
    api = GrpcApi(service, params)
    places = [f"JetStream gRPC on {network.hand_to_grpc(sockets[0], api.server, tls)}"]
    http = http_task = None
    for listener in sockets[1:]:
        settings = uvicorn.Config(
            build_app(service, name, config.served_model_name is not None),
            ssl_certfile=tls and tls[0],
            ssl_keyfile=tls and tls[1],
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,  # Longer than clients keep theirs, or a reuse races the close.
            timeout_graceful_shutdown=2,
        )
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen()
        http = _HttpServer(settings)
        http_task = asyncio.create_task(http.serve([listener]))
        places.append(
            f"OpenAI API on http{'s' * bool(tls)}://{network.address(*listener.getsockname()[:2])}"
        )
    await api.report_health()
    await api.server.start()
    service.metrics.startup.set(time.time() - psutil.Process().create_time())
    logger.info("Serving %s: %s", name, ", ".join(places))

    while service.driver.live and not signals:
        await asyncio.sleep(0.1)
    service.draining = True
    await api.report_health()
    logger.info("Draining %d open request(s)", service.open_streams)
    deadline = time.monotonic() + config.drain_seconds
    while (
        service.open_streams
        and service.driver.live
        and len(signals) < 2
        and time.monotonic() < deadline
    ):
        await asyncio.sleep(0.02)
    healthy = service.driver.live
    if healthy:
        await asyncio.to_thread(service.driver.close)
    if http and http_task:
        http.should_exit = True
        await http_task
    await api.server.stop(grace=2)
    return 0 if healthy else 1


def _serve_here(
    engine: EngineConfig, config: ServerConfig, params: SamplingParams, clustered: bool
) -> int:
    ours = config.orchestrator == "jetllama"
    tls = network.tls_files(config)
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(network.bind(config.host, config.port, "port"))]
        if ours and config.http_port >= 0:
            sockets.append(
                stack.enter_context(network.bind(config.host, config.http_port, "http_port"))
            )
        loop = start_loop(engine, config, clustered) if ours else None
        driver = loop or start_jetstream(engine, config, params)
        stack.callback(driver.close)
        gc.freeze()  # Or each full collection would walk all of JAX, and stall every stream.
        service = Service(driver, Metrics(loop), config.key)
        status = asyncio.run(_run(service, config, params, config.model_name(engine), sockets, tls))
    if status == 0 and loop and isinstance(loop.runner, cluster.Leader):
        loop.runner.dismiss()
    return status


def serve(engine: EngineConfig, config: ServerConfig, params: SamplingParams) -> int:
    """Returns the exit status. `params` are the sampling options of gRPC requests."""
    clustered = cluster.join(config.coordinator_address, config.num_processes, config.process_id)
    if not clustered or jax.process_index() == 0:
        return _serve_here(engine, config, params, clustered)
    cluster.follow(cluster.load(Source.open(engine)))
    return 0
