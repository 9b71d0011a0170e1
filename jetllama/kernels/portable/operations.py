"""The operations on rows, in plain XLA. `Backend` says what each one does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.kernels.backend import LoraWeights
from jetllama.quantization.array import Matrix, QuantizedArray


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """Accelerators round float32 operands unless asked not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def matmul(
    x: jax.Array, weight: Matrix, precise: bool, precision: jax.lax.Precision | None
) -> jax.Array:
    scales = 1.0
    if isinstance(weight, QuantizedArray) and weight.blockwise:
        weight = weight.dequantize()
    elif isinstance(weight, QuantizedArray):
        scales = weight.scales[:, 0]
        weight = weight.values
    out = jnp.einsum(
        "ti,oi->to",
        x,
        weight.astype(x.dtype),
        precision=precision,
        preferred_element_type=jnp.float32,
    )
    return (out * scales).astype(jnp.float32 if precise else x.dtype)


def split_experts(stacked: Matrix, count: int) -> Matrix:
    """Splits each leaf's stacked rows into [experts, rows, ...]."""
    return jax.tree.map(lambda leaf: leaf.reshape(count, -1, leaf.shape[1]), stacked)


def add_low_rank(
    y: jax.Array,
    x: jax.Array,
    factors: LoraWeights,
    lora_slots: jax.Array,
    precision: jax.lax.Precision | None,
) -> jax.Array:
    """Applies every adapter to every row and masks the unwanted ones: two matmuls, no gather."""
    count, projections, rank, _ = factors.a.shape
    hidden = matmul(x, factors.a.reshape(count * projections * rank, -1), False, precision)
    selected = lora_slots[:, None] == jnp.arange(count)
    hidden = jnp.where(selected[..., None, None], hidden.reshape(-1, count, projections, rank), 0)
    columns = jnp.split(factors.b.reshape(count * rank, -1), np.cumsum(factors.widths)[:-1], axis=1)
    deltas = [
        jnp.matmul(
            hidden[:, :, projection].reshape(len(x), -1),
            b.astype(x.dtype),
            precision=precision,
            preferred_element_type=jnp.float32,
        )
        for projection, b in enumerate(columns)
    ]
    return (y + jnp.concatenate(deltas, axis=1)).astype(y.dtype)


def lookup(weight: Matrix, ids: jax.Array, dtype: Any) -> jax.Array:
    rows = jax.tree.map(lambda leaf: leaf[ids], weight)
    return jnp.asarray(rows.dequantize() if isinstance(rows, QuantizedArray) else rows, dtype)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    x32 = x.astype(jnp.float32)
    x32 *= jax.lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + epsilon)
    return (x32 * gain).astype(x.dtype)


def swiglu(gate_and_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
    return jnp.asarray(jax.nn.silu(gate) * up, gate_and_up.dtype)


def split_and_rotate(qkv: jax.Array, rotation: jax.Array, kv_heads: int) -> list[jax.Array]:
    """Splits qkv into q [T, H, D], k and v [T, K, D], and applies RoPE to q and k.

    Channel i is paired with i + D / 2, as in Hugging Face's layout.
    """
    cos, sin = jnp.split(rotation[:, None], 2, axis=-1)
    first, second = jnp.split(qkv[:, :-kv_heads].astype(jnp.float32), 2, axis=-1)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    rotated = rotated.astype(qkv.dtype)
    return [rotated[:, :-kv_heads], rotated[:, -kv_heads:], qkv[:, -kv_heads:]]
