"""The operations on rows, in plain XLA. `Backend` says what each one does."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.kernels.backend import LowRank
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
    """Gives each leaf a first axis, of experts."""
    return jax.tree.map(lambda leaf: leaf.reshape(count, -1, leaf.shape[1]), stacked)


def grouped_matmul(
    x: jax.Array, weights: Matrix, experts: jax.Array, precision: jax.lax.Precision | None
) -> jax.Array:
    """Multiplies every row by each expert that some row has chosen, and keeps the chosen products."""
    count, channels, _ = jax.tree.leaves(weights)[0].shape

    def add_expert(expert: jax.Array, out: jax.Array) -> Any:
        mine = experts == expert

        def with_its_rows() -> jax.Array:
            weight = jax.tree.map(lambda leaf: jnp.asarray(leaf)[expert], weights)
            return jnp.where(mine[:, None], matmul(x, weight, False, precision), out)

        return jax.lax.cond(mine.any(), with_its_rows, lambda: out)

    zeros = jnp.zeros((len(x), channels), x.dtype)
    return jnp.asarray(jax.lax.fori_loop(0, count, add_expert, zeros))


def add_low_rank(
    y: jax.Array,
    x: jax.Array,
    factors: LowRank,
    lora_slots: jax.Array,
    precision: jax.lax.Precision | None,
) -> jax.Array:
    """Every row meets every adapter, and keeps its own. So there are two matmuls, and no gather."""
    count, projections, rank, _ = factors.a.shape
    hidden = matmul(x, factors.a.reshape(count * projections * rank, -1), False, precision)
    mine = lora_slots[:, None] == jnp.arange(count)
    hidden = jnp.where(mine[..., None, None], hidden.reshape(-1, count, projections, rank), 0)
    columns = jnp.split(factors.b.reshape(count * rank, -1), np.cumsum(factors.widths)[:-1], axis=1)
    changes = [
        jnp.matmul(
            hidden[:, :, projection].reshape(len(x), -1),
            b.astype(x.dtype),
            precision=precision,
            preferred_element_type=jnp.float32,
        )
        for projection, b in enumerate(columns)
    ]
    return (y + jnp.concatenate(changes, axis=1)).astype(y.dtype)


def lookup(weight: Matrix, ids: jax.Array, dtype: Any) -> jax.Array:
    rows = jax.tree.map(lambda leaf: leaf[ids], weight)
    return jnp.asarray(rows.dequantize() if isinstance(rows, QuantizedArray) else rows, dtype)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (wide * gain).astype(x.dtype)


def swiglu(gate_and_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
    return jnp.asarray(jax.nn.silu(gate) * up, gate_and_up.dtype)


def split_and_rotate(qkv: jax.Array, rotation: jax.Array, kv_heads: int) -> list[jax.Array]:
    """q [T, H, D], k and v [T, K, D]. Channel i turns with i + D / 2, as in Hugging Face's layout."""
    cos, sin = jnp.split(rotation[:, None], 2, axis=-1)
    first, second = jnp.split(qkv[:, :-kv_heads].astype(jnp.float32), 2, axis=-1)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    turned = turned.astype(qkv.dtype)
    return [turned[:, :-kv_heads], turned[:, -kv_heads:], qkv[:, -kv_heads:]]
