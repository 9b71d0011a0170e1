"""Quantizes a model by what its matrices see of a text, with one layer in memory at a time.

Each layer runs unquantized, through the family's own code, on a backend that takes note of the
inputs of every matmul.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import blas

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.select import select_backend
from jetllama.models.config import Declared, ModelConfig
from jetllama.models.decoder import Layer
from jetllama.models.layers import scaled
from jetllama.models.mesh import unsplit
from jetllama.models.tensors import Tensor
from jetllama.quantization.array import Matrix
from jetllama.quantization.compensation import Inputs, quantize_compensating
from jetllama.quantization.schemes import Formats
from jetllama.step import Span
from jetllama.util.arrays import HostArray, ceil_div, pad_to, round_up
from jetllama.util.progress import track

_WINDOW = 1024  # Tokens that are run as one sequence.
_FEWEST_TOKENS = 4096
_USUAL_TOKENS = 32768


def window_length(config: ModelConfig) -> int:
    return min(_WINDOW, config.max_length)


def token_range(config: ModelConfig) -> tuple[int, int]:
    """The fewest that will do, and the most that are used. A matrix needs one for each of its inputs."""
    widest = max(config.shape(name)[-1] for name in config.tensors)
    fewest = round_up(max(_FEWEST_TOKENS, widest), window_length(config))
    return fewest, max(_USUAL_TOKENS, 2 * fewest)


@jax.jit
def _times(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight.T


@jax.jit
def _mirrored(triangle: jax.Array) -> jax.Array:
    return triangle + triangle.T - jnp.diag(jnp.diagonal(triangle))


class _Moments:
    """The sum of x.T @ x over inputs x. BLAS adds to one triangle in place, four times as fast as XLA."""

    def __init__(self, width: int) -> None:
        self._triangle = np.zeros((width, width), np.float32, order="F")

    def add(self, x: jax.Array) -> None:
        self._triangle = blas.ssyrk(1, np.asarray(x).T, beta=1, c=self._triangle, overwrite_c=True)

    def finish(self) -> Inputs:
        whole = _mirrored(self._triangle.T).block_until_ready()
        del self._triangle  # The analysis needs the room.
        return Inputs.of(whole)


@dataclass(eq=False)
class _Watched:
    """Tensors that share their inputs, stacked by rows, and the moments of those inputs."""

    tensors: Sequence[Tensor]
    weight: jax.Array
    moments: _Moments = field(init=False)

    def __post_init__(self) -> None:
        self.moments = _Moments(self.weight.shape[1])

    def multiply(self, x: jax.Array) -> jax.Array:
        self.moments.add(x)
        return jnp.asarray(_times(x, self.weight))


class _Watching:
    """A backend for `_Watched` weights. It leaves all but the matmuls to a real one."""

    def __init__(self, real: Backend) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def matmul(self, x: jax.Array, weight: _Watched, precise: bool = False) -> jax.Array:
        return weight.multiply(x)

    def grouped_matmul(
        self, x: jax.Array, weights: list[_Watched], experts: jax.Array
    ) -> jax.Array:
        inputs = np.asarray(x)
        results = np.zeros((len(x), len(weights[0].weight)), np.float32)
        for expert, weight in enumerate(weights):
            if len(rows := np.flatnonzero(np.asarray(experts) == expert)):
                padded = pad_to(inputs[rows], 1 << (len(rows) - 1).bit_length())  # To compile less.
                results[rows] = np.asarray(weight.multiply(jnp.asarray(padded)))[: len(rows)]
        return jnp.asarray(results)


class Calibration:
    def __init__(self, checkpoint: Checkpoint, formats: Formats, windows: list[list[int]]) -> None:
        """The `windows` of token ids are all of one length."""
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._formats = formats
        self._windows = np.array(windows)
        self._backend = select_backend("cpu", np.dtype("float32"), False)

    def weights(self) -> Iterator[tuple[str, Matrix]]:
        """Every tensor of the model, by name, as it is to be stored."""
        outline = self._config.outline
        left = dict.fromkeys(self._config.tensors)
        states = self._embed()
        for index in track(range(len(outline.layers)), "Calibrating"):
            watched = self._run_layer(index, states)
            while watched:  # Each is let go as soon as it is done.
                for name, matrix in self._quantize(watched.pop()):
                    del left[name]
                    yield name, matrix
        head = self._config.tensors["embedding" if self._config.tied else "head"]
        del left[head.name]
        yield head.name, self._round(head, self._head_inputs(states))
        for name in left:
            scheme = self._formats[name].scheme
            yield name, self._checkpoint.read_as(name, self._checkpoint.whole(name), scheme)

    def _read(self, tensor: Tensor) -> HostArray:
        return np.asarray(self._checkpoint.read(tensor.name, self._checkpoint.whole(tensor.name)))

    def _stack(self, tensors: Sequence[Tensor]) -> jax.Array:
        return jnp.asarray(np.concatenate(list(map(self._read, tensors)), dtype=np.float32))

    def _embed(self) -> list[jax.Array]:
        """Each window's hidden states. The table is not widened to float32, since it is large."""
        outline = self._config.outline
        (table,) = outline.embedding.table.tensors
        found = self._read(table)[self._windows].astype(np.float32)
        states = [scaled(jnp.asarray(window), outline.embedding.scale) for window in found]
        if outline.positions is None:
            return states
        positions = self._stack(outline.positions.tensors)[: self._windows.shape[1]]
        return [state + positions for state in states]

    def _load(self, block: Any, watched: list[_Watched]) -> Any:
        """A part of the outline, with its weights. Its matrices are added to `watched`."""

        def watch(tensors: Sequence[Tensor]) -> _Watched:
            watched.append(_Watched(tensors, self._stack(tensors)))
            return watched[-1]

        def load(declared: Declared) -> Any:
            tensors = declared.tensors
            if declared.kind == "vector":
                return self._stack(tensors)
            if declared.kind == "matrix":
                return watch(tensors)
            assert self._config.experts is not None
            each = len(tensors) // self._config.experts.count
            return [watch(tensors[first : first + each]) for first in range(0, len(tensors), each)]

        return jax.tree.map(load, block)

    def _run_layer(self, index: int, states: list[jax.Array]) -> list[_Watched]:
        """Replaces `states` with the layer's outputs."""
        config, backend = self._config, self._backend
        outline = config.outline
        watched: list[_Watched] = []
        layer: Layer = self._load(outline.layers[index], watched)
        length = self._windows.shape[1]
        size = backend.page_size(1, length)
        table = array("i", range(ceil_div(length, size)))
        batch = Batch.pack([Span([0] * length, length, table)], length, 1, len(table))
        batch = jax.tree.map(jnp.asarray, batch)
        rope = outline.layer_ropes[index] if outline.layer_ropes else outline.rope
        rotation = rope.rotation(batch.positions, config.head_dim)
        shapes = backend.page_shapes(len(table), config.kv_heads, size, config.head_dim, int8=False)
        pages: Pages = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        ops = cast(Backend, _Watching(backend))
        for window, state in enumerate(states):
            outputs, _ = unsplit(partial(layer, ops, state, rotation, pages, batch))
            states[window] = outputs.block_until_ready()
        return watched

    def _head_inputs(self, states: list[jax.Array]) -> Inputs:
        norm = self._load(self._config.outline.head.norm, [])
        moments = _Moments(self._config.embed)
        for state in states:
            moments.add(norm(self._backend, state))
        return moments.finish()

    def _quantize(self, watched: _Watched) -> Iterator[tuple[str, Matrix]]:
        tensors, inputs = watched.tensors, watched.moments.finish()
        del watched
        for tensor in tensors:
            yield tensor.name, self._round(tensor, inputs)

    def _round(self, tensor: Tensor, inputs: Inputs) -> Matrix:
        scheme = self._formats[tensor.name].scheme
        matrix = self._read(tensor)
        return quantize_compensating(matrix, inputs, scheme) if scheme else matrix
