"""A tensor's declaration: all that readers, sharding and quantization need to know of it."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from jetllama.quantization.schemes import DEFAULT_SCHEME, Scheme


class Axis(StrEnum):
    """HEADS and KV_HEADS count channels, head after head."""

    # These are split over devices.
    HEADS = "heads"
    KV_HEADS = "kv_heads"
    MLP = "mlp"
    EXPERT_MLP = "expert_mlp"
    VOCAB = "vocab"
    # These are whole on every device.
    EMBED = "embed"
    HEAD_DIM = "head_dim"
    EXPERTS = "experts"
    POSITIONS = "positions"

    @property
    def is_split(self) -> bool:
        return self not in (Axis.EMBED, Axis.HEAD_DIM, Axis.EXPERTS, Axis.POSITIONS)


@dataclass(frozen=True)
class View:
    """Which rows of a Hugging Face tensor are ours, where that holds more or has another order.

    Ours are `first + order`, then the same `stride` further on, and so on. With the defaults they
    are the rows from `first` up. The query of a fused [query, key, value] for each head of size 2
    is `View(rows, order=(0, 1), stride=6)`.
    """

    stored_rows: int
    first: int = 0
    order: tuple[int, ...] = (0,)
    stride: int = 1
    expert: tuple[int, int] | None = None  # Which of how many, if the tensor has an axis for them.

    def rows(self, ours: slice) -> NDArray[np.intp]:
        runs, places = np.divmod(np.arange(ours.start, ours.stop), len(self.order))
        return np.asarray(self.first + runs * self.stride + np.array(self.order)[places])


@dataclass(frozen=True)
class Tensor:
    name: str  # Ours, as stored checkpoints have it: "head", or "3.query" in a layer.
    label: str  # Its key in a Hugging Face file.
    axes: tuple[Axis, ...]  # A matrix is [out, in].
    view: View | None = None

    @property
    def in_layer(self) -> bool:
        return "." in self.name

    def scheme(self, of_model: Scheme | None) -> Scheme | None:
        """The embedding and head, which suffer most, are always int8.

        Vectors, routers and tables of positions are small, and are never quantized.
        """
        if (
            of_model is None
            or len(self.axes) == 1
            or self.axes[0] in (Axis.EXPERTS, Axis.POSITIONS)
        ):
            return None
        return DEFAULT_SCHEME if Axis.VOCAB in self.axes else of_model
