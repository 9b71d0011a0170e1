"""How a family declares its tensors, and gets back blocks that hold them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import jax

from jetllama.kernels.backend import PackedMatrix
from jetllama.models.layers import Embedding, Linear, RMSNorm
from jetllama.models.tensors import Axis, Tensor


class Supplier(Protocol):
    """Gives the arrays for tensors, or their shapes."""

    def vector(self, *tensors: Tensor) -> jax.Array:
        """In float32, end to end on each device."""

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        """Stacked by rows on each device."""

    def local_size(self, axis: Axis) -> int:
        """How much of an axis each device holds."""


class Projection(NamedTuple):
    """One matrix of a `Linear`. Its label is that of the Hugging Face module."""

    name: str
    label: str
    outputs: Axis


@dataclass(frozen=True)
class Weights:
    supplier: Supplier
    name_prefix: str = ""
    label_prefix: str = ""

    def of_layer(self, index: int, label: str) -> "Weights":
        """For the tensors of one layer. `label` is that of the module which lists the layers."""
        return replace(self, name_prefix=f"{index}.", label_prefix=f"{label}.{index}.")

    def _tensor(self, name: str, label: str, *axes: Axis) -> Tensor:
        return Tensor(self.name_prefix + name, self.label_prefix + label, axes)

    def embedding(self, name: str, label: str) -> Embedding:
        table = self.supplier.matrix(self._tensor(name, f"{label}.weight", Axis.VOCAB, Axis.EMBED))
        return Embedding(table, local_rows=self.supplier.local_size(Axis.VOCAB))

    def rms_norm(self, name: str, label: str, epsilon: float) -> RMSNorm:
        gain = self.supplier.vector(self._tensor(name, f"{label}.weight", Axis.EMBED))
        return RMSNorm(gain, epsilon)

    def linear(
        self, *projections: Projection, inputs: Axis = Axis.EMBED, bias: bool = False
    ) -> Linear:
        """Several projections of one input become one matmul, with their results side by side."""
        matrices = [
            self._tensor(p.name, f"{p.label}.weight", p.outputs, inputs) for p in projections
        ]
        biases = [self._tensor(f"{p.name}_bias", f"{p.label}.bias", p.outputs) for p in projections]
        return Linear(
            weight=self.supplier.matrix(*matrices),
            bias=self.supplier.vector(*biases) if bias else None,
            has_split_inputs=inputs != Axis.EMBED,
        )
