"""How a family declares its tensors, and gets back blocks that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import jax

from jetllama.kernels.backend import PackedMatrix
from jetllama.models.experts import GroupedLinear
from jetllama.models.layers import Embedding, LayerNorm, Linear, RMSNorm
from jetllama.models.tensors import Axis, Tensor, View


class ArrayProvider(Protocol):
    """Gives the arrays for tensors, or their shapes."""

    def vector(self, *tensors: Tensor) -> jax.Array:
        """The vectors in float32, concatenated on each device."""

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        """The matrices, stacked by rows on each device and packed for `Backend.matmul`."""

    def table(self, tensor: Tensor) -> PackedMatrix:
        """An embedding table, packed for `Backend.lookup`."""

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        """Each expert's matrices, stacked by rows and packed for `Backend.grouped_matmul`."""

    def local_size(self, axis: Axis) -> int:
        """How much of an axis each device holds."""

    def whole_experts(self) -> int | None:
        """How many whole experts each device holds, or None if each holds a slice of them all."""


class Projection(NamedTuple):
    """One matrix of a `Linear`. Its label is that of the Hugging Face module."""

    name: str
    label: str
    outputs: Axis
    view: View | None = None


@dataclass(frozen=True)
class Weights:
    provider: ArrayProvider
    name_prefix: str = ""
    label_prefix: str = ""

    def for_layer(self, index: int, label: str) -> "Weights":
        """The `Weights` for one layer's tensors. `label` names the module list of the layers."""
        return replace(self, name_prefix=f"{index}.", label_prefix=f"{label}.{index}.")

    def _tensor(self, name: str, label: str, *axes: Axis, view: View | None = None) -> Tensor:
        return Tensor(self.name_prefix + name, self.label_prefix + label, axes, view)

    def _matrices(self, projections: Sequence[Projection], inputs: Axis) -> list[Tensor]:
        return [
            self._tensor(p.name, f"{p.label}.weight", p.outputs, inputs, view=p.view)
            for p in projections
        ]

    def embedding(self, name: str, label: str) -> Embedding:
        table = self.provider.table(self._tensor(name, f"{label}.weight", Axis.VOCAB, Axis.EMBED))
        return Embedding(table, local_rows=self.provider.local_size(Axis.VOCAB))

    def table(self, rows: Projection) -> PackedMatrix:
        """Declares an embedding table, for `Backend.lookup`."""
        return self.provider.table(*self._matrices([rows], Axis.EMBED))

    def rms_norm(self, name: str, label: str, epsilon: float, over: Axis = Axis.EMBED) -> RMSNorm:
        return RMSNorm(self.provider.vector(self._tensor(name, f"{label}.weight", over)), epsilon)

    def layer_norm(self, name: str, label: str, epsilon: float) -> LayerNorm:
        gain = self.provider.vector(self._tensor(name, f"{label}.weight", Axis.EMBED))
        bias = self.provider.vector(self._tensor(f"{name}_bias", f"{label}.bias", Axis.EMBED))
        return LayerNorm(gain, bias, epsilon)

    def linear(
        self, *projections: Projection, inputs: Axis = Axis.EMBED, bias: bool = False
    ) -> Linear:
        """Several projections of one input become one matmul, with their results side by side."""
        biases = [
            self._tensor(f"{p.name}_bias", f"{p.label}.bias", p.outputs, view=p.view)
            for p in projections
        ]
        return Linear(
            weight=self.provider.matrix(*self._matrices(projections, inputs)),
            bias=self.provider.vector(*biases) if bias else None,
            has_split_inputs=inputs.is_split,
        )

    def experts(
        self, each: Sequence[Sequence[Projection]], inputs: Axis = Axis.EMBED
    ) -> GroupedLinear:
        """Declares each expert's projections, which are fused as in `linear`."""
        weight = self.provider.experts([self._matrices(one, inputs) for one in each])
        return GroupedLinear(weight, local_experts=self.provider.whole_experts())
