"""Counts vLLM's two attention kernels, from an unzipped `tpu-inference` wheel.

Only their Pallas calls are counted: not the XLA operations that prepare their inputs, not RoPE, and
not a call that has no rows. Their 8-bit pages are fp8, with no scales to read. `rpa_v3` chooses its
own block sizes. `batched_rpa` is given the same ones on every slice, and a quarter of the room that
it would take for its list of work.
"""

import logging
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec as P

from benchmarks.tpu.cycles import machine
from benchmarks.tpu.cycles.machine import Clock, Timing
from benchmarks.tpu.cycles.operands import run_kernels
from benchmarks.tpu.cycles.schedule import Schedule, take_dumps
from benchmarks.tpu.cycles.workload import Workload
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError
from jetllama.util.arrays import round_up

MODULES = {
    "rpa_v3": "tpu_inference.kernels.ragged_paged_attention.v3.kernel",
    "batched_rpa": "tpu_inference.kernels.experimental.batched_rpa.wrapper",
}
_BATCHED_CONFIGS = "tpu_inference.kernels.experimental.batched_rpa.configs"
_DECODE_KERNEL, _MIXED_KERNEL = "RPAd", "RPAm"  # The prefixes of these kernels' names.
_ONCE_A_STEP = "rpa_metadata_schedule"  # All layers share what this kernel makes.
# The best of the sizes that were tried for the batched kernel, with Llama-3-8B on v5e-8.
_BATCHED_DECODE_BLOCKS = {"bq_sz": 1, "bq_c_sz": 1, "bkv_sz": 512, "batch_size": 8, "n_buffer": 3}
_BATCHED_PREFILL_BLOCKS = {
    "bq_sz": 256,
    "bq_c_sz": 256,
    "bkv_sz": 256,
    "batch_size": 2,
    "n_buffer": 3,
}


def load_package(folder: Path, generation: int) -> None:
    """Skips the package's `__init__.py`, which imports vLLM and asks a cloud metadata server."""
    if not (folder / "tpu_inference" / "kernels").is_dir():
        raise ConfigError(f"--peer={folder} is not an unzipped tpu-inference wheel")
    package: Any = ModuleType("tpu_inference")
    package.__path__ = [str(folder / "tpu_inference")]
    package.envs = SimpleNamespace(USE_BATCHED_RPA_SEQ_ON_LANE=False)
    logger: Any = ModuleType("tpu_inference.logger")
    logger.init_logger = logging.getLogger
    sys.modules.update({"tpu_inference": package, "tpu_inference.logger": logger})
    util: Any = import_module("tpu_inference.kernels.ragged_paged_attention.v3.util")
    util.get_tpu_version = lambda: generation  # The original asks the attached devices.
    # The batched kernel's work list fills scalar memory, so this compiler spills registers to HBM.
    configs = import_module(_BATCHED_CONFIGS).RpaConfigs
    longest_list = configs.max_steps_ub.fget
    configs.max_steps_ub = property(lambda self: round_up(longest_list(self) // 4, 128))


@dataclass
class PeerKernel:
    name: str
    layout: Layout
    workload: Workload
    dump_folder: Path

    def __post_init__(self) -> None:
        module = import_module(MODULES[self.name])
        self._attend = self._on_each_device(
            partial(module.ragged_paged_attention, **self._options())
        )
        self._arguments = self._inputs(module)
        self._schedules: dict[int, Schedule] = {}  # By the call's index in the function.

    def _options(self) -> dict[str, Any]:
        """The batched kernel is given its block sizes. The other chooses its own."""
        if self.name != "batched_rpa":
            return {}
        sizes = import_module(_BATCHED_CONFIGS).BlockSizes
        return {
            "decode_block_sizes": sizes(**_BATCHED_DECODE_BLOCKS),
            "prefill_block_sizes": sizes(**_BATCHED_PREFILL_BLOCKS),
        }

    def _on_each_device(self, function: Callable[..., Any]) -> Any:
        mesh = self.layout.mesh
        return jax.shard_map(function, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)

    def _inputs(self, module: Any) -> list[Any]:
        """Queries, keys, values and the cache as shapes, and then the batch's integers."""
        layout, batch = self.layout, self.workload.batch(self.layout)
        heads = layout.model.heads // layout.partition.devices
        kv_heads = layout.partition.kv_heads // layout.partition.devices
        head_dim = layout.model.head_dim
        stored = jnp.float8_e4m3fn if layout.int8_cache else jnp.bfloat16
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            cache = module.get_kv_cache_shape(
                layout.pages, layout.page_size, kv_heads, head_dim, stored
            )
        decoding, sequences = len(self.workload.decode_lengths), len(self.workload.lengths)
        return [
            layout.array((batch.size, heads, head_dim), jnp.bfloat16),
            layout.array((batch.size, kv_heads, head_dim), stored),
            layout.array((batch.size, kv_heads, head_dim), stored),
            layout.array(cache, stored),
            batch.lengths,
            batch.table.ravel(),
            batch.starts,
            np.array([decoding, decoding, sequences], np.int32),
        ]

    def _compile(self, call: JaxprEqn) -> Schedule:
        """Compiles one call alone, since each can take minutes and some have no work."""

        def alone(*arguments: jax.Array) -> Any:
            return call.primitive.bind(*arguments, **call.params)

        inputs: list[Any] = [variable.aval for variable in call.invars]
        shapes = [self.layout.array(each.shape, each.dtype) for each in inputs]
        text = jax.jit(self._on_each_device(alone)).lower(*shapes).compile().as_text()
        (name,) = re.findall(r"%([\w.-]+) = .*tpu_custom_call", text or "")
        return Schedule.parse(take_dumps(self.dump_folder)[name])

    def _is_idle(self, kernel: str) -> bool:
        if kernel.startswith(_DECODE_KERNEL):
            return not self.workload.decode_lengths
        return kernel.startswith(_MIXED_KERNEL) and not self.workload.prompt

    def cycles(self, clock: Clock, layers: int) -> float:
        """The cycles per layer, in a model of `layers` layers."""
        counted: list[float] = []

        def run(call: JaxprEqn, operands: dict[int, list[int]]) -> Timing:
            kernel, index = call.params["name"], len(counted)
            if self._is_idle(kernel):
                return Timing()
            if index not in self._schedules:
                self._schedules[index] = self._compile(call)
            timing = machine.run(self._schedules[index], operands, clock)
            counted.append(timing.cycles / layers if kernel == _ONCE_A_STEP else timing.cycles)
            return timing

        run_kernels(self._attend, self._arguments, run)
        return sum(counted)
