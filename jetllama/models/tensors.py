"""A tensor's declaration: all that readers, sharding and quantization need to know of it."""

from dataclasses import dataclass
from enum import StrEnum

from jetllama.quantization.schemes import DEFAULT_SCHEME, Scheme


class Axis(StrEnum):
    """All but EMBED are split over devices. HEADS and KV_HEADS count channels, head after head."""

    EMBED = "embed"
    HEADS = "heads"
    KV_HEADS = "kv_heads"
    MLP = "mlp"
    VOCAB = "vocab"


@dataclass(frozen=True)
class Tensor:
    name: str  # Ours, as stored checkpoints have it: "head", or "3.query" in a layer.
    label: str  # Its key in a Hugging Face file.
    axes: tuple[Axis, ...]  # A matrix is [out, in].

    @property
    def in_layer(self) -> bool:
        return "." in self.name

    def scheme(self, of_model: Scheme | None) -> Scheme | None:
        """Vectors are never quantized. The embedding and head, which suffer most, are always int8."""
        if of_model is None or len(self.axes) == 1:
            return None
        return DEFAULT_SCHEME if Axis.VOCAB in self.axes else of_model
