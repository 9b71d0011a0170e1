"""The cases of `jetllama check` that multiply: plain weights, experts and LoRA adapters."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jetllama.analysis.check import reference
from jetllama.analysis.check.reference import Floats
from jetllama.analysis.check.sizes import Sizes, random_normal
from jetllama.analysis.check.timing import KernelCall
from jetllama.analysis.floors import Work
from jetllama.engine.layout import nbytes
from jetllama.kernels.backend import NO_EXPERT, Backend, LoraWeights
from jetllama.quantization.array import Matrix
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import STORED_SCHEMES
from jetllama.step import NO_ADAPTER
from jetllama.util.arrays import HostArray

_EXPERTS = 8
_LORA_SLOTS = 4
_LORA_RANK = 16


@lru_cache(maxsize=1)  # Cases that share a weight are neighbours.
def _weight(shape: tuple[int, int], scheme: str | None) -> Matrix:
    weight = random_normal(*shape)
    return quantize(weight, STORED_SCHEMES[scheme]) if scheme else weight


@dataclass(frozen=True)
class MatmulCase:
    """Activations times a plain or quantized weight."""

    sizes: Sizes
    scheme: str | None
    rows: int

    @property
    def weight(self) -> Matrix:
        return _weight(self.sizes.weight, self.scheme)

    @property
    def name(self) -> str:
        return f"matmul, {self.scheme or 'bfloat16'}, {self.rows} rows"

    @property
    def work(self) -> Work:
        channels, columns = self.weight.shape
        return Work(bytes_read=nbytes(self.weight), flops=2 * self.rows * channels * columns)

    def _activations(self) -> HostArray:
        return random_normal(self.rows, self.weight.shape[1])

    def expected_results(self) -> list[Floats]:
        x: Floats = self._activations().astype(np.float32)
        return [x @ reference.dequantize(self.weight).T]

    def call(self, backend: Backend, timing_only: bool = False) -> KernelCall:
        """The kernel and its inputs. `timing_only` is unused: a matmul has no cache to fill."""

        def kernel(inputs: tuple[jax.Array, Any], state: None, _: None) -> tuple[jax.Array, None]:
            return backend.matmul(*inputs), state

        x = self._activations().astype(backend.activation_dtype)
        return KernelCall(kernel, inputs=(x, backend.pack(self.weight)))


@dataclass(frozen=True)
class ExpertsCase(MatmulCase):
    """The weight's rows, split among experts. One expert has no row, and some rows no expert."""

    @property
    def name(self) -> str:
        return f"experts, {self.scheme or 'bfloat16'}, {self.rows} rows"

    @property
    def _experts(self) -> HostArray:
        return np.random.default_rng(0).integers(NO_EXPERT, _EXPERTS - 1, self.rows, np.int32)

    @property
    def work(self) -> Work:
        chosen = self._experts[self._experts != NO_EXPERT]
        channels, columns = self.weight.shape
        return Work(
            bytes_read=nbytes(self.weight) * len(set(chosen)) / _EXPERTS,
            flops=2 * len(chosen) * channels * columns / _EXPERTS,
        )

    def expected_results(self) -> list[Floats]:
        (by_every_expert,) = super().expected_results()
        own = by_every_expert.reshape(self.rows, _EXPERTS, -1)[np.arange(self.rows), self._experts]
        return [np.where(self._experts[:, None] == NO_EXPERT, 0, own)]

    def call(self, backend: Backend, timing_only: bool = False) -> KernelCall:
        def kernel(inputs: tuple[Any, Any], state: None, experts: Any) -> tuple[jax.Array, None]:
            return backend.grouped_matmul(*inputs, experts), state

        x = self._activations().astype(backend.activation_dtype)
        packed = backend.pack_experts(self.weight, _EXPERTS)
        return KernelCall(kernel, inputs=(x, packed), shared=self._experts)


@dataclass(frozen=True)
class LoraCase:
    """Rows of several adapters, and of none, through a matmul of two fused projections."""

    sizes: Sizes
    rows: int

    @property
    def name(self) -> str:
        return f"adapters, {self.rows} rows"

    @property
    def _weights(self) -> LoraWeights:
        channels, columns = self.sizes.weight
        a = random_normal(_LORA_SLOTS, 2, _LORA_RANK, columns)
        b = random_normal(_LORA_SLOTS, _LORA_RANK, channels)
        return LoraWeights(a, b, widths=(channels // 4, channels - channels // 4))

    @property
    def _lora_slots(self) -> HostArray:
        return (NO_ADAPTER + np.arange(self.rows) % (_LORA_SLOTS + 1)).astype(np.int32)

    def _inputs(self) -> tuple[HostArray, HostArray]:
        """The base matmul's result, and its input."""
        channels, columns = self.sizes.weight
        return random_normal(self.rows, channels), random_normal(self.rows, columns)

    @property
    def work(self) -> Work:
        channels, columns = self.sizes.weight
        return Work(nbytes(self._weights), 2 * self.rows * _LORA_RANK * (2 * columns + channels))

    def expected_results(self) -> list[Floats]:
        weights = self._weights
        y, x, a, b = (
            np.array(each, np.float32) for each in (*self._inputs(), weights.a, weights.b)
        )
        for slot in range(_LORA_SLOTS):
            own = self._lora_slots == slot
            parts = np.split(b[slot], weights.widths[:1], axis=1)
            y[own] += np.hstack([x[own] @ down.T @ up for down, up in zip(a[slot], parts)])
        return [y]

    def call(self, backend: Backend, timing_only: bool = False) -> KernelCall:
        def kernel(inputs: tuple[Any, Any, Any], state: None, slots: Any) -> tuple[jax.Array, None]:
            return backend.add_low_rank(*inputs, slots), state

        y, x = (each.astype(backend.activation_dtype) for each in self._inputs())
        return KernelCall(kernel, inputs=(y, x, self._weights), shared=self._lora_slots)
