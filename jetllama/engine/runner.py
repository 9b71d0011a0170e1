"""Runs steps on the device. Calls return at once; the work is done in the order it was asked."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jetllama.engine import programs
from jetllama.engine.layout import Layout
from jetllama.engine.profiler import Profiler
from jetllama.engine.sampling import Row, SamplerState, pack_rows
from jetllama.kernels.batch import Batch, Pool, Span
from jetllama.models.llama import Llama
from jetllama.progress import track
from jetllama.quantization.array import Array

logger = logging.getLogger(__name__)
Lowering = Callable[[Layout, int], jax.stages.Lowered]


class SlotLoad(NamedTuple):
    """What penalties and logit bias need to know about the request that now holds `slot`."""

    slot: int
    prompt: Sequence[int]
    answer: Sequence[int]
    bias: dict[int, float]


@dataclass
class Step:
    """One step's work, in plain Python: page copies and slot loads, the forward pass, sampling."""

    spans: list[Span] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # By index into `rows`.
    copies: list[tuple[int, int]] = field(default_factory=list)
    loads: list[SlotLoad] = field(default_factory=list)


@dataclass
class State:
    """What lives on the device between steps. Each call donates it and puts the new one back."""

    pool: Pool
    hidden: jax.Array
    sampler: SamplerState


def bucket_for(buckets: list[int], size: int) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


class Runner:
    def __init__(self, layout: Layout, model: Llama, profiler: Profiler | None = None) -> None:
        self.layout, self.model, self.profiler = layout, model, profiler
        self._programs: dict[tuple[Lowering, int], Any] = {}
        self._no_masks: dict[int, jax.Array] = {}

    def program(self, lowering: Lowering, size: int = 0) -> Any:
        """Compiled ahead of time, so a wrong shape is an error and never a silent recompile."""
        if (lowering, size) not in self._programs:
            self._programs[lowering, size] = lowering(self.layout, size).compile()
        return self._programs[lowering, size]

    @property
    def compiled(self) -> int:
        return len(self._programs)

    def new_state(self) -> State:
        return State(*self.program(programs.lower_state)())

    def forward(self, state: State, spans: Sequence[Span]) -> None:
        if self.profiler:
            self.profiler.step(state.hidden)
        layout = self.layout
        size = bucket_for(layout.token_buckets, sum([len(span[0]) for span in spans]))
        batch = Batch.pack(spans, size, min(size, layout.sequences), layout.table_width)
        state.pool, state.hidden = self.program(programs.lower_forward, size)(
            self.model, state.pool, state.hidden, state.sampler.last, batch
        )

    def sample(self, state: State, rows: Sequence[Row], masks: dict[int, bytes]) -> jax.Array:
        """A packed StepOutput, already on its way to the host."""
        size = bucket_for(self.layout.row_buckets, len(rows))
        packed, state.sampler = self.program(programs.lower_sample, size)(
            self.model.head,
            state.hidden,
            pack_rows(rows, size),
            self._masks(size, masks),
            state.sampler,
        )
        packed.copy_to_host_async()
        return packed  # type: ignore[no-any-return]

    def _masks(self, size: int, masks: dict[int, bytes]) -> Array:
        if not masks and size in self._no_masks:
            return self._no_masks[size]
        bits = np.zeros((size, self.layout.partition.vocab // 32), np.uint32)
        for row, mask in masks.items():
            words = np.frombuffer(mask, np.uint32)[: bits.shape[1]]
            bits[row, : len(words)] = words
        if not masks:
            everywhere = self.layout.array(bits.shape, bits.dtype).sharding
            self._no_masks[size] = jax.make_array_from_callback(
                bits.shape, everywhere, bits.__getitem__
            )
            return self._no_masks[size]
        return bits

    def _load_slot(self, state: State, load: SlotLoad) -> None:
        vocab = self.layout.partition.vocab
        counts = 2 * np.bincount(np.array(load.answer, int), minlength=vocab).astype(np.int32)
        counts[load.prompt] |= 1
        bias = np.zeros(vocab, np.float32)
        bias[list(load.bias)] = list(load.bias.values())
        program = self.program(programs.lower_load_slot)
        state.sampler = program(state.sampler, np.int32(load.slot), counts, bias)

    def run(self, state: State, step: Step) -> list[jax.Array]:
        """Packed StepOutputs, each for up to `layout.sample_rows` of the step's rows."""
        for pair in step.copies:
            state.pool = self.program(programs.lower_copy_page)(
                state.pool, np.array(pair, np.int32)
            )
        for load in step.loads:
            self._load_slot(state, load)
        self.forward(state, step.spans)
        most, outputs = self.layout.sample_rows, []
        for start in range(0, len(step.rows), most):
            masks = {row - start: m for row, m in step.masks.items() if start <= row < start + most}
            outputs.append(self.sample(state, step.rows[start : start + most], masks))
        return outputs

    def logits(self, state: State, count: int) -> Array:
        """[count, V] on the host, for the last forward pass's first rows."""
        logits = self.program(programs.lower_logits)(self.model.head, state.hidden)
        return np.asarray(logits)[:count, : self.layout.model.vocab]

    def step_programs(self) -> list[tuple[Lowering, int]]:
        """All that `run` can need."""
        return [
            *((programs.lower_forward, size) for size in self.layout.token_buckets),
            *((programs.lower_sample, size) for size in self.layout.row_buckets),
            (programs.lower_copy_page, 0),
            (programs.lower_load_slot, 0),
        ]


def warm_up(work: Sequence[tuple[Runner, Lowering, int]]) -> None:
    """Compiles ahead of the first request, and says how much came from the compile cache."""
    hits = []

    def count(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            hits.append(event)

    jax.monitoring.register_event_listener(count)
    try:
        for runner, lowering, size in track(work, "Compiling"):
            runner.program(lowering, size)
    finally:
        jax.monitoring.unregister_event_listener(count)
    logger.info("%d programs ready, %d of them from the compile cache", len(work), len(hits))
