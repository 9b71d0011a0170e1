"""Runs steps on the device. Calls return at once; the work is done in the order it was asked."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jetllama.engine import new_weights, programs
from jetllama.engine.compile_cache import CACHE_HIT_EVENT, load_or_compile
from jetllama.engine.host_cache import HostCache
from jetllama.engine.layout import Layout
from jetllama.engine.operations import LAUNCHERS, ONLY_SIZE, Lowering, PackedOperation, State
from jetllama.engine.profiler import Profiler
from jetllama.models.decoder import Decoder
from jetllama.step import Operation, Step
from jetllama.util.progress import track

logger = logging.getLogger(__name__)


def _map_once(function: Callable[..., Any], model: Decoder, *others: Decoder) -> Decoder:
    """As `jax.tree.map`, but a tied matrix, which is in the tree twice, stays one array."""
    results: dict[int, Any] = {}

    def once(leaf: Any, *rest: Any) -> Any:
        if id(leaf) not in results:
            results[id(leaf)] = function(leaf, *rest)
        return results[id(leaf)]

    mapped: Decoder = jax.tree.map(once, model, *others)
    return mapped


class Runner:
    """A model on its devices, and the programs that have been compiled for it."""

    load_seconds = 0.0  # Spent reading the weights.

    def __init__(self, layout: Layout, model: Decoder, profiler: Profiler | None = None) -> None:
        self.layout = layout
        self.profiler = profiler
        self._programs: dict[tuple[Lowering, int], Any] = {}
        self.use_weights(model)

    def use_weights(self, model: Decoder) -> None:
        """Later steps run on these. Programs take weights as arguments, so nothing is compiled again."""
        self.model = model
        self._launchers = {kind.operation.__name__: kind(self.layout, model) for kind in LAUNCHERS}

    def can_read_weights_while_serving(self) -> bool:
        return new_weights.has_room_for_more_weights(self.layout)

    def read_weights(self, source: new_weights.WeightSource) -> Decoder:
        """New weights for `swap_weights`. Another thread may run steps meanwhile."""
        return new_weights.read_weights(new_weights.open_source(source, self.layout), self.layout)

    def swap_weights(self, model: Decoder) -> None:
        """Does `use_weights` on every host."""
        self.use_weights(model)

    def offload_weights(self) -> None:
        """Moves the weights to the host's memory. No step can run until `restore_weights`."""
        self.use_weights(_map_once(np.asarray, self.model))

    def restore_weights(self) -> None:
        def put(leaf: Any, like: Any) -> Any:
            return jax.device_put(leaf, like.sharding, may_alias=True)

        self.use_weights(_map_once(put, self.model, self.layout.abstract_weights))

    def program(self, lowering: Lowering, size: int = ONLY_SIZE) -> Any:
        """The compiled program. Given another shape it fails, and never compiles in silence."""
        if (lowering, size) not in self._programs:
            self._programs[lowering, size] = load_or_compile(self.layout, lowering, size)
        return self._programs[lowering, size]

    def has(self, lowering: Lowering, size: int) -> bool:
        return (lowering, size) in self._programs

    @property
    def compiled(self) -> int:
        """How many programs have been compiled."""
        return len(self._programs)

    @property
    def replaced_kernels(self) -> list[str]:
        """The names of the kernels that failed their test. Plain strings, for a process with no JAX."""
        return [kernel.value for kernel in self.layout.backend.replaced]

    def new_state(self) -> State:
        """Allocates an empty cache, and all else that steps keep on the device."""
        return self.new_state_with(self.new_bank())

    def new_bank(self) -> list[jax.Array]:
        return self.program(programs.lower_empty_bank)() if self.layout.lora_slots else []

    def new_state_with(self, bank: list[jax.Array]) -> State:
        """A new state that keeps adapters which are already loaded."""
        kv_cache, hidden, sampler = self.program(programs.lower_state)()
        tile_rows = self.program(programs.lower_empty_tiles)() if self.layout.tile_slots else None
        host_cache = HostCache(self.layout.transit_bytes // 2)
        return State(kv_cache, hidden, sampler, bank, host_cache, tile_rows)

    def run(self, state: State, step: Step) -> list[jax.Array]:
        """Launches a step. Returns its output on the way to the host, for `StepOutput.read`."""
        packed_step = [
            self._pack(operation) for operation in step.operations(self.layout.sample_rows)
        ]
        if self.profiler and step.spans:
            self.profiler.step(state.hidden)
        return self.launch(state, packed_step)

    def _pack(self, operation: Operation) -> PackedOperation:
        name = type(operation).__name__
        return PackedOperation(name, *self._launchers[name].pack(operation))

    def launch(self, state: State, packed_step: list[PackedOperation]) -> list[jax.Array]:
        """The part of a step that every host does."""
        outputs = []
        for packed in packed_step:
            launcher = self._launchers[packed.operation]
            output = launcher.launch(self.program(launcher.lowering, packed.size), state, packed)
            if output is not None:
                outputs.append(output)
        return outputs

    def logits(self, state: State, count: int) -> NDArray[np.float32]:
        """The logits [count, V] of the last forward pass's first tokens, on the host."""
        logits = self.program(programs.lower_logits)(self.model.head, state.hidden)
        return np.asarray(logits)[:count, : self.layout.model.vocab]

    def step_programs(self) -> list[tuple[Lowering, int]]:
        """Every program that `run` can need, with its size."""
        return [(each.lowering, size) for each in self._launchers.values() for size in each.sizes()]


def warm_up(work: Sequence[tuple[Runner, Lowering, int]]) -> None:
    """Compiles ahead of the first request, and says how much came from the compile cache."""
    missing = [
        (runner, lowering, size)
        for runner, lowering, size in work
        if not runner.has(lowering, size)
    ]
    if not missing:
        return
    hits = 0

    def count(event: str, **_: Any) -> None:
        nonlocal hits
        if event == CACHE_HIT_EVENT:
            hits += 1

    jax.monitoring.register_event_listener(count)
    try:
        for runner, lowering, size in track(missing, "Compiling"):
            runner.program(lowering, size)
    finally:
        jax.monitoring.unregister_event_listener(count)
    logger.info("%d programs ready, %d of them from the compile cache", len(missing), hits)
