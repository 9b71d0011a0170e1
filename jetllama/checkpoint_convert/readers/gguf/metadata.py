"""What a GGUF file says of its model: its metadata, and the tensors that hold settings."""

from typing import Any

import numpy as np

from jetllama.checkpoint_convert.readers.gguf.header import Header
from jetllama.checkpoint_convert.readers.gguf.weights import GgufWeight
from jetllama.errors import ConfigError, flag

_LIMITS = {  # Tables of these sizes are made before any tensor's shape is checked.
    "embedding_length": 1 << 18,
    "attention.key_length": 1 << 12,
    "ssm.inner_size": 1 << 18,
}
_MAX_EXPERTS = 1 << 17  # In all layers together.
_MAX_FACTORS = 1 << 11


class Metadata:
    """The metadata by its keys without the architecture's prefix."""

    def __init__(self, header: Header) -> None:
        self.architecture = str(header.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._values = {key.removeprefix(prefix): value for key, value in header.metadata.items()}
        self.tensors = header.tensors

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    @property
    def layers(self) -> int:
        """Without the blocks at the end that predict further tokens."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def check_is_language_model(self) -> None:
        if self.get("general.type") == "adapter":
            raise ConfigError(
                f"this GGUF file is an adapter; {flag('lora')} takes adapters as PEFT saves them"
            )
        lacking = {
            "attention that is not causal": self.get("attention.causal") is False,
            "Hadamard-rotated weights": "prism.hadamard.version" in self._values,
            "a bias on its head": "output.bias" in self.tensors,
        }
        for what, is_present in lacking.items():
            if is_present:
                raise ConfigError(f"unsupported architecture: this GGUF file has {what}")

    def check_sizes(self) -> None:
        """Refuses sizes that would take long or much memory merely to be found wrong."""
        if not 0 < self.layers <= self["block_count"] <= len(self.tensors):
            raise ConfigError(
                "this GGUF file has too few tensors for its layers; download it again"
            )
        for key, limit in (_LIMITS | {"expert_count": _MAX_EXPERTS // self.layers}).items():
            if np.max(self.get(key, 0)) > limit:
                raise ConfigError(f"this GGUF file's {key} is over {limit}; download it again")

    def for_each_layer(self, key: str) -> list[Any]:
        """A value that is given once, or else for each layer."""
        value = self[key]
        if not isinstance(value, np.ndarray):
            return [value] * self.layers
        if len(value) < self.layers:
            raise ConfigError(f"this GGUF file's {key} is shorter than its {self.layers} layers")
        return list(value[: self.layers].tolist())

    def for_all_layers(self, key: str) -> Any:
        """A value that may be given for each layer, as long as they are all the same."""
        first, *others = self.for_each_layer(key)
        if any(other is not first and other != first for other in others):
            raise ConfigError(f"unsupported architecture: its layers differ in {key}")
        return first

    def renamed(self, names: dict[str, str]) -> dict[str, Any]:
        """The values that the file has of these keys, under their new names."""
        return {new: self.for_all_layers(key) for key, new in names.items() if key in self._values}

    def take_factors(self, label: str) -> list[float] | None:
        """Removes a tensor of RoPE's factors from `tensors`, and returns its values."""
        stored = self.tensors.pop(label, None)
        if stored is None:
            return None
        if len(stored.shape) != 1 or stored.shape[0] > _MAX_FACTORS:
            raise ConfigError(f"tensor {label} has shape {stored.shape}, which no RoPE has")
        weight = GgufWeight.checked(label, stored)
        factors = np.asarray(weight.read((slice(0, stored.shape[0]),)), np.float64)
        if not (factors > 0).all():
            raise ConfigError(f"tensor {label} has values that are not above 0")
        return list(factors.tolist())
