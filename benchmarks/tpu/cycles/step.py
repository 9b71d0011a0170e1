"""Counts the programs that the server would run for one step: the forward pass, and sampling."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec as P

from benchmarks.tpu.cycles.machine import Clock, Timing
from benchmarks.tpu.cycles.operands import run_kernels
from benchmarks.tpu.cycles.program import Count, Counter, Program
from benchmarks.tpu.cycles.schedule import FormatError
from benchmarks.tpu.cycles.workload import Workload
from jetllama.analysis import floors
from jetllama.analysis.chips import CHIPS, Chip, compilable_topology
from jetllama.api.config import EngineConfig
from jetllama.engine import programs
from jetllama.engine.cache_size import with_default_length
from jetllama.engine.layout import SHARDED_SPEC, Layout, bucket_for
from jetllama.engine.loading.memory import fits_full_batch
from jetllama.engine.sampling.truncation import TOP_K_PASSES
from jetllama.errors import ConfigError
from jetllama.kernels.batch import Batch
from jetllama.models.config import ModelConfig

HERTZ = {CHIPS["v5e"]: 1.5e9, CHIPS["v6e"]: 1.75e9}
# The named scopes of the sampler's optional stages that run for each kind of request.
_SAMPLING_STAGES = {
    "greedy": (),
    "temperature": ("draw",),
    "truncated": ("draw", "truncate", "top_k", "top_p"),
}
# The trips of the sampler's loops, where they are reached. No row has penalties. Top-p is counted
# at 0.9, where a row takes at most 1 + Poisson(ln(1 / 0.9)) rounds whatever its logits. So the
# slowest of 256 rows takes 3 on average, and more than 4 in at most one step of 800.
_SAMPLING_TRIPS = {"adjust": 0, "top_k": TOP_K_PASSES, "top_p": 4}


def attention_operands(layout: Layout, batch: Batch) -> dict[str, dict[int, list[int]]]:
    """The integer operands of each attention kernel. They are the same in every layer."""
    model, found = layout.model, {}

    def record(call: JaxprEqn, operands: dict[int, list[int]]) -> Timing:
        found[call.params["name"]] = operands
        return Timing()

    attend = jax.shard_map(
        layout.backend.attend,
        mesh=layout.mesh,
        in_specs=(SHARDED_SPEC, P(), SHARDED_SPEC, P()),
        out_specs=SHARDED_SPEC,
        check_vma=False,
    )
    heads = model.heads + 2 * layout.partition.kv_heads
    qkv = layout.array((batch.size, heads, model.head_dim), layout.backend.dtype, SHARDED_SPEC)
    rotation = layout.array((batch.size, model.head_dim), jnp.float32)
    run_kernels(attend, (qkv, rotation, layout.abstract_kv_cache[0], batch), record)
    return found


@dataclass
class Step:
    """Each program is compiled once, and can then be counted at any DMA latency."""

    topology: str
    chip: Chip
    layout: Layout
    workload: Workload
    dump_folder: Path

    @classmethod
    def of(
        cls,
        config: EngineConfig,
        model: ModelConfig,
        stored_scheme: str | None,
        *,
        topology: str,
        context: int,
        prompt: int,
        dump_folder: Path,
    ) -> "Step":
        chip, devices = compilable_topology(topology)
        if chip not in HERTZ:
            raise ConfigError(f"--topology={topology} cannot be counted; use a v5e or v6e slice")
        layout = Layout.of(with_default_length(config, model), model, stored_scheme, devices)
        if not fits_full_batch(layout, chip.memory):
            raise ConfigError(f"this does not fit on {topology}; `jetllama plan` says what would")
        return cls(topology, chip, layout, Workload.of(layout, context, prompt), dump_folder)

    @property
    def generation(self) -> int:
        return 5 if self.chip == CHIPS["v5e"] else 6

    def clock(self, dma_latency: float) -> Clock:
        return Clock(HERTZ[self.chip], self.chip.bandwidth, dma_latency)

    @cached_property
    def forward_program(self) -> Program:
        size = bucket_for(self.layout.token_buckets, self.workload.tokens)
        return Program(programs.lower_forward(self.layout, size), self.dump_folder)

    @cached_property
    def sampling_program(self) -> Program:
        rows = bucket_for(self.layout.row_buckets, len(self.workload.lengths))
        return Program(programs.lower_sample(self.layout, rows), self.dump_folder)

    def _all_reduce_seconds(self, size: int) -> float:
        devices, links = self.layout.partition.devices, floors.links_used(self.layout)
        return floors.all_reduce_seconds(size, devices, self.chip, links=links)

    def forward(self, clock: Clock) -> Count:
        operands = attention_operands(self.layout, self.workload.batch(self.layout))
        return Counter(self.forward_program, clock, self._all_reduce_seconds, operands).count()

    def sampling(self, clock: Clock, kind: str) -> Count:
        program, stages = self.sampling_program, _SAMPLING_STAGES[kind]
        count = Counter(
            program, clock, self._all_reduce_seconds, {}, stages, _SAMPLING_TRIPS
        ).count()
        reached = {scope for entry in count.entries for scope in entry.instruction.scopes}
        if missed := set(stages) - reached:
            raise FormatError(f"the sampler's stages {sorted(missed)} were not found")
        return count
