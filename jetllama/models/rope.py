"""Rotary position embeddings."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.errors import ConfigError

KINDS = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    # llama3 only: channels that turn fewer than `low` times over `original_length` positions are
    # slowed by `factor`, those that turn more than `high` times are kept, and the rest are blended.
    low: float = 1.0
    high: float = 4.0
    original_length: int = 8192

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ConfigError(
                f"RoPE scaling {self.kind!r} is not supported; only {', '.join(KINDS)}"
            )
        if not (self.theta > 0 and self.factor > 0 and self.high > self.low):
            raise ConfigError(f"the model's RoPE settings are invalid: {self}")

    def rotation(self, positions: jax.Array, head_dim: int) -> jax.Array:
        """[T, D]: cosines, then sines. Always float32: bfloat16 cannot count past 256."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        if self.kind == "linear":
            frequencies /= self.factor
        elif self.kind == "llama3":
            turns = self.original_length * frequencies / (2 * np.pi)
            kept = np.clip((turns - self.low) / (self.high - self.low), 0, 1)
            frequencies *= kept + (1 - kept) / self.factor
        angles = positions[:, None].astype(jnp.float32) * frequencies.astype(np.float32)
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
