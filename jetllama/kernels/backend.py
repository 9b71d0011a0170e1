"""The backend interface, which is also the portable implementation: plain XLA, for any device.

Its methods run inside `shard_map`, on one device's share. Other backends override what they do
better, and are tested against this one.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jetllama.kernels import portable_attention
from jetllama.kernels.batch import Batch, Pages
from jetllama.quantization.array import Matrix, QuantizedArray


@dataclass(frozen=True)
class Backend:
    dtype: Any  # Of unquantized weights and pages.
    name: ClassVar[str] = "portable"
    smallest_bucket: ClassVar[int] = 1
    # Whether token buckets lie between the powers of two as well. Each is one more program to
    # compile, and repays that where a padding row costs as much as a real one.
    fine_buckets: ClassVar[bool] = False

    @property
    def activation_dtype(self) -> Any:
        return self.dtype

    @property
    def precision(self) -> jax.lax.Precision | None:
        """Accelerators round float32 operands unless asked not to."""
        return jax.lax.Precision.HIGHEST if self.dtype == jnp.float32 else None

    def page_size(self, sequences: int, length: int) -> int:
        return 16

    def page_shapes(self, pages: int, kv_heads: int, size: int, head_dim: int, int8: bool) -> Pages:
        # XLA's CPU compiler converts a whole bfloat16 array to update part of it; bits it leaves be.
        bits = jnp.uint16 if self.dtype == jnp.bfloat16 else self.dtype
        return Pages(
            jax.ShapeDtypeStruct((pages, kv_heads, size, 2, head_dim), jnp.int8 if int8 else bits),
            jax.ShapeDtypeStruct((pages, kv_heads, size, 2), jnp.float32) if int8 else None,
        )

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """An array that will live long."""
        return jnp.zeros(shape, dtype)

    def pack(self, weight: Matrix) -> Any:
        """Turns a host matrix [out, in] into the pytree that `matmul` and `lookup` take."""
        return weight

    def matmul(self, x: jax.Array, weight: Any, precise: bool = False) -> jax.Array:
        """x [T, in] times the weight's transpose. A `precise` result, for logits, is float32."""
        scales = 1.0
        if isinstance(weight, QuantizedArray) and weight.blockwise:
            weight = weight.dequantize()
        elif isinstance(weight, QuantizedArray):
            weight, scales = weight.values, weight.scales[:, 0]
        out = jnp.einsum(
            "ti,oi->to",
            x,
            weight.astype(x.dtype),
            precision=self.precision,
            preferred_element_type=jnp.float32,
        )
        return (out * scales).astype(jnp.float32 if precise else x.dtype)

    def lookup(self, weight: Any, ids: jax.Array) -> jax.Array:
        """Rows of a plain or per-channel weight."""
        rows = jax.tree.map(lambda leaf: leaf[ids], weight)
        rows = rows.dequantize() if isinstance(rows, QuantizedArray) else rows
        return jnp.asarray(rows, self.activation_dtype)

    def rms_norm(self, x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
        return (wide * gain).astype(x.dtype)

    def swiglu(self, gate_and_up: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
        return jnp.asarray(jax.nn.silu(gate) * up, gate_and_up.dtype)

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
        check_window_and_cap(window, softcap)
        q, k, v = split_and_rotate(qkv, rotation, pages.values.shape[1])
        pages = portable_attention.write(jnp.stack([k, v], axis=2), pages, batch)
        out = portable_attention.attend(q, pages, batch, self.precision, window, softcap)
        return out, pages


def check_window_and_cap(window: int | None, softcap: float | None) -> None:
    """Refuses a zero, which some configs use for "none" and which would give no number here."""
    if window is not None and window < 1:
        raise ValueError(f"`window` is {window}; use 1 or more, or None")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"`softcap` is {softcap}; use a finite number above 0, or None")


def split_and_rotate(qkv: jax.Array, rotation: jax.Array, kv_heads: int) -> list[jax.Array]:
    """q [T, H, D], k and v [T, K, D]. Channel i turns with i + D / 2, as in Hugging Face's layout."""
    cos, sin = jnp.split(rotation[:, None], 2, axis=-1)
    first, second = jnp.split(qkv[:, :-kv_heads].astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    turned = turned.astype(qkv.dtype)
    return [turned[:, :-kv_heads], turned[:, -kv_heads:], qkv[:, -kv_heads:]]
