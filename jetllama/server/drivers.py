"""Starts the driver that the flags ask for, warmed up."""

from dataclasses import replace

from jetllama.engine import cluster
from jetllama.engine.config import EngineConfig
from jetllama.engine.devices import find_devices
from jetllama.engine.prefix_queues import Role
from jetllama.engine.source import Source
from jetllama.errors import ConfigError
from jetllama.scheduler.loop import EngineLoop
from jetllama.scheduler.params import SamplingParams
from jetllama.server.config import ServerConfig
from jetllama.server.service import Driver


def start_loop(engine: EngineConfig, config: ServerConfig, clustered: bool = False) -> EngineLoop:
    source = Source.open(engine)
    tokenizer = source.tokenizer()
    runner = cluster.load(source) if clustered else source.load(source.layout())
    loop = EngineLoop(runner, tokenizer, config.max_queue)
    loop.warm_up()
    return loop


def start_jetstream(engine: EngineConfig, config: ServerConfig, params: SamplingParams) -> Driver:
    if engine.speculative_tokens:
        raise ConfigError("--speculative_tokens needs --orchestrator=jetllama")
    devices = find_devices()
    source = Source.open(engine)
    tokenizer, split = source.tokenizer(), config.prefill_devices or 0
    if split + (config.generate_devices or 0) > len(devices):
        raise ConfigError(
            f"--prefill_devices and --generate_devices add up to more than the {len(devices)} here"
        )
    if split:
        source = replace(source, config=replace(engine, tensor_parallel=config.generate_devices))
    layouts = [source.layout(devices[split:], Role.GENERATE if split else Role.INTERLEAVED)]
    if split:
        alone = replace(engine, tensor_parallel=split, batch_size=1)  # It keeps no slots.
        layout = replace(source, config=alone).layout(devices[:split], Role.PREFILL)
        if layout.partition.kv_heads != layouts[0].partition.kv_heads:
            raise ConfigError(
                f"with more devices than the model's {layout.model.kv_heads} KV heads, "
                "--prefill_devices and --generate_devices must be equal"
            )
        layouts.append(replace(layout, page_size=layouts[0].page_size))

    from jetllama.engine.jetstream_engine import JetStreamEngine
    from jetllama.server.jetstream_driver import JetStreamDriver

    engines = [
        JetStreamEngine(source.load(layout), tokenizer, params.options()) for layout in layouts
    ]
    generate, prefill = engines[0], engines[-1]
    for each in engines:
        each.warm_up(prefill=each is prefill, generate=each is generate)
    return JetStreamDriver(prefill, generate, config.max_queue)
