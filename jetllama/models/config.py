"""A model's shape, and the tensors that it is made of."""

import math
from dataclasses import dataclass

from jetllama.errors import ConfigError
from jetllama.models.rope import Rope

# The logical axes of every tensor. Matrices are [out, in].
AXES = {
    "embedding": ("vocab", "embed"),
    "head": ("vocab", "embed"),
    "final_norm": ("embed",),
    "attention_norm": ("embed",),
    "query": ("heads", "embed"),
    "key": ("kv_heads", "embed"),
    "value": ("kv_heads", "embed"),
    "output": ("embed", "heads"),
    "mlp_norm": ("embed",),
    "gate": ("mlp", "embed"),
    "up": ("mlp", "embed"),
    "down": ("embed", "mlp"),
}
_ONCE = ("embedding", "head", "final_norm")


def kind_of(name: str) -> str:
    """A tensor is named `kind`, or `layer.kind` as in "3.query"."""
    return name.rpartition(".")[2]


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    embed: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_length: int
    rope: Rope
    norm_epsilon: float = 1e-5
    tied: bool = False

    def __post_init__(self) -> None:
        sizes = ("layers", "embed", "mlp", "heads", "kv_heads", "head_dim", "vocab", "max_length")
        for name in sizes:
            size = getattr(self, name)
            if type(size) is not int or size < 1:
                raise ConfigError(f"the model's `{name}` is {size!r}, not a positive integer")
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ConfigError(
                f"{self.heads} heads of size {self.head_dim} over {self.kv_heads} KV heads is not a "
                "Llama: heads must be a multiple of KV heads, and their size even"
            )

    def tensor_names(self) -> list[str]:
        once = [kind for kind in _ONCE if kind != "head" or not self.tied]
        each = [kind for kind in AXES if kind not in _ONCE]
        return once + [f"{layer}.{kind}" for layer in range(self.layers) for kind in each]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(
            getattr(self, axis) * (self.head_dim if axis.endswith("heads") else 1)
            for axis in AXES[kind_of(name)]
        )

    @property
    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for name in self.tensor_names())
