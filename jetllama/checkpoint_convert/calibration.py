"""Quantizes a model with GPTQ on a calibration text, with one layer in memory at a time.

Each layer runs unquantized, through the family's own code, on a backend that records the inputs of
every matmul.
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
from jetllama.models.config import ModelConfig, Placeholder
from jetllama.models.decoder import PerLayerInputs
from jetllama.models.layers import Embedding, scaled
from jetllama.models.mesh import run_unsharded
from jetllama.models.tensors import Tensor
from jetllama.quantization.array import Matrix
from jetllama.quantization.gptq import InputStatistics, quantize_gptq
from jetllama.quantization.schemes import Formats
from jetllama.step import Span
from jetllama.util.arrays import HostArray, ceil_div, pad_to, round_up
from jetllama.util.progress import track

_WINDOW = 1024  # Tokens that are run as one sequence.
_MIN_TOKENS = 4096
_DEFAULT_TOKENS = 32768


def window_length(config: ModelConfig) -> int:
    return min(_WINDOW, config.max_length)


def token_range(config: ModelConfig) -> tuple[int, int]:
    """The fewest calibration tokens that suffice, and the most that are used.

    A matrix needs at least one token for each of its input channels.
    """
    widest = max(config.shape(name)[-1] for name in config.tensors)
    fewest = round_up(max(_MIN_TOKENS, widest), window_length(config))
    return fewest, max(_DEFAULT_TOKENS, 2 * fewest)


@jax.jit
def _matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight.T


@jax.jit
def _symmetrize(triangle: jax.Array) -> jax.Array:
    return triangle + triangle.T - jnp.diag(jnp.diagonal(triangle))


class _Hessian:
    """Sums x.T @ x over inputs x. BLAS adds to one triangle in place, four times as fast as XLA."""

    def __init__(self, width: int) -> None:
        self._triangle = np.zeros((width, width), np.float32, order="F")

    def add(self, x: jax.Array) -> None:
        self._triangle = blas.ssyrk(1, np.asarray(x).T, beta=1, c=self._triangle, overwrite_c=True)

    def finish(self) -> InputStatistics:
        whole = _symmetrize(self._triangle.T).block_until_ready()
        del self._triangle  # Frees memory for the factorization.
        return InputStatistics.from_hessian(whole)


@dataclass(eq=False)
class _ObservedMatrix:
    """Tensors that share their inputs, stacked by rows, and the Hessian of those inputs."""

    tensors: Sequence[Tensor]
    weight: jax.Array
    hessian: _Hessian = field(init=False)

    def __post_init__(self) -> None:
        self.hessian = _Hessian(self.weight.shape[1])

    def multiply(self, x: jax.Array) -> jax.Array:
        self.hessian.add(x)
        return jnp.asarray(_matmul(x, self.weight))


class _ObservingBackend:
    """A backend that multiplies by `_ObservedMatrix` weights, and delegates all else."""

    def __init__(self, real: Backend) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def matmul(self, x: jax.Array, weight: _ObservedMatrix, precise: bool = False) -> jax.Array:
        return weight.multiply(x)

    linear = Backend.linear  # The form that calls `matmul`.

    def grouped_matmul(
        self, x: jax.Array, weights: list[_ObservedMatrix], experts: jax.Array
    ) -> jax.Array:
        inputs = np.asarray(x)
        results = np.zeros((len(x), len(weights[0].weight)), np.float32)
        for expert, weight in enumerate(weights):
            if len(rows := np.flatnonzero(np.asarray(experts) == expert)):
                size = 1 << (len(rows) - 1).bit_length()  # A power of two, for fewer compiles.
                padded = pad_to(inputs[rows], size)
                results[rows] = np.asarray(weight.multiply(jnp.asarray(padded)))[: len(rows)]
        return jnp.asarray(results)


class Calibration:
    def __init__(self, checkpoint: Checkpoint, formats: Formats, windows: list[list[int]]) -> None:
        """The `windows` of token ids are all of one length."""
        self._checkpoint = checkpoint
        self._config = checkpoint.config
        self._config.check_generates("calibration")
        self._formats = formats
        self._windows = np.array(windows)
        self._backend = select_backend("cpu", np.dtype("float32"), False)
        self._own_inputs: list[jax.Array] = []  # For each window, if the layers have any.
        # Each window's pages, by the layer that wrote them.
        self._shared_pages: dict[int, list[Pages]] = {}

    def weights(self) -> Iterator[tuple[str, Matrix]]:
        """Every tensor of the model, by name, as it is to be stored."""
        skeleton = self._config.skeleton
        remaining = dict.fromkeys(self._config.tensors)
        states = self._embed()
        self._own_inputs = self._per_layer_inputs(states)
        for index in track(range(len(skeleton.layers)), "Calibrating"):
            observed = self._run_layer(index, states)
            while observed:  # Popping frees each matrix as soon as it is quantized.
                for name, matrix in self._quantize(observed.pop()):
                    del remaining[name]
                    yield name, matrix
        head = self._config.tensors["embedding" if self._config.tied else "head"]
        del remaining[head.name]
        yield head.name, self._round(head, self._head_inputs(states))
        for name in remaining:
            scheme = self._formats[name].scheme
            yield name, self._checkpoint.read_as(name, self._checkpoint.whole(name), scheme)

    def _read(self, tensor: Tensor) -> HostArray:
        return np.asarray(self._checkpoint.read(tensor.name, self._checkpoint.whole(tensor.name)))

    def _stack(self, tensors: Sequence[Tensor]) -> jax.Array:
        return jnp.asarray(np.concatenate(list(map(self._read, tensors)), dtype=np.float32))

    def _look_up(self, embedding: Embedding) -> list[jax.Array]:
        """Each window's rows. The table is large, so it is not made float32."""
        (table,) = embedding.table.tensors
        found = self._read(table)[self._windows]
        return [scaled(jnp.asarray(window, jnp.float32), embedding.scale) for window in found]

    def _per_layer_inputs(self, states: list[jax.Array]) -> list[jax.Array]:
        inputs = self._config.skeleton.per_layer_inputs
        if inputs is None:
            return []
        mix: PerLayerInputs = self._load(inputs.replace(embedding=None), [])
        ops = cast(Backend, _ObservingBackend(self._backend))
        return [mix(ops, *each) for each in zip(self._look_up(inputs.embedding), states)]

    def _embed(self) -> list[jax.Array]:
        """Each window's hidden states."""
        skeleton = self._config.skeleton
        states = self._look_up(skeleton.embedding)
        if skeleton.positions is None:
            return states
        positions = self._stack(skeleton.positions.tensors)[: self._windows.shape[1]]
        return [state + positions for state in states]

    def _load(self, block: Any, observed: list[_ObservedMatrix]) -> Any:
        """Loads the weights of a block of the skeleton, and appends its matrices to `observed`."""

        def observe(tensors: Sequence[Tensor]) -> _ObservedMatrix:
            observed.append(_ObservedMatrix(tensors, self._stack(tensors)))
            return observed[-1]

        def load(placeholder: Placeholder) -> Any:
            tensors = placeholder.tensors
            if placeholder.kind == "vector":
                return self._stack(tensors)
            if placeholder.kind == "matrix":
                return observe(tensors)
            assert self._config.experts is not None
            per_expert = len(tensors) // self._config.experts.count
            return [
                observe(tensors[first : first + per_expert])
                for first in range(0, len(tensors), per_expert)
            ]

        return jax.tree.map(load, block)

    def _run_layer(self, index: int, states: list[jax.Array]) -> list[_ObservedMatrix]:
        """Replaces `states` with the layer's outputs."""
        config, backend = self._config, self._backend
        skeleton = config.skeleton
        observed: list[_ObservedMatrix] = []
        layer = self._load(skeleton.layers[index], observed)
        length = self._windows.shape[1]
        size = backend.page_size(1, length)
        table = array("i", range(ceil_div(length, size)))
        batch = Batch.pack(
            [Span([0] * length, length, [table])], length, 1, len(table), page_size=size
        )
        batch = jax.tree.map(jnp.asarray, batch)
        rope, head_dim = skeleton.rope_of(index)
        rotation = rope.rotation(batch.positions, head_dim)
        shapes = config.cache_shapes(index, backend, len(table), size, int8=False)
        blank: Pages = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        owner = skeleton.cache_owner(index)
        is_shared = index in map(skeleton.cache_owner, range(index + 1, config.layers))
        ops = cast(Backend, _ObservingBackend(backend))
        for window, state in enumerate(states):
            if self._own_inputs:
                layer = layer.replace(own_input=self._own_inputs[window][:, index])
            pages = blank if owner == index else self._shared_pages[owner][window]
            outputs, pages = run_unsharded(partial(layer, ops, state, rotation, pages, batch))
            states[window] = outputs.block_until_ready()
            if is_shared:
                self._shared_pages.setdefault(index, []).append(pages)
        return observed

    def _head_inputs(self, states: list[jax.Array]) -> InputStatistics:
        norm = self._load(self._config.skeleton.head.norm, [])
        hessian = _Hessian(self._config.embed)
        for state in states:
            hessian.add(norm(self._backend, state))
        return hessian.finish()

    def _quantize(self, observed: _ObservedMatrix) -> Iterator[tuple[str, Matrix]]:
        tensors, inputs = observed.tensors, observed.hessian.finish()
        del observed
        for tensor in tensors:
            yield tensor.name, self._round(tensor, inputs)

    def _round(self, tensor: Tensor, inputs: InputStatistics) -> Matrix:
        scheme = self._formats[tensor.name].scheme
        matrix = self._read(tensor)
        return quantize_gptq(matrix, inputs, scheme) if scheme else matrix
