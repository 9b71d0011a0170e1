"""From a config to an engine loop, or to replicas of one."""

import logging
from dataclasses import replace
from typing import Any

import jax

from jetllama.engine import cluster, devices
from jetllama.engine.config import EngineConfig
from jetllama.engine.layout import Layout
from jetllama.engine.source import Source
from jetllama.errors import ConfigError
from jetllama.runtime.adapters import AdapterLibrary
from jetllama.runtime.draft_model import DraftModel
from jetllama.runtime.intake import Bounds, Intake
from jetllama.runtime.loop import EngineLoop
from jetllama.runtime.replicas import Replicas

logger = logging.getLogger(__name__)
Loops = EngineLoop | Replicas  # The drivers that run our own scheduler.


def _own_devices(config: EngineConfig) -> list[Any]:
    if config.data_parallel > 1:
        devices.offer_cpu_devices(config.data_parallel * (config.tensor_parallel or 1))
    return devices.find_devices()


def _layouts(source: Source, found: list[Any]) -> list[Layout]:
    """One for each replica."""
    replicas = source.config.data_parallel
    each = source.config.tensor_parallel
    layouts = [source.layout(group) for group in devices.replica_devices(found, replicas, each)]
    if advice := devices.idle_devices_advice(len(found), replicas, layouts[0].partition.devices):
        logger.warning("%s", advice)
    return layouts


def start_loop(
    config: EngineConfig, *, max_queue: int | None = None, clustered: bool = False
) -> Loops:
    """Loads the model and starts its loop, or one for each replica. They are not yet warmed up.

    With `clustered`, this process has joined other hosts, and leads them.
    """
    source = Source.open(config)
    tokenizer = source.tokenizer()  # First, since a bad one is found faster than weights are read.
    found = jax.devices() if clustered else _own_devices(config)
    adapters = AdapterLibrary(config, source.checkpoint.config, source.dtype(found[0].platform))
    if clustered and config.draft_checkpoint_path:
        raise ConfigError("--draft_checkpoint_path cannot be used on several hosts")
    if clustered:
        return EngineLoop(cluster.load_leader(source), tokenizer, max_queue, adapters=adapters)
    first, *others = _layouts(source, found)
    unprofiled = replace(source, config=replace(config, profile_dir=None))  # JAX has one profiler.
    runners = [source.load(first), *map(unprofiled.load, others)]
    intake = Intake(tokenizer, Bounds.of(first))
    loops = []
    for runner in runners:
        draft = None
        if config.draft_checkpoint_path:
            small, layout = source.draft(runner.layout)
            draft = DraftModel(small.load(layout), runner.layout)
        loops.append(
            EngineLoop(runner, tokenizer, max_queue, intake=intake, adapters=adapters, draft=draft)
        )
    return Replicas(loops) if others else loops[0]
