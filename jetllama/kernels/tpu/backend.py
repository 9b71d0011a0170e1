"""The TPU backend. Plain and per-channel matmuls stay with XLA, which fuses their conversion."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from jetllama.kernels.backend import (
    Kernel,
    PackedMatrix,
    check_window_and_softcap,
)
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.portable import attention as portable_attention
from jetllama.kernels.portable import operations
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.tpu import attention, blockwise_matmul, grouped_matmul, plain_pages
from jetllama.kernels.tpu.geometry import STRIP, SUBLANES, Geometry, padded_head_dim
from jetllama.kernels.tpu.launch import Launch
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import MXFP4
from jetllama.util.arrays import ceil_div

_MAX_TABLE_ENTRIES = 1 << 16  # The page table is in scalar memory, which is small.


def _is_mxfp4(weight: Matrix) -> bool:
    """The kernels lack it, and their tiles would pad gpt-oss's experts by a tenth."""
    return isinstance(weight, QuantizedArray) and weight.scheme == MXFP4


class _TiedTable(NamedTuple):
    """A tied blockwise embedding in two layouts, since the matmul's layout scatters each row."""

    rows: QuantizedArray
    matrix: blockwise_matmul.BlockwiseWeight


@dataclass(frozen=True)
class TpuBackend(PortableBackend):
    interpret: Any = False  # Pallas's InterpretParams run the same kernels on a CPU.
    bounds_checks: bool = False  # Whether a stray DMA halts the chip. `jetllama check` sets it.
    name: ClassVar[str] = "tpu"
    fine_buckets: ClassVar[bool] = True
    smallest_bucket: ClassVar[int] = SUBLANES
    kernels: ClassVar[tuple[Kernel, ...]] = tuple(Kernel)

    @property
    def _launch(self) -> Launch:
        return Launch(self.interpret, self.bounds_checks)

    def page_size(self, sequences: int, length: int) -> int:
        size = STRIP
        while sequences * ceil_div(length, size) > _MAX_TABLE_ENTRIES and size < length:
            size *= 2
        return size

    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        width = 2 * padded_head_dim(head_dim)
        return Pages(
            jax.ShapeDtypeStruct((pages, kv_heads, size, width), jnp.int8 if int8 else self.dtype),
            jax.ShapeDtypeStruct((pages, kv_heads, 2, size), jnp.float32) if int8 else None,
        )

    def pack(self, weight: Matrix) -> PackedMatrix:
        return blockwise_matmul.pack(weight) if self._has_kernel_for(weight) else weight

    def pack_embedding(self, weight: Matrix, tied: bool) -> PackedMatrix:
        if tied and self._has_kernel_for(weight):
            return _TiedTable(weight, blockwise_matmul.pack(weight))
        return weight

    def _has_kernel_for(self, weight: Matrix) -> TypeGuard[QuantizedArray]:
        is_blockwise = isinstance(weight, QuantizedArray) and weight.blockwise
        return is_blockwise and not _is_mxfp4(weight) and self.uses(Kernel.MATMUL)

    def matmul(self, x: jax.Array, weight: PackedMatrix, precise: bool = False) -> jax.Array:
        if isinstance(weight, _TiedTable):
            weight = weight.matrix
        precision = operations.precision_for(self.dtype)
        if not isinstance(weight, blockwise_matmul.BlockwiseWeight):
            return operations.matmul(x, weight, precise, precision)
        out_dtype = jnp.float32 if precise else x.dtype
        return blockwise_matmul.matmul(x, weight, out_dtype, precision, self._launch)

    def pack_experts(self, stacked: Matrix, count: int) -> PackedMatrix:
        if not self.uses(Kernel.GROUPED_MATMUL) or _is_mxfp4(stacked):
            return super().pack_experts(stacked, count)
        return grouped_matmul.pack(stacked, count)

    def grouped_matmul(self, x: jax.Array, weights: PackedMatrix, experts: jax.Array) -> jax.Array:
        if not isinstance(weights, grouped_matmul.PackedExperts):
            return super().grouped_matmul(x, weights, experts)
        precision = operations.precision_for(self.dtype)
        return grouped_matmul.matmul(x, weights, experts, precision, self._launch)

    def lookup(self, weight: PackedMatrix, ids: jax.Array) -> jax.Array:
        rows = weight.rows if isinstance(weight, _TiedTable) else weight
        return operations.lookup(rows, ids, self.activation_dtype)

    def swiglu(self, gate_and_up: jax.Array) -> jax.Array:
        """Without the barrier, XLA computes SwiGLU inside the next matmul, again for each tile."""
        return jnp.asarray(jax.lax.optimization_barrier(operations.swiglu(gate_and_up)))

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
        _, kv_heads, page_size, _ = pages.values.shape
        geometry = Geometry(
            kv_heads=kv_heads,
            group=qkv.shape[1] // kv_heads - 2,
            head_dim=qkv.shape[2],
            page_size=page_size,
            dtype=qkv.dtype,
            quantized=pages.scales is not None,
            window=window,
            softcap=softcap,
        )
        launch = self._launch
        q, k, v = operations.split_and_rotate(qkv, rotation, kv_heads)  # For the plain forms alone.
        if writes and self.uses(Kernel.CACHE_WRITE):
            pages = attention.write(qkv, rotation, pages, batch, geometry, launch)
        elif writes:
            pages = plain_pages.write(k, v, pages, batch)
        if self.uses(Kernel.ATTENTION) and chunk is None and sinks is None and ahead is None:
            return attention.attend(qkv, rotation, pages, batch, geometry, launch), pages
        precision, layout = operations.precision_for(self.dtype), plain_pages.TpuPageLayout()
        out = portable_attention.attend(
            q,
            pages,
            batch,
            precision,
            window,
            softcap,
            chunk=chunk,
            sinks=sinks,
            ahead=ahead,
            layout=layout,
        )
        return out, pages
