"""The operations that a model needs. They run inside `shard_map`, on one device's shard."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.activations import SWIGLU, Activation
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.delta_rule import DeltaRule
from jetllama.quantization.array import Matrix, stack_rows
from jetllama.util.arrays import Leaf

NO_EXPERT = -1
PackedMatrix: TypeAlias = Any  # A pytree that only the backend which packed it understands.


class Kernel(StrEnum):
    """An operation that an accelerator's backend may have a hand-written kernel for."""

    CACHE_WRITE = "cache_write"
    ATTENTION = "attention"
    MATMUL = "matmul"
    GROUPED_MATMUL = "grouped_matmul"


class LoraWeights(struct.PyTreeNode):
    """The LoRA A and B matrices of every loaded adapter, for one matmul of fused projections.

    A lower rank is padded with zeros, and so is a projection that an adapter leaves alone.
    """

    a: Leaf  # [lora_slots, projections, rank, in]
    b: Leaf  # [lora_slots, rank, out]: each column uses its own projection's part of `a`.
    widths: tuple[int, ...] = struct.field(pytree_node=False)  # Each projection's outputs.


@dataclass(frozen=True)
class Backend(ABC):
    dtype: Any  # The type of unquantized weights and KV cache pages.
    name: ClassVar[str]
    smallest_bucket: ClassVar[int] = 1
    # Whether token buckets lie between the powers of two as well. Each is one more program to
    # compile, and repays that where a padding row costs as much as a real one.
    fine_buckets: ClassVar[bool] = False
    # Whether the device is the host, so that waiting for one step before the next idles nothing.
    shares_the_host: ClassVar[bool] = False
    # The kernels that must pass a test on the device, and those of them that have failed it.
    kernels: ClassVar[tuple[Kernel, ...]] = ()
    replaced: tuple[Kernel, ...] = field(default=(), kw_only=True)

    def uses(self, kernel: Kernel) -> bool:
        return kernel in self.kernels and kernel not in self.replaced

    def without(self, *kernels: Kernel) -> Self:
        """A copy that does these operations in plain XLA. Its pages keep their layout."""
        return replace(self, replaced=tuple(sorted({*self.replaced, *kernels})))

    @property
    def activation_dtype(self) -> Any:
        return self.dtype

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """Allocates a long-lived array of zeros, such as the KV cache."""
        return jnp.zeros(shape, dtype)

    @abstractmethod
    def page_size(self, sequences: int, length: int) -> int:
        """The tokens per page, in a KV cache for `sequences` of up to `length` tokens."""

    @abstractmethod
    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        """The shapes and dtypes of one layer's KV cache."""

    @abstractmethod
    def pack(self, weight: Matrix) -> PackedMatrix:
        """Turns a host matrix [out, in] into what `matmul` takes."""

    def end_packing(self) -> None:  # noqa: B027
        """Called once a whole model has been packed."""

    def pack_stacked(self, parts: Sequence[Matrix]) -> PackedMatrix:
        """Packs host matrices of one format as a single one, stacked by rows."""
        return self.pack(stack_rows(parts))

    def pack_embedding(self, weight: Matrix, tied: bool) -> PackedMatrix:
        """Packs an embedding table for `lookup`, and for `matmul` too if `tied` to the head."""
        return self.pack(weight)

    @abstractmethod
    def matmul(self, x: jax.Array, weight: PackedMatrix, precise: bool = False) -> jax.Array:
        """x [T, in] times the weight's transpose. A `precise` result, for logits, is float32."""

    @abstractmethod
    def pack_experts(self, stacked: Matrix, count: int) -> PackedMatrix:
        """Packs `count` matrices of one shape, stacked by rows, for `grouped_matmul`."""

    @abstractmethod
    def grouped_matmul(self, x: jax.Array, weights: PackedMatrix, experts: jax.Array) -> jax.Array:
        """Multiplies row n of x by the matrix experts[n]. A row with NO_EXPERT gives zeros.

        A matrix that no row has chosen is not read.
        """

    @abstractmethod
    def add_low_rank(
        self, y: jax.Array, x: jax.Array, factors: LoraWeights, lora_slots: jax.Array
    ) -> jax.Array:
        """Applies the adapter in lora_slots[t] to row t of x [T, in], and adds that to y [T, out].

        A row with NO_ADAPTER is unchanged.
        """

    @abstractmethod
    def lookup(self, weight: PackedMatrix, ids: jax.Array) -> jax.Array:
        """The rows `ids` of an embedding table."""

    @abstractmethod
    def rms_norm(self, x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
        """Each row of x [T, E], divided by its root mean square and multiplied by `gain`."""

    def layer_norm(
        self,
        x: jax.Array,
        gain: jax.Array,
        bias: jax.Array | None,
        epsilon: float,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """The `rms_norm` of each row less its mean, plus the bias. A `residual` is added first."""
        wide = (x if residual is None else x + residual).astype(jnp.float32)
        normed = self.rms_norm(wide - self.row_sums(wide) / x.shape[-1], gain, epsilon)
        return (normed if bias is None else normed + bias).astype(x.dtype)

    def row_sums(self, x: jax.Array) -> jax.Array:
        """Sums float32 x [T, n] to [T, 1]. Models use it as XLA's order of adding varies by T."""
        return x.sum(axis=-1, keepdims=True)

    @abstractmethod
    def swiglu(self, gate_and_up: jax.Array) -> jax.Array:
        """silu(gate) * up, which are the two halves of each row."""

    def activate(self, x: jax.Array, activation: Activation | None) -> jax.Array:
        if activation is None:
            return x
        return self.swiglu(x) if activation == SWIGLU else activation(x)

    def linear(
        self,
        x: jax.Array,
        weight: PackedMatrix,
        bias: jax.Array | None = None,
        *,
        activation: Activation | None = None,
        precise: bool = False,
    ) -> jax.Array:
        """The `matmul` of x's activation, plus the bias. A backend may do them all in one pass."""
        y = self.matmul(self.activate(x, activation), weight, precise)
        return y if bias is None else (y + bias).astype(y.dtype)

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
        chunk: int | None = None,
        sinks: jax.Array | None = None,
        writes: bool = True,
        ahead: jax.Array | None = None,
    ) -> tuple[jax.Array, Pages]:
        """Applies RoPE to qkv [T, H + 2K, D], caches its keys and values, and attends: [T, H, D].

        All writes come before any read, so one sequence may read what another writes in the same
        batch. Padding rows write nothing and come out as zeros. Stale slots may hold anything.

        `window` and `softcap` are static. With a window, the token at position p sees positions
        p - window < j <= p. Slots that none of a sequence's new tokens sees count as stale, and so
        do the table's entries for pages wholly before the window, which are not read. With a soft
        cap, each score becomes softcap * tanh(score / softcap), after the scale of 1 / sqrt(D) and
        before the mask.

        With a `chunk`, which is static too, a token sees only positions from the last multiple of
        it. `sinks` [H] are scores that each head's softmax counts, and that have no value. Unless
        it `writes`, it ignores the keys and values in qkv, since another layer has cached its own.
        Attention is causal, unless `ahead` [T] says how many later tokens of its span each token
        also sees. The last position that is seen never falls from one token to the next.
        """

    @abstractmethod
    def attend_uncached(self, qkv: jax.Array) -> jax.Array:
        """Every row of qkv [T, 3H, D] attends to every other, with no RoPE: [T, H, D]."""

    @abstractmethod
    def delta_rule(
        self, x: jax.Array, gates: jax.Array, rule: DeltaRule, states: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        """Runs a gated delta rule over x [T, channels] and its `gates` [T, 2 * value heads].

        The result is [T, value heads * value_dim], with zeros for padding. `DeltaRule` has the
        arithmetic, and says which of the `states` a sequence reads and writes.
        """


def check_window_and_softcap(window: int | None, softcap: float | None) -> None:
    """Refuses a zero, which some configs use for "none" but which has no defined result here."""
    if window is not None and window < 1:
        raise ValueError(f"`window` is {window}; use 1 or more, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`softcap` is {softcap}; use a finite number above 0, or None")
