"""A tensor's declaration: all that readers, sharding and quantization need to know of it."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from jetllama.quantization.schemes import DEFAULT_SCHEME, Scheme


class Axis(StrEnum):
    """A logical axis of a tensor. HEADS and KV_HEADS count channels, head after head."""

    # These are split over devices.
    HEADS = "heads"
    KV_HEADS = "kv_heads"
    MLP = "mlp"
    EXPERT_MLP = "expert_mlp"  # Not split under expert parallelism. See `sharding.Partition`.
    VOCAB = "vocab"
    # These are replicated on every device.
    EMBED = "embed"
    HEAD_DIM = "head_dim"
    EXPERTS = "experts"
    POSITIONS = "positions"

    @property
    def is_split(self) -> bool:
        return self not in (Axis.EMBED, Axis.HEAD_DIM, Axis.EXPERTS, Axis.POSITIONS)


@dataclass(frozen=True)
class SizedAxis:
    """An axis that a family sizes for itself: `count` parts, such as heads, of `width` each."""

    count: int
    width: int = 1
    is_split: bool = False  # If so, each device has whole parts.
    # Whether devices share a part when they outnumber the parts, as with KV heads.
    repeats: bool = False


AnyAxis = Axis | SizedAxis


@dataclass(frozen=True)
class View:
    """Selects a declared tensor's rows from a Hugging Face tensor that is fused or permuted.

    The rows are `first + order`, then the same `stride` further on, and so on. With the defaults
    they are the rows from `first` up. The query of a fused [query, key, value] for each head of
    size 2 is `View(rows, order=(0, 1), stride=6)`.
    """

    stored_rows: int
    first: int = 0
    order: tuple[int, ...] = (0,)
    stride: int = 1
    expert: tuple[int, int] | None = None  # (index, count), if the tensor has an expert axis.
    transposed: bool = False  # Whether the file has [in, out].
    kernel: tuple[int, ...] | None = None  # The shape of a row in the file, if a convolution's.

    def stored_shape(self, columns: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in the file, given the size of the declared tensor's second axis, if any."""
        experts = self.expert[1:] if self.expert else ()
        if self.transposed:
            return *experts, *columns, self.stored_rows
        return *experts, self.stored_rows, *(self.kernel or columns)

    def of_matrix(self) -> "View":
        """The same rows of one matrix [out, in], in which any experts are stacked."""
        index, count = self.expert or (0, 1)
        first = index * self.stored_rows + self.first
        return View(count * self.stored_rows, first, self.order, self.stride)

    def rows(self, wanted: slice) -> NDArray[np.intp]:
        runs, offsets = np.divmod(np.arange(wanted.start, wanted.stop), len(self.order))
        return np.asarray(self.first + runs * self.stride + np.array(self.order)[offsets])


@dataclass(frozen=True)
class Tensor:
    name: str  # Its name in stored checkpoints: "head", or "3.query" in a layer.
    label: str  # Its key in a Hugging Face file.
    axes: tuple[AnyAxis, ...]  # A matrix is [out, in].
    view: View | None = None
    is_small: bool = False  # A small matrix is never quantized.
    # For an expert that `label` stacks with others: its key in files that store each one apart.
    unstacked_label: str | None = None

    @property
    def in_layer(self) -> bool:
        return "." in self.name

    def scheme(self, model_scheme: Scheme | None) -> Scheme | None:
        """This tensor's scheme in a model that is quantized to `model_scheme`.

        The embedding and head, which lose the most accuracy, are always int8. Vectors, routers and
        position embeddings are small, and are never quantized.
        """
        is_small = self.is_small or self.axes[0] in (Axis.EXPERTS, Axis.POSITIONS)
        if model_scheme is None or len(self.axes) == 1 or is_small:
            return None
        if model_scheme.only_experts and Axis.EXPERT_MLP not in self.axes:
            return None
        return DEFAULT_SCHEME if Axis.VOCAB in self.axes else model_scheme
