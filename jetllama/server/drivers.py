"""Starts the driver that a server's flags ask for, warmed up."""

from jetllama.engine.config import EngineConfig
from jetllama.jetstream.startup import start_orchestrator
from jetllama.runtime import startup
from jetllama.runtime.driver import Driver
from jetllama.scheduler.params import SamplingParams
from jetllama.server.config import ServerConfig


def start_loop(
    engine: EngineConfig, config: ServerConfig, clustered: bool = False
) -> startup.Loops:
    loop = startup.start_loop(engine, max_queue=config.max_queue, clustered=clustered)
    loop.warm_up()
    return loop


def start_jetstream(engine: EngineConfig, config: ServerConfig, params: SamplingParams) -> Driver:
    return start_orchestrator(
        engine,
        params.options(),
        max_queue=config.max_queue,
        prefill_devices=config.prefill_devices,
        generate_devices=config.generate_devices,
    )
