"""From a config to JetStream's orchestrator, with prefill on its own devices if that is asked."""

from collections.abc import Callable
from dataclasses import replace

from jetllama.api.config import EngineConfig
from jetllama.api.params import SamplingParams
from jetllama.engine.devices import find_devices
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.loading.prefix_queues import Role
from jetllama.errors import ConfigError
from jetllama.runtime.client import EngineClient
from jetllama.tokenization.tokenizer import Tokenizer


def start_orchestrator(
    config: EngineConfig,
    sampling: Callable[[Tokenizer], SamplingParams],
    *,
    max_queue: int,
    prefill_devices: int | None = None,
    generate_devices: int | None = None,
) -> EngineClient:
    """Loads and warms up. JetStream's requests carry no sampling options, so all use `sampling`."""
    if config.draft_tokens:
        raise ConfigError(
            "--speculative_tokens and --draft_checkpoint_path need --orchestrator=jetllama"
        )
    if config.lora_slots:
        raise ConfigError("--lora, --lora_dir and --max_loras need --orchestrator=jetllama")
    if config.kv_offloading_size:
        raise ConfigError("--kv_offloading_size needs --orchestrator=jetllama")
    config.refuse_replicas("with --orchestrator=jetstream")
    devices = find_devices()
    loader = ModelLoader.open(config)
    tokenizer = loader.tokenizer()
    options = sampling(tokenizer).options()
    if (prefill_devices or 0) + (generate_devices or 0) > len(devices):
        raise ConfigError(
            f"--prefill_devices and --generate_devices add up to more than the {len(devices)} here"
        )
    if prefill_devices:
        loader = replace(loader, config=replace(config, tensor_parallel=generate_devices))
        generating = loader.layout(devices[prefill_devices:], Role.GENERATE)
        slotless = replace(config, tensor_parallel=prefill_devices, batch_size=1)
        prefilling = replace(loader, config=slotless).layout(
            devices[:prefill_devices], Role.PREFILL
        )
        if prefilling.partition.kv_heads != generating.partition.kv_heads:
            raise ConfigError(
                f"with more devices than the model's {prefilling.model.kv_heads} KV heads, "
                "--prefill_devices and --generate_devices must be equal"
            )
        layouts = [generating, replace(prefilling, page_size=generating.page_size)]
    else:
        layouts = [loader.layout(devices, Role.INTERLEAVED)]

    # JetStream is slow to import, so whatever can be refused has been by now.
    from jetllama.engine.jetstream_engine import JetStreamEngine
    from jetllama.server.grpc.orchestrator import JetStreamClient

    engines = [JetStreamEngine(loader.load(layout), tokenizer, options) for layout in layouts]
    generate = engines[0]
    prefill = engines[-1]
    for engine in engines:
        engine.use_chunked_prefill = False  # With no prefix cache, it would only add copies.
        engine.warm_up(prefill=engine is prefill, generate=engine is generate)
    return JetStreamClient(prefill, generate, max_queue)
