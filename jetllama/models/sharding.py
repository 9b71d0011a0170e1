"""Tensor parallelism: which shard of each tensor a device holds.

Heads, the hidden axis of the MLP or of each expert, and the vocabulary are split over the mesh's
one axis, which costs two all-reduces a layer. Every other axis is replicated. Experts that are too
narrow to slice are dealt out whole (expert parallelism), and the same all-reduce sums their results.
"""

import math
from dataclasses import dataclass

from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.models.tensors import AnyAxis, Axis, SizedAxis, Tensor
from jetllama.quantization.schemes import Scheme
from jetllama.util.arrays import round_up

_VOCAB_MULTIPLE = 128
# The TPU's grouped matmul pads a narrower slice of an expert to this many columns.
_MIN_EXPERT_SLICE = 128
_MIN_BLOCKWISE_EXPERT_SLICE = 256


def _in_parts(config: ModelConfig, axis: AnyAxis) -> SizedAxis:
    """The axis as its parts, which are never cut."""
    if isinstance(axis, SizedAxis):
        return axis
    if axis == Axis.HEADS:
        return SizedAxis(config.heads, config.head_dim, is_split=True)
    if axis == Axis.KV_HEADS:
        return SizedAxis(config.kv_heads, config.head_dim, is_split=True, repeats=True)
    return SizedAxis(config.size(axis), is_split=axis.is_split)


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

    def _is_split(self, axis: AnyAxis) -> bool:
        return axis.is_split and not (axis == Axis.EXPERT_MLP and self.expert_parallel)

    def local_size(self, axis: AnyAxis) -> int:
        """How much of an axis each device holds, in the tensors that it holds."""
        if not self._is_split(axis):
            return self.config.size(axis)
        if axis == Axis.VOCAB:
            return self.vocab // self.devices
        parts = _in_parts(self.config, axis)
        return max(parts.count // self.devices, 1) * parts.width

    def parameters_per_device(self, tensor: Tensor) -> float:
        """How much of a tensor a device holds on average. A whole expert is on only one device."""
        shard = math.prod(map(self.local_size, tensor.axes))
        is_expert = Axis.EXPERT_MLP in tensor.axes and not tensor.is_small
        is_on_one_device = self.expert_parallel and is_expert
        return shard / self.devices if is_on_one_device else shard

    def _start(self, axis: AnyAxis, device: int) -> int:
        if not self._is_split(axis):
            return 0
        if (parts := _in_parts(self.config, axis)).repeats:
            return device * parts.count // self.devices * parts.width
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
    cuts = set()  # Each split axis, and the multiple that a device's share of it must be.
    for tensor in config.tensors.values():
        own = tensor.scheme(scheme)
        multiples = 1, (own and own.block) or 1
        cuts |= {cut for cut in zip(tensor.axes, multiples) if cut[0].is_split}

    def divides(axis: AnyAxis, multiple: int, n: int) -> bool:
        if axis == Axis.VOCAB:  # It is padded.
            return True
        if axis == Axis.EXPERT_MLP and _uses_expert_parallelism(config, n, scheme):
            return True
        parts = _in_parts(config, axis)
        if parts.repeats and n % parts.count == 0:
            return True
        return parts.count % n == 0 and config.size(axis) % (n * multiple) == 0

    return [1] + [n for n in range(2, available + 1) if all(divides(*cut, n) for cut in cuts)]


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
