"""What a model asks of a device. The methods run inside `shard_map`, on one device's share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.batch import Batch, Pages
from jetllama.quantization.array import Matrix
from jetllama.util.arrays import Leaf

NO_EXPERT = -1
PackedMatrix: TypeAlias = Any  # A pytree that only the backend which packed it understands.


class LowRank(struct.PyTreeNode):
    """Every loaded adapter's factors for one matmul, whose result is several projections side by side.

    A lower rank is padded with zeros, and so is a projection that an adapter leaves alone.
    """

    a: Leaf  # [places, projections, rank, in]
    b: Leaf  # [places, rank, out]: each column meets its own projection's part of `a`.
    widths: tuple[int, ...] = struct.field(pytree_node=False)  # Of the projections.


@dataclass(frozen=True)
class Backend(ABC):
    dtype: Any  # Of unquantized weights and pages.
    name: ClassVar[str]
    smallest_bucket: ClassVar[int] = 1
    # Whether token buckets lie between the powers of two as well. Each is one more program to
    # compile, and repays that where a padding row costs as much as a real one.
    fine_buckets: ClassVar[bool] = False

    @property
    def activation_dtype(self) -> Any:
        return self.dtype

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """An array that will live long."""
        return jnp.zeros(shape, dtype)

    @abstractmethod
    def page_size(self, sequences: int, length: int) -> int:
        """Tokens to a page, in a cache for `sequences` of up to `length` tokens."""

    @abstractmethod
    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        """One layer's cache, as shapes."""

    @abstractmethod
    def pack(self, weight: Matrix) -> PackedMatrix:
        """Turns a host matrix [out, in] into what `matmul` takes."""

    def pack_table(self, weight: Matrix, tied: bool) -> PackedMatrix:
        """As `pack`, for `lookup`. If the table is `tied` to the head, `matmul` takes it too."""
        return self.pack(weight)

    @abstractmethod
    def matmul(self, x: jax.Array, weight: PackedMatrix, precise: bool = False) -> jax.Array:
        """x [T, in] times the weight's transpose. A `precise` result, for logits, is float32."""

    @abstractmethod
    def pack_experts(self, stacked: Matrix, count: int) -> PackedMatrix:
        """Turns `count` matrices of one shape, stacked by rows, into what `grouped_matmul` takes."""

    @abstractmethod
    def grouped_matmul(self, x: jax.Array, weights: PackedMatrix, experts: jax.Array) -> jax.Array:
        """As `matmul`, but row n meets only the matrix experts[n]. With NO_EXPERT, it gives zeros.

        A matrix that no row has chosen is not read.
        """

    @abstractmethod
    def add_low_rank(
        self, y: jax.Array, x: jax.Array, factors: LowRank, lora_slots: jax.Array
    ) -> jax.Array:
        """y [T, out], with x [T, in] through the adapter in places[t] added to row t.

        A row with NO_ADAPTER is unchanged.
        """

    @abstractmethod
    def lookup(self, weight: PackedMatrix, ids: jax.Array) -> jax.Array:
        """Rows of a table."""

    @abstractmethod
    def rms_norm(self, x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
        """Each row of x [T, E], divided by its root mean square and multiplied by `gain`."""

    def row_sums(self, x: jax.Array) -> jax.Array:
        """[T, 1], of float32 x [T, n]. Models use this since XLA's order of adding depends on T."""
        return x.sum(axis=-1, keepdims=True)

    @abstractmethod
    def swiglu(self, gate_and_up: jax.Array) -> jax.Array:
        """silu(gate) * up, which are the two halves of each row."""

    @abstractmethod
    def attend(
        self,
        qkv: jax.Array,
        rotation: jax.Array,
        pages: Pages,
        batch: Batch,
        *,
        window: int | None = None,
        softcap: float | None = None,
    ) -> tuple[jax.Array, Pages]:
        """Rotates qkv [T, H + 2K, D], caches its keys and values, and attends: [T, H, D].

        All writes come before any read, so one sequence may read what another writes in the same
        batch. Padding rows write nothing and come out as zeros. Stale slots may hold anything.

        `window` and `softcap` are static. With a window, the token at position p sees positions
        p - window < j <= p. Slots that none of a sequence's new tokens sees count as stale, and so
        do the table's entries for pages wholly before the window, which are not read. With a cap,
        each score becomes softcap * tanh(score / softcap), after the scale of 1 / sqrt(D) and
        before the mask.
        """


def check_window_and_cap(window: int | None, softcap: float | None) -> None:
    """Refuses a zero, which some configs use for "none" and which would give no number here."""
    if window is not None and window < 1:
        raise ValueError(f"`window` is {window}; use 1 or more, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`softcap` is {softcap}; use a finite number above 0, or None")
