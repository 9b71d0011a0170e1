"""Runs and times one kernel for `jetllama check`, without timing the launch instead."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.analysis.check.reference import Floats

_SAMPLES = 5


class KernelCall(NamedTuple):
    """A kernel and its arguments: `kernel(inputs, state, shared)` gives (result, new state).

    Calling it again on the new state must give the same result.
    """

    kernel: Callable[[Any, Any, Any], tuple[jax.Array, Any]]
    inputs: Any  # Per-layer inputs, such as activations and a weight.
    state: Any = None  # Per-layer state that is updated in place: the KV cache pages.
    shared: Any = None  # Inputs that all layers share, such as the batch.


class TimedProgram:
    """One program that makes a call `layers` times, as a model's step does.

    On a TPU one call takes about as long as a launch. Each layer has its own copy of the arguments,
    so the compiler can neither merge the calls nor keep a weight in fast memory between them.
    """

    def __init__(self, call: KernelCall, layers: int = 1) -> None:
        kernel = jax.jit(call.kernel)  # Traced once for all layers.

        def step(inputs: list[Any], states: list[Any], shared: Any) -> tuple[Any, list[Any]]:
            results, updated = zip(*(kernel(*own, shared) for own in zip(inputs, states)))
            return results, list(updated)

        def copies(tree: Any) -> list[Any]:
            first = jax.device_put(tree)
            return [first] + [jax.tree.map(jnp.copy, first) for _ in range(layers - 1)]

        self._layers = layers
        self._inputs = copies(call.inputs)
        self._states = copies(call.state)
        self._shared = jax.device_put(call.shared)
        lowered = jax.jit(step, donate_argnums=1).lower(self._inputs, self._states, self._shared)
        self._step = lowered.compile()

    def _launch(self) -> tuple[jax.Array, ...]:
        results, self._states = self._step(self._inputs, self._states, self._shared)
        return tuple(results)

    def result(self) -> Floats:
        """Runs the program, and fetches its last layer's result."""
        return np.asarray(self._launch()[-1]).astype(np.float32)

    def seconds(self, launches: int) -> float:
        """The median time of one call. `launches` are queued at once, to keep the device busy."""
        jax.block_until_ready(self._launch())
        samples = []
        for _ in range(_SAMPLES):
            start = time.perf_counter()
            for _ in range(launches):
                results = self._launch()
            jax.block_until_ready(results)
            samples.append(time.perf_counter() - start)
        return statistics.median(samples) / (launches * self._layers)
