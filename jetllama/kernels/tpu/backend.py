"""The TPU backend. Plain and per-channel matmuls stay with XLA, which fuses their conversion."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jetllama.arrays import ceil_div, pad_to, round_up
from jetllama.kernels.backend import Backend, split_and_rotate
from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.tpu import attention, blockwise_matmul, cache_write
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import quantize_vectors

_TABLE_ENTRIES = 1 << 16  # The page table is in scalar memory, which is small.


@dataclass(frozen=True)
class TpuBackend(Backend):
    interpret: Any = False  # Pallas's InterpretParams run the same kernels on a CPU.
    bounds_checks: bool = False  # Whether a stray DMA halts the chip. `jetllama check` sets it.
    name: ClassVar[str] = "tpu"
    fine_buckets: ClassVar[bool] = True
    smallest_bucket: ClassVar[int] = attention.DECODE_TILE

    def page_size(self, sequences: int, length: int) -> int:
        size = 128
        while sequences * ceil_div(length, size) > _TABLE_ENTRIES and size < length:
            size *= 2
        return size

    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        width = 2 * (64 if head_dim <= 64 else round_up(head_dim, 128))
        return Pages(
            jax.ShapeDtypeStruct((pages, kv_heads, size, width), jnp.int8 if int8 else self.dtype),
            jax.ShapeDtypeStruct((pages, kv_heads, 2, size), jnp.float32) if int8 else None,
        )

    def pack(self, weight: Matrix) -> Any:
        blockwise = isinstance(weight, QuantizedArray) and weight.blockwise
        return blockwise_matmul.pack(weight) if blockwise else weight

    def matmul(self, x: jax.Array, weight: Any, precise: bool = False) -> jax.Array:
        if not isinstance(weight, blockwise_matmul.BlockwiseWeight):
            return super().matmul(x, weight, precise)
        return blockwise_matmul.matmul(
            x,
            weight,
            jnp.float32 if precise else x.dtype,
            precision=self.precision,
            interpret=self.interpret,
            bounds_checks=self.bounds_checks,
        )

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
    ) -> tuple[jax.Array, Pages]:
        if window is not None or softcap is not None:
            raise NotImplementedError("the TPU kernels take no window or cap")
        _, kv_heads, _, width = pages.values.shape
        q, k, v = split_and_rotate(qkv, rotation, kv_heads)
        kv = pad_to(jnp.stack([k, v], axis=2), len(q), kv_heads, 2, width // 2)
        kv, scales = (kv, None) if pages.scales is None else quantize_vectors(kv)
        pages = cache_write.write(
            kv.reshape(len(q), kv_heads, width), scales, pages, batch, self.interpret
        )
        return attention.attend(q, pages, batch, self.interpret), pages
