"""Runs steps on the device. Calls return at once; the work is done in the order it was asked."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jetllama.arrays import Array
from jetllama.engine import programs
from jetllama.engine.layout import Layout, bucket_for
from jetllama.engine.profiler import Profiler
from jetllama.engine.sampling import Row, SamplerState, pack_rows
from jetllama.kernels.batch import Batch, Pool, Span
from jetllama.models.llama import Llama
from jetllama.progress import track

logger = logging.getLogger(__name__)
Lowering = Callable[[Layout, int], jax.stages.Lowered]
_LOWERINGS = {
    "copy": programs.lower_copy_page,
    "load": programs.lower_load_slot,
    "forward": programs.lower_forward,
    "sample": programs.lower_sample,
}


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


class Call(NamedTuple):
    """One program to launch, with its arguments from the host."""

    kind: str
    size: int
    arrays: list[Array]


@dataclass
class State:
    """What lives on the device between steps. Each call donates it and puts the new one back."""

    pool: Pool
    hidden: jax.Array
    sampler: SamplerState


class Runner:
    def __init__(self, layout: Layout, model: Llama, profiler: Profiler | None = None) -> None:
        self.layout, self.model, self.profiler = layout, model, profiler
        self._weights = jax.tree.leaves(model)
        self._programs: dict[tuple[Lowering, int], Any] = {}
        self._blank_masks: dict[int, jax.Array] = {}

    def program(self, lowering: Lowering, size: int = 0) -> Any:
        """Compiled ahead of time, so a wrong shape is an error and never a silent recompile."""
        if (lowering, size) not in self._programs:
            self._programs[lowering, size] = lowering(self.layout, size).compile()
        return self._programs[lowering, size]

    def has(self, lowering: Lowering, size: int) -> bool:
        return (lowering, size) in self._programs

    @property
    def compiled(self) -> int:
        return len(self._programs)

    def new_state(self) -> State:
        return State(*self.program(programs.lower_state)())

    def _forward_call(self, spans: Sequence[Span]) -> Call:
        layout = self.layout
        size = bucket_for(layout.token_buckets, sum([len(span[0]) for span in spans]))
        batch = Batch.pack(spans, size, min(size, layout.sequences), layout.table_width)
        return Call("forward", size, [batch.buffer])

    def _sample_call(self, rows: Sequence[Row], masks: dict[int, bytes]) -> Call:
        size = bucket_for(self.layout.row_buckets, len(rows))
        arrays = [pack_rows(rows, size)]
        if masks:
            arrays.append(np.zeros((size, self.layout.partition.vocab // 32), np.uint32))
        for row, mask in masks.items():
            words = np.frombuffer(mask, np.uint32)[: arrays[1].shape[1]]
            arrays[1][row, : len(words)] = words
        return Call("sample", size, arrays)

    def _load_call(self, load: SlotLoad) -> Call:
        vocab = self.layout.partition.vocab
        counts = 2 * np.bincount(np.array(load.answer, int), minlength=vocab).astype(np.int32)
        counts[load.prompt] |= 1
        bias = np.zeros(vocab, np.float32)
        bias[list(load.bias)] = list(load.bias.values())
        return Call("load", 0, [np.array(load.slot, np.int32), counts, bias])

    def run(self, state: State, step: Step) -> list[jax.Array]:
        """Packed StepOutputs on their way to the host, each for up to `layout.sample_rows` rows."""
        calls = [Call("copy", 0, [np.array(pair, np.int32)]) for pair in step.copies]
        calls += map(self._load_call, step.loads)
        calls += [self._forward_call(step.spans)] if step.spans else []
        most = self.layout.sample_rows
        for start in range(0, len(step.rows), most):
            masks = {row - start: m for row, m in step.masks.items() if start <= row < start + most}
            calls.append(self._sample_call(step.rows[start : start + most], masks))
        if self.profiler:
            self.profiler.step(state.hidden)
        return self.launch(state, calls)

    def launch(self, state: State, calls: list[Call]) -> list[jax.Array]:
        outputs = []
        for kind, size, arrays in calls:
            program = self.program(_LOWERINGS[kind], size)
            if kind == "forward":
                batch = Batch(arrays[0], size, min(size, self.layout.sequences))
                state.pool, state.hidden = program(
                    self._weights, state.pool, state.hidden, state.sampler.last, batch
                )
            elif kind == "sample":
                masks = arrays[1] if len(arrays) > 1 else self._no_masks(size)
                packed, state.sampler = program(
                    self.model.head, state.hidden, arrays[0], masks, state.sampler
                )
                packed.copy_to_host_async()
                outputs.append(packed)
            elif kind == "copy":
                state.pool = program(state.pool, *arrays)
            else:
                state.sampler = program(state.sampler, *arrays)
        return outputs

    def _no_masks(self, size: int) -> jax.Array:
        """Kept on the device, so that the usual step sends none."""
        if size not in self._blank_masks:
            bits = np.zeros((size, self.layout.partition.vocab // 32), np.uint32)
            everywhere = self.layout.array(bits.shape, bits.dtype).sharding
            self._blank_masks[size] = jax.make_array_from_callback(
                bits.shape, everywhere, bits.__getitem__
            )
        return self._blank_masks[size]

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
    hits, work = [], [each for each in work if not each[0].has(*each[1:])]
    if not work:
        return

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
