"""Tensor parallelism: which shard of each tensor a device holds.

Heads, the hidden axis of the MLP or of each expert, and the vocabulary are split over the mesh's
one axis, which costs two all-reduces a layer. Every other axis is replicated. Experts that are too
narrow to slice are dealt out whole (expert parallelism), and the same all-reduce sums their results.
"""

import math
from dataclasses import dataclass

from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.models.tensors import Axis, Tensor
from jetllama.quantization.schemes import Scheme
from jetllama.util.arrays import round_up

_VOCAB_MULTIPLE = 128
# The TPU's grouped matmul pads a narrower slice of an expert to this many columns.
_MIN_EXPERT_SLICE = 128
_MIN_BLOCKWISE_EXPERT_SLICE = 256


@dataclass(frozen=True)
class Partition:
    config: ModelConfig
    devices: int
    # Whether each device holds some of the experts whole, rather than a slice of every one.
    expert_parallel: bool = False

    @property
    def kv_heads(self) -> int:
        """The KV heads on all devices together. They are repeated when devices outnumber them."""
        return max(self.config.kv_heads, self.devices)

    @property
    def vocab(self) -> int:
        """The vocabulary size on all devices together, with padding."""
        return round_up(self.config.vocab, _VOCAB_MULTIPLE * self.devices)

    @property
    def local_experts(self) -> int:
        """How many experts each device holds, whole or in part."""
        count = self.config.size(Axis.EXPERTS)
        return count // self.devices if self.expert_parallel else count

    def experts_on(self, device: int) -> slice:
        first = device * self.local_experts if self.expert_parallel else 0
        return slice(first, first + self.local_experts)

    def _is_split(self, axis: Axis) -> bool:
        return axis.is_split and not (axis == Axis.EXPERT_MLP and self.expert_parallel)

    def local_size(self, axis: Axis) -> int:
        """How much of an axis each device holds, in the tensors that it holds."""
        if not self._is_split(axis):
            return self.config.size(axis)
        padded = {Axis.KV_HEADS: self.kv_heads * self.config.head_dim, Axis.VOCAB: self.vocab}
        return padded.get(axis, self.config.size(axis)) // self.devices

    def parameters_per_device(self, tensor: Tensor) -> float:
        """How much of a tensor a device holds on average. A whole expert is on only one device."""
        shard = math.prod(map(self.local_size, tensor.axes))
        is_on_one_device = self.expert_parallel and Axis.EXPERT_MLP in tensor.axes
        return shard / self.devices if is_on_one_device else shard

    def _start(self, axis: Axis, device: int) -> int:
        if not self._is_split(axis):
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


def _uses_expert_parallelism(config: ModelConfig, devices: int, scheme: Scheme | None) -> bool:
    """Whether the experts divide among the devices, and slices would be too narrow or uneven.

    Slices are otherwise better, since they give every device the same work whatever the routing.
    Mixtral's token chooses 2 of 8 experts, so whole experts would leave 6 of 8 devices idle.
    """
    if config.experts is None or devices == 1 or config.experts.count % devices:
        return False
    block = scheme.block if scheme else None
    narrowest = _MIN_BLOCKWISE_EXPERT_SLICE if block else _MIN_EXPERT_SLICE
    is_uneven = config.experts.mlp % (devices * (block or 1)) != 0
    return is_uneven or config.experts.mlp // devices < narrowest


def device_counts(config: ModelConfig, available: int, scheme: Scheme | None) -> list[int]:
    """The numbers of devices, up to `available`, that the model can be split over."""
    unit = scheme.block if scheme and scheme.block else 1
    return [1] + [
        n
        for n in range(2, available + 1)
        if config.heads % n == 0
        and (config.kv_heads % n == 0 or n % config.kv_heads == 0)
        and config.mlp % (n * unit) == 0
        and (
            config.size(Axis.EXPERT_MLP) % (n * unit) == 0
            or _uses_expert_parallelism(config, n, scheme)
        )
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
    devices = requested or counts[-1]
    return Partition(config, devices, _uses_expert_parallelism(config, devices, scheme))
