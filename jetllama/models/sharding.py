"""Tensor parallelism: which part of each tensor a device holds.

Heads, the MLP's hidden axis and the vocabulary are split over the mesh's one axis, which costs two
all-reduces a layer. Every other axis is whole on every device.
"""

from dataclasses import dataclass

import jax

from jetllama.arrays import round_up
from jetllama.errors import ConfigError
from jetllama.models.config import AXES, ModelConfig, kind_of
from jetllama.quantization.schemes import Scheme

MESH_AXIS = "model"
_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class Partition:
    config: ModelConfig
    devices: int

    @property
    def kv_heads(self) -> int:
        """Over all devices. Heads are repeated when devices outnumber them."""
        return max(self.config.kv_heads, self.devices)

    @property
    def vocab(self) -> int:
        """Over all devices, with padding."""
        return round_up(self.config.vocab, _VOCAB_MULTIPLE * self.devices)

    def index(self, name: str, device: int) -> tuple[slice, ...]:
        """The device's part of a tensor. On the vocabulary axis it may run past the end."""
        c, n = self.config, self.devices
        first_kv_head = device * c.kv_heads // n
        starts_and_sizes = {
            "embed": (0, c.embed),
            "heads": (device * c.heads // n * c.head_dim, c.heads // n * c.head_dim),
            "kv_heads": (first_kv_head * c.head_dim, self.kv_heads // n * c.head_dim),
            "mlp": (device * c.mlp // n, c.mlp // n),
            "vocab": (device * self.vocab // n, self.vocab // n),
        }
        spans = (starts_and_sizes[axis] for axis in AXES[kind_of(name)])
        return tuple(slice(start, start + size) for start, size in spans)


def device_counts(config: ModelConfig, available: int, scheme: Scheme | None) -> list[int]:
    """The numbers of devices, up to `available`, that the model can be split over."""
    unit = scheme.block if scheme and scheme.block else 1
    return [1] + [
        n
        for n in range(2, available + 1)
        if config.heads % n == 0
        and (config.kv_heads % n == 0 or n % config.kv_heads == 0)
        and config.mlp % (n * unit) == 0
        and config.heads * config.head_dim % (n * unit) == 0
    ]


def choose_partition(
    config: ModelConfig, available: int, requested: int | None, scheme: Scheme | None
) -> Partition:
    counts = device_counts(config, available, scheme)
    if requested is not None and requested not in counts:
        raise ConfigError(
            f"--tensor_parallel={requested} cannot work with {config.heads} heads, "
            f"{config.kv_heads} KV heads and {available} device(s); "
            f"use one of {', '.join(map(str, counts))}"
        )
    return Partition(config, requested or counts[-1])


def sum_over_devices(x: jax.Array) -> jax.Array:
    return x if jax.lax.axis_size(MESH_AXIS) == 1 else jax.lax.psum(x, MESH_AXIS)
