"""The portable backend."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.kernels.backend import Backend, LoraWeights, PackedMatrix, check_window_and_softcap
from jetllama.kernels.batch import PAGE_BITS, Batch, Pages
from jetllama.kernels.delta_rule import DeltaRule
from jetllama.kernels.portable import attention, blockwise, operations
from jetllama.kernels.portable.delta_rule import delta_rule
from jetllama.kernels.portable.experts import grouped_matmul
from jetllama.quantization.array import Matrix
from jetllama.util.arrays import pad_to

_PAGE_SIZE = 16


class PortableBackend(Backend):
    name: ClassVar[str] = "portable"

    def page_size(self, sequences: int, length: int) -> int:
        return _PAGE_SIZE

    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        bits = PAGE_BITS.get(np.dtype(self.dtype), self.dtype)
        return Pages(
            jax.ShapeDtypeStruct((pages, kv_heads, 2, size, head_dim), jnp.int8 if int8 else bits),
            jax.ShapeDtypeStruct((pages, kv_heads, 2, size), jnp.float32) if int8 else None,
        )

    def pack(self, weight: Matrix) -> PackedMatrix:
        if blockwise.supports(weight) and self.dtype != jnp.float32:
            return blockwise.pack(weight, self.dtype)
        return weight

    def pack_embedding(self, weight: Matrix, tied: bool) -> PackedMatrix:
        return self.pack(weight) if tied else weight

    def matmul(self, x: jax.Array, weight: PackedMatrix, precise: bool = False) -> jax.Array:
        if isinstance(weight, blockwise.BlockwiseWeight):
            weight = weight.dequantize()
            x = pad_to(x, len(x), weight.shape[1])
        return operations.matmul(x, weight, precise, operations.precision_for(self.dtype))

    def pack_experts(self, stacked: Matrix, count: int) -> PackedMatrix:
        return operations.split_experts(stacked, count)

    def grouped_matmul(self, x: jax.Array, weights: PackedMatrix, experts: jax.Array) -> jax.Array:
        return grouped_matmul(x, weights, experts, operations.precision_for(self.dtype))

    def add_low_rank(
        self, y: jax.Array, x: jax.Array, factors: LoraWeights, lora_slots: jax.Array
    ) -> jax.Array:
        return operations.add_low_rank(
            y, x, factors, lora_slots, operations.precision_for(self.dtype)
        )

    def lookup(self, weight: PackedMatrix, ids: jax.Array) -> jax.Array:
        if isinstance(weight, blockwise.BlockwiseWeight):
            weight = weight.unpack().replace(columns=weight.columns)
        return operations.lookup(weight, ids, self.activation_dtype)

    def rms_norm(self, x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
        return operations.rms_norm(x, gain, epsilon)

    def swiglu(self, gate_and_up: jax.Array) -> jax.Array:
        return operations.swiglu(gate_and_up)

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
        check_window_and_softcap(window, softcap)
        q, k, v = operations.split_and_rotate(qkv, rotation, pages.values.shape[1])
        if writes:
            pages = attention.write(jnp.stack([k, v], axis=2), pages, batch)
        precision = operations.precision_for(self.dtype)
        out = attention.attend(
            q, pages, batch, precision, window, softcap, chunk=chunk, sinks=sinks, ahead=ahead
        )
        return out, pages

    def attend_uncached(self, qkv: jax.Array) -> jax.Array:
        return attention.attend_uncached(qkv, operations.precision_for(self.dtype))

    def delta_rule(
        self, x: jax.Array, gates: jax.Array, rule: DeltaRule, states: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        return delta_rule(x, gates, rule, states, batch)
