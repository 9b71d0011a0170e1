"""Tensor parallelism: which shard of each tensor a device holds.

Heads, the hidden axis of the MLP or of each expert, and the vocabulary are split over the mesh's
one axis, which costs two all-reduces a layer. Every other axis is replicated.
"""

from dataclasses import dataclass

from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.models.tensors import Axis, Tensor
from jetllama.quantization.schemes import Scheme
from jetllama.util.arrays import round_up

_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class Partition:
    config: ModelConfig
    devices: int

    @property
    def kv_heads(self) -> int:
        """The KV heads on all devices together. They are repeated when devices outnumber them."""
        return max(self.config.kv_heads, self.devices)

    @property
    def vocab(self) -> int:
        """The vocabulary size on all devices together, with padding."""
        return round_up(self.config.vocab, _VOCAB_MULTIPLE * self.devices)

    def local_size(self, axis: Axis) -> int:
        """How much of an axis each device holds."""
        if not axis.is_split:
            return self.config.size(axis)
        padded = {Axis.KV_HEADS: self.kv_heads * self.config.head_dim, Axis.VOCAB: self.vocab}
        return padded.get(axis, self.config.size(axis)) // self.devices

    def _start(self, axis: Axis, device: int) -> int:
        if not axis.is_split:
            return 0
        if axis == Axis.KV_HEADS:
            return device * self.config.kv_heads // self.devices * self.config.head_dim
        return device * self.local_size(axis)

    def index(self, tensor: Tensor, device: int) -> tuple[slice, ...]:
        """The slices of a device's shard. On the vocabulary axis they may run past the end."""
        starts = {axis: self._start(axis, device) for axis in tensor.axes}
        return tuple(
            slice(starts[axis], starts[axis] + self.local_size(axis)) for axis in tensor.axes
        )


def device_counts(config: ModelConfig, available: int, scheme: Scheme | None) -> list[int]:
    """The numbers of devices, up to `available`, that the model can be split over."""
    unit = scheme.block if scheme and scheme.block else 1
    return [1] + [
        n
        for n in range(2, available + 1)
        if config.heads % n == 0
        and (config.kv_heads % n == 0 or n % config.kv_heads == 0)
        and config.mlp % (n * unit) == 0
        and config.size(Axis.EXPERT_MLP) % (n * unit) == 0
        and config.heads * config.head_dim % (n * unit) == 0
    ]


def choose_partition(
    config: ModelConfig, available: int, requested: int | None, scheme: Scheme | None
) -> Partition:
    counts = device_counts(config, available, scheme)
    if requested is not None and requested not in counts:
        raise ConfigError(
            f"{flag('tensor_parallel', requested)} cannot work with {config.heads} heads, "
            f"{config.kv_heads} KV heads and {available} device(s); "
            f"use one of {', '.join(map(str, counts))}"
        )
    return Partition(config, requested or counts[-1])
