"""The operations on rows, in plain XLA. `Backend` says what each one does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.kernels.backend import LoraWeights
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.util.arrays import pad_to

_NIBBLE_MASKS = np.array([0x0F, 0xF0], np.uint8)
_NIBBLE_SCALES = np.array([1, 1 / 16])


def precision_for(dtype: Any) -> jax.lax.Precision | None:
    """Accelerators round float32 operands unless asked not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def pack(weight: Matrix, dtype: Any) -> Matrix:
    """Gives blockwise scales and offsets the type of 16-bit activations, which `matmul` works in.

    XLA's GPU compiler dequantizes inside a matmul only if it need not convert them first.
    """
    if not isinstance(weight, QuantizedArray) or not weight.blockwise or dtype == jnp.float32:
        return weight
    offsets = None if weight.offsets is None else weight.offsets.astype(dtype)
    return weight.replace(scales=weight.scales.astype(dtype), offsets=offsets)


def _dequantize_blocks(weight: QuantizedArray, dtype: Any) -> jax.Array:
    """Returns [rows, whole blocks of columns], in a form that XLA can fuse into a GPU's matmul.

    A shift, a stack, a slice or a detour through float32 would each make it store the result.
    """
    rows, blocks = weight.scales.shape
    levels = jnp.asarray(weight.values).reshape(rows, blocks, -1)
    if weight.scheme.bits == 4:
        levels = (levels[..., None] & _NIBBLE_MASKS).astype(dtype) * _NIBBLE_SCALES.astype(dtype)

    def for_each_level(per_block: jax.Array) -> jax.Array:
        return jax.lax.broadcast_in_dim(per_block.astype(dtype), levels.shape, (0, 1))

    values = levels.astype(dtype) * for_each_level(weight.scales)
    if weight.offsets is not None:
        values += for_each_level(weight.offsets)
    return values.reshape(rows, -1)


def matmul(
    x: jax.Array, weight: Matrix, precise: bool, precision: jax.lax.Precision | None
) -> jax.Array:
    scales = 1.0
    if isinstance(weight, QuantizedArray) and weight.blockwise:
        weight = _dequantize_blocks(weight, x.dtype)
        x = pad_to(x, len(x), weight.shape[1])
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
