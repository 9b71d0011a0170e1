"""Rotary position embeddings."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jetllama.errors import ConfigError

KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    # llama3 and yarn: channels that turn fewer than `low` times over `original_length` positions are
    # slowed by `factor`, those that turn more than `high` times are kept, and the rest are blended.
    low: float = 1.0
    high: float = 4.0
    original_length: int = 8192
    magnitude: float = 1.0  # Of the turned channels. Only yarn changes it.
    turned: int | None = None  # How many of a head's channels turn, if not all.
    divisors: tuple[float, ...] = ()  # Of the frequencies. GGUF holds Llama 3's scaling as these.

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ConfigError(
                f"RoPE scaling {self.kind!r} is not supported; only {', '.join(KINDS)}"
            )
        numbers = (self.theta, self.factor, self.low, self.high, self.magnitude, *self.divisors)
        is_usable = all(0 < number < math.inf for number in (*numbers, self.original_length))
        if not (is_usable and self.theta > 1 and self.high > self.low):
            raise ConfigError(f"the model's RoPE settings are invalid: {self!s:.200}")

    def rotation(self, positions: jax.Array, head_dim: int) -> jax.Array:
        """[T, D]: cosines, then sines. Always float32: bfloat16 cannot count past 256.

        Channel i turns with i + D / 2. The pairs that do not turn are the last, at a frequency of 0.
        """
        turning = self._frequencies(head_dim if self.turned is None else self.turned)
        still = (0, head_dim // 2 - len(turning))
        frequencies = np.pad(turning, still).astype(np.float32)
        angles = positions[:, None].astype(jnp.float32) * frequencies
        rotation = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        if self.magnitude == 1:
            return rotation
        magnitudes = np.pad(np.full(len(turning), self.magnitude), still, constant_values=1)
        return rotation * np.tile(magnitudes, 2).astype(np.float32)

    def _frequencies(self, channels: int) -> NDArray[np.float64]:
        frequencies = self.theta ** -(np.arange(0, channels, 2) / channels)
        if self.divisors:
            frequencies = frequencies / np.array(self.divisors)
        if self.kind == "default":
            return np.asarray(frequencies)
        if self.kind == "linear":
            return np.asarray(frequencies / self.factor)
        if self.kind == "llama3":
            turns = self.original_length * frequencies / (2 * np.pi)
            kept = np.clip((turns - self.low) / (self.high - self.low), 0, 1)
        else:
            kept = self._kept_by_yarn(channels)
        return np.asarray(frequencies * (kept + (1 - kept) / self.factor))

    def _kept_by_yarn(self, channels: int) -> NDArray[np.float64]:
        """YaRN blends by a pair's number, where Llama 3 blends by its turns."""

        def pair_that_turns(times: float) -> float:
            return channels / 2 * math.log(self.original_length / (2 * math.pi * times), self.theta)

        first = max(math.floor(pair_that_turns(self.high)), 0)
        last = min(math.ceil(pair_that_turns(self.low)), channels - 1)
        slowed = (np.arange(channels // 2) - first) / (last - first or 0.001)
        return np.asarray(1 - np.clip(slowed, 0, 1))


NO_ROPE = Rope(turned=0)


def head_order(head_dim: int, turned: int, *, interleaved: bool) -> tuple[int, ...]:
    """Reorders a head whose first `turned` channels turn, so that they pair as `rotation` has them.

    In the file, each turns with its neighbour if they are `interleaved`, and otherwise the first
    half of them turns with the second.
    """
    if turned % 2 or not 0 < turned <= head_dim:
        raise ConfigError(f"RoPE cannot turn {turned} of a head's {head_dim} channels")
    if interleaved:
        left, right = range(0, turned, 2), range(1, turned, 2)
    else:
        left, right = range(turned // 2), range(turned // 2, turned)
    middle = (turned + head_dim) // 2
    return (*left, *range(turned, middle), *right, *range(middle, head_dim))
