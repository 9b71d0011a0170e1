"""The process that has the sockets. `serve.py` starts it, and `messages.py` says why. It has no JAX."""

import asyncio
import gc
import os
import signal
import socket
import sys

import psutil

from jetllama.errors import ConfigError, spelling_flags
from jetllama.server.listening import http_server, listen
from jetllama.server.metrics import Metrics
from jetllama.server.network import Ports
from jetllama.server.process import messages
from jetllama.server.process.remote_client import RemoteClient
from jetllama.server.served_loras import ServedLoras
from jetllama.server.service import Service
from jetllama.util import logs
from jetllama.util.children import link_to_parent


async def _follow(client: RemoteClient, engine: asyncio.StreamReader) -> None:
    await client.listen(engine)
    os._exit(1)  # The engine was killed. The ports must be free for whatever takes its place.


async def _run(sockets: list[socket.socket]) -> int:
    reader, writer = await asyncio.open_connection(sock=link_to_parent())
    loaded: messages.Loaded | None = await messages.read_async(reader)
    if loaded is None:  # The model did not load.
        return 0
    logs.configure(*loaded.logs)
    settings = loaded.settings
    grpc_port, *others = sockets
    ports = Ports(loaded.tls, grpc_port, others[0] if others else None)
    engine = psutil.Process(os.getppid())
    client = RemoteClient(loaded, writer)
    metrics = Metrics(client, settings.model_name, engine.pid)
    adapters = ServedLoras(client, settings.engine, settings.server.model_names(settings.engine))
    service = Service(client, metrics, settings.tenants, adapters)
    if ports.http and not loaded.limits.pooling:
        service.trials.worker()
    http = http_server(service, settings, ports)
    if not await client.wait_until_warm(reader):
        return 0
    gc.freeze()  # Or each full collection would walk every module, and stall every stream.
    with logs.in_background():
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(_follow(client, reader))
            status = await listen(
                service,
                settings,
                ports,
                http,
                lambda: client.stop_signals,
                engine.create_time(),
                client.stalled,
            )
            following.cancel()
    return status


def main() -> None:
    # A service manager may signal every process. The engine's counts them, and tells us.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sockets = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]]
    try:
        with spelling_flags():
            sys.exit(asyncio.run(_run(sockets)))
    except* ConfigError as errors:
        print(f"error: {errors.exceptions[0]}", file=sys.stderr, flush=True)
        os._exit(2)


if __name__ == "__main__":
    main()
