"""The shapes that the attention kernels share.

A page's values are [K, tokens, width], and each row is a key and then its value. Int8 pages also
have scales [K, 2, tokens], for keys and for values. The scales multiply scores and softmax weights,
so that the rows themselves reach the MXU unscaled.

A *strip* is 128 tokens of a page, the unit in which the kernels fetch and compute. A page is one
strip, unless the page table would outgrow scalar memory.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jetllama.util.arrays import round_up

Ref: TypeAlias = Any  # Pallas's view of an array in a kernel. JAX exports no type for it.
Scalar: TypeAlias = Any  # An int, or an int32 on the scalar unit.

LANES, SUBLANES = 128, 8  # The shape of a vector register, in 32-bit words.
STRIP = 128
MASKED = -1e30  # The score of a masked slot. It is finite, so that differences are too.

_LOG2_E = math.log2(math.e)


def padded_head_dim(head_dim: int) -> int:
    """The lanes that a head takes: half a register, or whole ones."""
    return LANES // 2 if head_dim <= LANES // 2 else round_up(head_dim, LANES)


@dataclass(frozen=True)
class Geometry:
    """The static shapes and options of one device's attention call."""

    kv_heads: int
    group: int  # Query heads per KV head.
    head_dim: int
    page_size: int
    dtype: Any  # The type of activations, and of pages that are not quantized.
    quantized: bool
    window: int | None
    softcap: float | None

    @property
    def head_lanes(self) -> int:
        return padded_head_dim(self.head_dim)

    @property
    def narrow(self) -> bool:
        """Whether two heads fit in a register."""
        return self.head_lanes < LANES

    @property
    def register_lanes(self) -> int:
        """The lanes of one head in registers of its own. A narrow head is repeated to fill one."""
        return max(self.head_lanes, LANES)

    @property
    def page_dtype(self) -> Any:
        return jnp.dtype(jnp.int8 if self.quantized else self.dtype)

    def strip_bytes(self, kv_heads: int) -> int:
        return int(kv_heads * STRIP * 2 * self.head_lanes * self.page_dtype.itemsize)

    def padded_heads(self, kv_heads: int) -> int:
        """Rounds a count of narrow heads up to an even number, so that registers are whole."""
        return round_up(kv_heads, 2) if self.narrow else kv_heads

    def heads_per_step(self, limit: int) -> int:
        """How many KV heads a grid step takes: at most `limit`, if their columns split that way."""
        counts = [n for n in range(1, self.kv_heads) if self.kv_heads % n == 0]
        possible = [n for n in counts if self.padded_heads(n) == n] + [self.kv_heads]
        return max((n for n in possible if n <= limit), default=possible[0])

    @property
    def query_scale(self) -> float:
        """Scores are in units of log 2, because the chip's exponential has base 2."""
        return _LOG2_E / math.sqrt(self.head_dim)

    def apply_softcap(self, scores: jax.Array) -> jax.Array:
        if self.softcap is None:
            return scores
        cap = self.softcap * _LOG2_E
        return cap * jnp.tanh(scores * (1 / cap))

    def window_start(self, position: Scalar) -> Scalar:
        """The first position that the token at `position` attends to."""
        return 0 if self.window is None else jnp.maximum(position - self.window + 1, 0)

    def visible(self, distance: jax.Array) -> jax.Array:
        """Whether a token attends to the slots that lie `distance` positions before its own."""
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)

    def dot_keys(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """Q @ K.T: [rows, lanes] and [tokens, lanes] give float32 [rows, tokens]."""
        return self._dot(queries, keys, contracted=1)

    def dot_values(self, weights: jax.Array, values: jax.Array) -> jax.Array:
        """P @ V: [rows, tokens] and [tokens, lanes] give float32 [rows, lanes]."""
        return self._dot(weights, values, contracted=0)

    def _dot(self, left: jax.Array, right: jax.Array, contracted: int) -> jax.Array:
        return lax.dot_general(
            left.astype(self.dtype),
            right.astype(self.dtype),
            (((1,), (contracted,)), ((), ())),
            precision=lax.Precision.HIGHEST if self.dtype == jnp.float32 else None,
            preferred_element_type=jnp.float32,
        )


def quotient(number: Scalar, power_of_two: int) -> Scalar:
    """Divides with one shift. `//` spends several operations on signs, on a busy scalar unit."""
    return number >> (power_of_two.bit_length() - 1)


def remainder(number: Scalar, power_of_two: int) -> Scalar:
    return number & (power_of_two - 1)


def reciprocal(x: jax.Array) -> jax.Array:
    """1 / x, without the operations that would get zeros and infinities right."""
    return jnp.asarray(pl.reciprocal(x, full_range=False))


def row_index(shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, 0)


def lane_index(shape: tuple[int, ...]) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, 1)


def split_lanes(x: jax.Array, lanes: int = LANES) -> list[jax.Array]:
    return [x[:, first : first + lanes] for first in range(0, x.shape[1], lanes)]


def join_lanes(parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts, axis=1)


def repeat_lanes(x: jax.Array, lanes: int) -> jax.Array:
    """Repeats whole registers side by side, which costs nothing."""
    return join_lanes([x] * (lanes // x.shape[1]))
