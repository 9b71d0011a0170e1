"""A server's life: start, serve, and drain on a signal."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Iterator

import psutil
import uvicorn
from fastapi import FastAPI

from jetllama.engine import cluster
from jetllama.engine.config import EngineConfig
from jetllama.engine.source import Source
from jetllama.scheduler.params import SamplingParams
from jetllama.server import network
from jetllama.server.config import ServerConfig
from jetllama.server.drivers import start_jetstream, start_loop
from jetllama.server.grpc_api import GrpcApi
from jetllama.server.http_api import build_app
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service

logger = logging.getLogger(__name__)
_KEEP_ALIVE_SECONDS = 75  # Longer than clients keep theirs, or a reuse races the close.
_GRACE_SECONDS = 2  # For the last frames to leave, once the drain is over.
_POLL_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.02


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are ours, since both protocols must drain together.


def _http_server(app: FastAPI, tls: network.Tls | None) -> _HttpServer:
    settings = uvicorn.Config(
        app,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return _HttpServer(settings)


async def _drain(service: Service, seconds: float, signals: list[int]) -> None:
    """Waits up to `seconds` for open requests to finish. A second signal stops the wait."""
    logger.info("Draining %d open request(s)", service.open_streams)
    deadline = time.monotonic() + seconds
    while service.open_streams and service.driver.live:
        if len(signals) > 1 or time.monotonic() > deadline:
            return
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


async def _run(
    service: Service,
    config: ServerConfig,
    params: SamplingParams,
    name: str,
    ports: network.Ports,
) -> int:
    """Serves until a signal comes or the driver dies, and returns the exit status."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.append, number)
    api = GrpcApi(service, params)
    places = f"JetStream gRPC on {ports.hand_to_grpc(api.server)}"
    http = http_task = None
    if ports.http:
        places += f", OpenAI API on {ports.listen_for_http()}"
        app = build_app(service, name, only_that_model=config.served_model_name is not None)
        http = _http_server(app, ports.tls)
        http_task = asyncio.create_task(http.serve([ports.http]))
    await api.report_health()
    await api.server.start()
    service.metrics.startup.set(time.time() - psutil.Process().create_time())
    logger.info("Serving %s: %s", name, places)

    while service.driver.live and not signals:
        await asyncio.sleep(_POLL_SECONDS)
    service.draining = True
    await api.report_health()
    await _drain(service, config.drain_seconds, signals)
    healthy = service.driver.live
    if healthy:
        await asyncio.to_thread(service.driver.close)
    if http and http_task:
        http.should_exit = True
        await http_task
    await api.server.stop(grace=_GRACE_SECONDS)
    return 0 if healthy else 1


def _serve_here(
    engine: EngineConfig, config: ServerConfig, params: SamplingParams, clustered: bool
) -> int:
    """Reserves the ports, loads the model and serves: all that a host other than a follower does."""
    ours = config.orchestrator == "jetllama"
    with contextlib.ExitStack() as stack:
        ports = network.Ports(config, stack, http=ours)
        loop = start_loop(engine, config, clustered) if ours else None
        driver = loop or start_jetstream(engine, config, params)
        stack.callback(driver.close)
        gc.freeze()  # Or each full collection would walk all of JAX, and stall every stream.
        service = Service(driver, Metrics(loop), config.key)
        status = asyncio.run(_run(service, config, params, config.model_name(engine), ports))
    if status == 0 and loop and isinstance(loop.runner, cluster.Leader):
        loop.runner.dismiss()
    return status


def serve(engine: EngineConfig, config: ServerConfig, params: SamplingParams) -> int:
    """Runs this host's part of a server, and returns the exit status.

    `params` are the sampling options of gRPC requests.
    """
    clustered = config.orchestrator == "jetllama" and cluster.join(
        config.coordinator_address, config.num_processes, config.process_id
    )
    if not clustered or cluster.is_leader():
        return _serve_here(engine, config, params, clustered)
    cluster.follow(cluster.load(Source.open(engine)))
    return 0
