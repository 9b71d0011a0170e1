"""A server's life in the process that the user started: load, run, and exit."""

import asyncio
import contextlib
import gc
import logging
import signal

import psutil

from jetllama.engine.distributed import cluster
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.errors import ConfigError
from jetllama.runtime.startup import start_engine
from jetllama.server.limits import EXIT_SECONDS
from jetllama.server.network import Ports
from jetllama.server.process import messages
from jetllama.server.process.engine_host import EngineHost
from jetllama.server.served_loras import check_adapter_flags
from jetllama.server.settings import Settings
from jetllama.server.weight_updates import check_weights_dir
from jetllama.util import logs, termination
from jetllama.util.children import start_child

logger = logging.getLogger(__name__)


class _StopSignals:
    """Counts SIGTERM and SIGINT, and sees that the process does end after them."""

    def __init__(self, drain_seconds: float) -> None:
        self._count = 0
        self._drain_seconds = drain_seconds
        termination.on_sigterm(self._note)
        signal.signal(signal.SIGINT, lambda *_: self._note())

    def __call__(self) -> int:
        return self._count

    def _note(self) -> None:
        self._count += 1
        termination.exit_within(EXIT_SECONDS + (self._drain_seconds if self._count == 1 else 0))


def _serve_with_frontend(settings: Settings, clustered: bool) -> int:
    """Runs our own scheduler here, and the ports in a second process."""
    with contextlib.ExitStack() as stack:
        ports = Ports.reserve(settings.server, stack, has_key=bool(settings.tenants))
        # It starts now, so that it imports while the weights load.
        frontend, channel = start_child("jetllama.server.process.frontend", sockets=ports.sockets)
    max_queue = settings.server.max_queue
    with (
        channel,
        contextlib.closing(
            start_engine(settings.engine, max_queue=max_queue, clustered=clustered)
        ) as client,
    ):
        processor = client.input_processor
        loaded = messages.Loaded(
            settings,
            ports.tls,
            logs.current(),
            processor.tokenizer,
            processor.limits,
            client.stats(),
        )
        # If the frontend has died, its status says how.
        with contextlib.suppress(ConnectionError):
            channel.sendall(messages.pack(loaded))  # It makes ready while the programs compile.
        client.warm_up()
        gc.freeze()  # Or each full collection would walk all of JAX, and stall every stream.
        with contextlib.suppress(ConnectionError):
            EngineHost(client, channel, _StopSignals(settings.server.drain_seconds)).run()
        termination.exit_within(EXIT_SECONDS)
        status = frontend.wait()
    if status < 0:
        logger.error("The frontend process was ended by %s", signal.Signals(-status).name)
        return 1
    if status == 0 and isinstance(runner := client.loops[0].runner, cluster.Leader):
        runner.stop_followers()
    return status


def _serve_jetstream(settings: Settings) -> int:
    """JetStream's orchestrator lives on an event loop, so gRPC is served in its process."""
    from jetllama.server.grpc.orchestrator_startup import start_orchestrator
    from jetllama.server.listening import http_server, listen
    from jetllama.server.metrics import Metrics
    from jetllama.server.service import Service

    config = settings.server
    if settings.engine.default_seed is not None or not settings.engine.enable_prefix_caching:
        raise ConfigError("--default_seed and --enable_prefix_caching need --orchestrator=jetllama")
    with contextlib.ExitStack() as stack:
        ports = Ports.reserve(config, stack, has_key=bool(settings.tenants), needs_http=False)
        client = start_orchestrator(
            settings.engine,
            settings.grpc_params,
            max_queue=config.max_queue,
            prefill_devices=config.prefill_devices,
            generate_devices=config.generate_devices,
        )
        stack.callback(client.close)
        service = Service(client, Metrics(client, settings.model_name), settings.tenants)
        gc.freeze()
        stops = _StopSignals(config.drain_seconds)
        stack.enter_context(logs.in_background())
        http, launched_at = http_server(service, settings, ports), psutil.Process().create_time()
        return asyncio.run(listen(service, settings, ports, http, stops, launched_at))


def serve(settings: Settings) -> int:
    """Runs this host's part of a server, and returns the exit status."""
    config = settings.server
    check_adapter_flags(settings.engine, config.model_names(settings.engine))
    check_weights_dir(config.weights_dir, settings.tenants)
    if config.orchestrator == "jetstream":
        return _serve_jetstream(settings)
    clustered = cluster.join(config.coordinator_address, config.num_processes, config.process_id)
    if clustered:
        settings.engine.refuse_replicas("on several hosts; run a server on each host or slice")
    if not clustered or cluster.is_leader():
        return _serve_with_frontend(settings, clustered)
    runner = cluster.load_follower(ModelLoader.open(settings.engine))
    # Kubernetes signals every host at once, and the leader needs the others while it drains.
    termination.on_sigterm(lambda: termination.exit_within(config.drain_seconds + EXIT_SECONDS))
    cluster.follow(runner)
    return 0
