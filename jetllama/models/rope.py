"""Rotary position embeddings."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jetllama.errors import ConfigError
from jetllama.util.arrays import Leaf

KINDS = ("default", "linear", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    # For llama3 and yarn. Channels that rotate fewer than `low` times in `original_length`
    # positions are slowed by `factor`, those that rotate more than `high` times are unchanged, and
    # the rest are interpolated.
    low: float = 1.0
    high: float = 4.0
    original_length: int = 8192
    magnitude: float = 1.0  # Scales the rotated channels. Only yarn and longrope change it.
    turned: int | None = None  # `rotary_dim`: how many of a head's channels rotate, if not all.
    divisors: tuple[float, ...] = ()  # Divide the frequencies: GGUF's form of Llama 3's scaling.
    # For longrope, these take their place throughout a sequence that is over `original_length`.
    long_divisors: tuple[float, ...] = ()
    truncated: bool = True  # Whether yarn's ramp starts and ends at whole channels.

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ConfigError(
                f"RoPE scaling {self.kind!r} is not supported; only {', '.join(KINDS)}"
            )
        numbers: tuple[float, ...] = (self.theta, self.factor, self.low, self.high, self.magnitude)
        numbers += (*self.divisors, *self.long_divisors)
        is_usable = all(0 < number < math.inf for number in (*numbers, self.original_length))
        if not (is_usable and self.theta > 1 and self.high >= self.low):
            raise ConfigError(f"the model's RoPE settings are invalid: {self!s:.200}")

    @property
    def long_after(self) -> int | None:
        """The length past which a whole sequence has other frequencies, if there is one."""
        return self.original_length if self.long_divisors else None

    def channel_order(self, head_dim: int) -> tuple[int, ...]:
        """The `rope_channel_order` of a file that pairs the halves of the channels that turn."""
        return rope_channel_order(head_dim, self.turned or head_dim, interleaved=False)

    def rotation(
        self, positions: jax.Array, head_dim: int, is_long: jax.Array | None = None
    ) -> jax.Array:
        """Returns [T, D]: cosines, then sines. In float32, since bfloat16 cannot count past 256.

        Channel i is paired with i + D / 2. Pairs that do not rotate come last, with frequency 0.
        `is_long` [T] tells the tokens of sequences that are past `long_after`.
        """
        channels = head_dim if self.turned is None else self.turned
        rotating = self._frequencies(channels, self.divisors)
        padding = (0, head_dim // 2 - len(rotating))
        frequencies: Leaf = np.pad(rotating, padding).astype(np.float32)
        if is_long is not None:
            slower = np.pad(self._frequencies(channels, self.long_divisors), padding)
            frequencies = jnp.where(is_long[:, None], slower.astype(np.float32), frequencies)
        angles = positions[:, None].astype(jnp.float32) * frequencies
        rotation = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        if self.magnitude == 1:
            return rotation
        magnitudes = np.pad(np.full(len(rotating), self.magnitude), padding, constant_values=1)
        return rotation * np.tile(magnitudes, 2).astype(np.float32)

    def _frequencies(self, channels: int, divisors: tuple[float, ...]) -> NDArray[np.float64]:
        frequencies = self.theta ** -(np.arange(0, channels, 2) / channels)
        if divisors:
            frequencies = frequencies / np.array(divisors)
        if self.kind in ("default", "longrope"):
            return np.asarray(frequencies)
        if self.kind == "linear":
            return np.asarray(frequencies / self.factor)
        if self.kind == "llama3":
            rotations = self.original_length * frequencies / (2 * np.pi)
            ramp = (self.high - self.low) or 1e-9  # Llama 4 Scout's is a step.
            kept = np.clip((rotations - self.low) / ramp, 0, 1)
        else:
            kept = self._kept_by_yarn(channels)
        return np.asarray(frequencies * (kept + (1 - kept) / self.factor))

    def _kept_by_yarn(self, channels: int) -> NDArray[np.float64]:
        """The share of each frequency left unscaled. YaRN ramps it by index, not by rotations."""

        def pair_index(rotations: float) -> float:
            return (
                channels
                / 2
                * math.log(self.original_length / (2 * math.pi * rotations), self.theta)
            )

        first, last = pair_index(self.high), pair_index(self.low)
        if self.truncated:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, channels - 1)
        slowed = (np.arange(channels // 2) - first) / (last - first or 0.001)
        return np.asarray(1 - np.clip(slowed, 0, 1))


NO_ROPE = Rope(turned=0)


def rope_channel_order(head_dim: int, rotary_dim: int, *, interleaved: bool) -> tuple[int, ...]:
    """The order of a head's channels that pairs them as `Rope.rotation` expects.

    In the file, the first `rotary_dim` channels rotate. If `interleaved`, each is paired with its
    neighbour. Otherwise their first half is paired with their second.
    """
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ConfigError(f"RoPE cannot turn {rotary_dim} of a head's {head_dim} channels")
    if interleaved:
        left, right = range(0, rotary_dim, 2), range(1, rotary_dim, 2)
    else:
        left, right = range(rotary_dim // 2), range(rotary_dim // 2, rotary_dim)
    middle = (rotary_dim + head_dim) // 2
    return (*left, *range(rotary_dim, middle), *right, *range(middle, head_dim))
