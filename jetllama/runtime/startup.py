"""From a config to a running engine."""

import logging
from dataclasses import replace
from typing import Any

import jax

from jetllama.api.config import EngineConfig
from jetllama.engine import devices
from jetllama.engine.distributed import cluster
from jetllama.engine.layout import Layout
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.errors import ConfigError, flag
from jetllama.runtime.draft_model import DraftModel
from jetllama.runtime.local_client import LocalClient
from jetllama.runtime.loop import EngineLoop
from jetllama.runtime.lora_registry import LoraRegistry

logger = logging.getLogger(__name__)


def _adapters(loader: ModelLoader) -> LoraRegistry:
    loader.checkpoint.open_weights()  # This settles the weights' type.
    dtype = loader.dtype(jax.default_backend())
    return LoraRegistry(loader.config, loader.checkpoint.config, dtype)


def _layouts(loader: ModelLoader, given: list[Any] | None) -> list[Layout]:
    """A layout for each replica, on the given devices or else this host's."""
    replicas = loader.config.data_parallel
    each = loader.config.tensor_parallel
    if replicas > 1 and not given:
        devices.request_cpu_devices(replicas * (each or 1))
    found = given or devices.find_devices()
    layouts = [loader.layout(group) for group in devices.replica_devices(found, replicas, each)]
    if advice := devices.idle_devices_advice(len(found), replicas, layouts[0].partition.devices):
        logger.warning("%s", advice)
    return layouts


def start_engine(
    config: EngineConfig, *, max_queue: int | None = None, clustered: bool = False
) -> LocalClient:
    """Loads the model and starts its loop, or one for each replica. They are not yet warmed up.

    With `clustered`, this process has joined other hosts, and leads them.
    """
    loader = ModelLoader.open(config)
    tokenizer = loader.tokenizer()  # First, since a bad one is found faster than weights are read.
    if clustered and config.draft_checkpoint_path:
        raise ConfigError(f"{flag('draft_checkpoint_path')} cannot be used on several hosts")
    if clustered:
        adapters = _adapters(loader)
        return LocalClient(
            [EngineLoop(cluster.load_leader(loader), tokenizer, max_queue)], adapters, config
        )
    return start_replicas(loader, max_queue)


@devices.apart_from_callers_settings()
def start_replicas(
    loader: ModelLoader, max_queue: int | None = None, on_devices: list[Any] | None = None
) -> LocalClient:
    """As `start_engine`, on one host, for a checkpoint that is already open."""
    config, tokenizer = loader.config, loader.tokenizer()
    first, *others = _layouts(loader, on_devices)
    adapters = _adapters(loader)
    unprofiled = replace(loader, config=replace(config, profile_dir=None))  # JAX has one profiler.
    runners = [loader.load(first), *map(unprofiled.load, others)]
    loops = []
    for runner in runners:
        draft = None
        if config.draft_checkpoint_path:
            small, layout = loader.draft(runner.layout)
            draft = DraftModel(small.load(layout), runner.layout)
        loops.append(EngineLoop(runner, tokenizer, max_queue, draft=draft))
    return LocalClient(loops, adapters, config)
