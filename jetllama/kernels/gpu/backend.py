"""The backend of Hopper GPUs. Whatever a kernel does not take, the portable backend does.

Unquantized matmuls stay with XLA, which calls cuBLAS. The pages have the portable layout.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jetllama.kernels.backend import Kernel, PackedMatrix, check_window_and_softcap
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.gpu import attention, cache_write, grouped_matmul, matmul, packing
from jetllama.kernels.portable import attention as portable_attention
from jetllama.kernels.portable import operations
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.quantization.array import Matrix


@dataclass(frozen=True)
class GpuBackend(PortableBackend):
    interpret: Any = None  # Pallas's InterpretGPUParams run the same kernels on a CPU.
    name: ClassVar[str] = "gpu"
    fine_buckets: ClassVar[bool] = True
    smallest_bucket: ClassVar[int] = 8  # The fewest rows that the tensor cores take.
    kernels: ClassVar[tuple[Kernel, ...]] = tuple(Kernel)

    def page_size(self, sequences: int, length: int) -> int:
        return attention.PAGE_SIZE

    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        shape = (pages, kv_heads, 2, size)
        return Pages(
            jax.ShapeDtypeStruct((*shape, head_dim), jnp.int8 if int8 else self.dtype),
            jax.ShapeDtypeStruct(shape, jnp.float32) if int8 else None,
        )

    def pack(self, weight: Matrix) -> PackedMatrix:
        if self.uses(Kernel.MATMUL) and packing.supports(weight, self.dtype):
            return packing.pack(weight)
        return super().pack(weight)

    def pack_embedding(self, weight: Matrix, tied: bool) -> PackedMatrix:
        if tied and self.uses(Kernel.MATMUL) and packing.supports(weight, self.dtype):
            return packing.pack(weight)
        return PortableBackend(self.dtype).pack_embedding(weight, tied)

    def matmul(self, x: jax.Array, weight: PackedMatrix, precise: bool = False) -> jax.Array:
        if not isinstance(weight, packing.GpuWeight):
            return super().matmul(x, weight, precise)
        out_dtype = jnp.float32 if precise else x.dtype
        return jnp.asarray(matmul.matmul(x, weight, out_dtype, interpret=self.interpret))

    def lookup(self, weight: PackedMatrix, ids: jax.Array) -> jax.Array:
        if not isinstance(weight, packing.GpuWeight):
            return super().lookup(weight, ids)
        return matmul.lookup(weight, ids, self.activation_dtype)

    def pack_experts(self, stacked: Matrix, count: int) -> PackedMatrix:
        if self.uses(Kernel.GROUPED_MATMUL) and packing.supports(stacked, self.dtype, count):
            return packing.pack_experts(stacked, count)
        return super().pack_experts(stacked, count)

    def grouped_matmul(self, x: jax.Array, weights: PackedMatrix, experts: jax.Array) -> jax.Array:
        if not isinstance(weights, packing.GpuWeight):
            return super().grouped_matmul(x, weights, experts)
        return jnp.asarray(grouped_matmul.matmul(x, weights, experts, interpret=self.interpret))

    @jax.named_scope("attention")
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
        kv_heads, head_dim = pages.values.shape[1], qkv.shape[2]
        q, k, v = operations.split_and_rotate(qkv, rotation, kv_heads)
        kv = jnp.stack([k, v], axis=2)
        if writes and self.uses(Kernel.CACHE_WRITE) and cache_write.supports(head_dim, self.dtype):
            pages = cache_write.write(kv, pages, batch, interpret=self.interpret)
        elif writes:
            pages = portable_attention.write(kv, pages, batch)
        group = q.shape[1] // kv_heads
        is_plain = chunk is None and sinks is None and ahead is None
        if (
            self.uses(Kernel.ATTENTION)
            and is_plain
            and attention.supports(head_dim, group, self.dtype)
        ):
            out = attention.attend(
                q, pages, batch, window=window, softcap=softcap, interpret=self.interpret
            )
        else:
            precision = operations.precision_for(self.dtype)
            out = portable_attention.attend(
                q, pages, batch, precision, window, softcap, chunk=chunk, sinks=sinks, ahead=ahead
            )
        return out, pages
