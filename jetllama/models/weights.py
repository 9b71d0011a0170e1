"""How a family declares its tensors, and gets back blocks that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import jax

from jetllama.kernels.backend import PackedMatrix
from jetllama.models.experts import GroupedLinear
from jetllama.models.layers import Embedding, LayerNorm, Linear, RMSNorm
from jetllama.models.pooler import DenseLayer
from jetllama.models.tensors import AnyAxis, Axis, SizedAxis, Tensor, View
from jetllama.pooling import Dense


class ArrayProvider(Protocol):
    """Gives the arrays for tensors, or their shapes."""

    def vector(self, *tensors: Tensor) -> jax.Array:
        """Vectors, or small matrices, in float32 and concatenated on each device."""

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        """The matrices, stacked by rows on each device and packed for `Backend.matmul`."""

    def table(self, tensor: Tensor) -> PackedMatrix:
        """An embedding table, packed for `Backend.lookup`."""

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        """Each expert's matrices, stacked by rows and packed for `Backend.grouped_matmul`."""

    def local_size(self, axis: AnyAxis) -> int:
        """How much of an axis each device holds."""

    def whole_experts(self) -> int | None:
        """How many whole experts each device holds, or None if each holds a slice of them all."""


class Projection(NamedTuple):
    """One matrix of a `Linear`. Its label is that of the Hugging Face module.

    See `Tensor` for the other fields.
    """

    name: str
    label: str
    outputs: AnyAxis
    view: View | None = None
    suffix: str = ".weight"  # It is empty if the label is that of a parameter.
    is_small: bool = False
    unstacked_label: str | None = None

    def of_expert(self, index: int, count: int) -> "Projection":
        """One expert's projection, where the file stacks all `count` of them."""
        assert self.view is not None
        view = replace(self.view, expert=(index, count))
        return self._replace(name=f"{self.name}_{index}", view=view)


@dataclass(frozen=True)
class Weights:
    provider: ArrayProvider
    name_prefix: str = ""
    label_prefix: str = ""

    def for_layer(self, index: int, label: str) -> "Weights":
        """The `Weights` for one layer's tensors. `label` names the module list of the layers."""
        return replace(self, name_prefix=f"{index}.", label_prefix=f"{label}.{index}.")

    def _tensor(self, name: str, label: str, *axes: AnyAxis, view: View | None = None) -> Tensor:
        return Tensor(self.name_prefix + name, self.label_prefix + label, axes, view)

    def _matrices(self, projections: Sequence[Projection], inputs: AnyAxis) -> list[Tensor]:
        def matrix(p: Projection) -> Tensor:
            tensor = self._tensor(p.name, p.label + p.suffix, p.outputs, inputs, view=p.view)
            unstacked_label = p.unstacked_label and self.label_prefix + p.unstacked_label
            return replace(tensor, is_small=p.is_small, unstacked_label=unstacked_label)

        return list(map(matrix, projections))

    def parameter(self, *parts: Projection, columns: AnyAxis | None = None) -> jax.Array:
        """Declares vectors, or small matrices with `columns`, that no matmul takes. They are stacked."""
        second = () if columns is None else (columns,)
        tensors = (self._tensor(p.name, p.label, p.outputs, *second, view=p.view) for p in parts)
        return self.provider.vector(*(replace(tensor, is_small=True) for tensor in tensors))

    def embedding(self, name: str, label: str, width: AnyAxis = Axis.EMBED) -> Embedding:
        table = self.provider.table(self._tensor(name, f"{label}.weight", Axis.VOCAB, width))
        return Embedding(table, local_rows=self.provider.local_size(Axis.VOCAB))

    def head_projection(self, label: str, embedding: Embedding, *, tied: bool) -> Linear:
        """The embedding itself if it is `tied`, or else a matrix of the head's own."""
        if tied:
            return embedding.transposed()
        return self.linear(Projection("head", label, Axis.VOCAB))

    def table(self, rows: Projection) -> PackedMatrix:
        """Declares an embedding table, for `Backend.lookup`."""
        return self.provider.table(*self._matrices([rows], Axis.EMBED))

    def rms_norm(
        self,
        name: str,
        label: str,
        epsilon: float,
        over: AnyAxis = Axis.EMBED,
        view: View | None = None,
    ) -> RMSNorm:
        gain = self.provider.vector(self._tensor(name, f"{label}.weight", over, view=view))
        return RMSNorm(gain, epsilon, is_split=over.is_split)

    def layer_norm(
        self,
        name: str,
        label: str,
        epsilon: float,
        over: AnyAxis = Axis.EMBED,
        *,
        bias: bool = True,
    ) -> LayerNorm:
        gain = self.provider.vector(self._tensor(name, f"{label}.weight", over))
        offsets = self._tensor(f"{name}_bias", f"{label}.bias", over)
        return LayerNorm(gain, self.provider.vector(offsets) if bias else None, epsilon)

    def dense_layers(self, layers: Sequence[Dense], epsilon: float) -> tuple[DenseLayer, ...]:
        """Declares the layers that follow pooling. Every device has them whole."""
        built = []
        inputs: AnyAxis = Axis.EMBED
        for index, layer in enumerate(layers):
            name, outputs = f"dense_{index}", SizedAxis(layer.outputs)
            projection = Projection(name, layer.label, outputs, is_small=True)
            linear = self.linear(projection, inputs=inputs, bias=layer.bias)
            norm = None
            if layer.norm_label:
                norm = self.layer_norm(f"{name}_norm", layer.norm_label, epsilon, bias=False)
            built.append(DenseLayer(linear, norm, layer.activation))
            inputs = outputs
        return tuple(built)

    def linear(
        self, *projections: Projection, inputs: AnyAxis = Axis.EMBED, bias: bool = False
    ) -> Linear:
        """Several projections of one input become one matmul, with their results side by side."""
        biases = [
            self._tensor(
                f"{p.name}_bias",
                f"{p.label}.bias",
                p.outputs,
                view=p.view and replace(p.view, transposed=False, kernel=None),
            )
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
