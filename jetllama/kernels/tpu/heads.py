"""The layout of heads going into and out of the attention kernels, and RoPE.

The kernels read the QKV matmul's result as it is, a row for each token and heads side by side, and
write what the output matmul reads. XLA would transpose both, which costs more than it does here.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.tpu.geometry import LANES, Geometry, Ref, join_lanes, lane_index, split_lanes
from jetllama.util.arrays import pad_to

_HALF = LANES // 2


def to_columns(qkv: jax.Array, geometry: Geometry) -> jax.Array:
    """Flattens [T, H + 2K, D] to [T, columns]: nearly always a reshape, if D is 64, 128 or 256.

    Other heads are padded. Each half of a query or key is padded alone, so RoPE still pairs them.
    """
    tokens, kv_heads, lanes = len(qkv), geometry.kv_heads, geometry.head_lanes
    padded_heads = geometry.padded_heads(kv_heads)
    if lanes == geometry.head_dim and padded_heads == kv_heads:
        return qkv.reshape(tokens, -1)

    def pad_halves(x: jax.Array, heads: int) -> jax.Array:
        halves = x.reshape(tokens, x.shape[1], 2, -1)
        return jnp.asarray(pad_to(halves, tokens, heads, 2, lanes // 2))

    parts = [
        pad_halves(qkv[:, : -2 * kv_heads], padded_heads * geometry.group),
        pad_halves(qkv[:, -2 * kv_heads : -kv_heads], padded_heads),
        pad_to(qkv[:, -kv_heads:], tokens, padded_heads, lanes),
    ]
    return join_lanes([part.reshape(tokens, -1) for part in parts])


def from_columns(out: jax.Array, geometry: Geometry) -> jax.Array:
    """The kernels' result as [T, H, D]."""
    heads = out.reshape(len(out), -1, geometry.head_lanes)
    return heads[:, : geometry.kv_heads * geometry.group, : geometry.head_dim]


def rope_cos_sin(rotation: jax.Array, geometry: Geometry) -> jax.Array:
    """RoPE's factors [2, T, register_lanes]: cosine for a lane, signed sine for its partner."""
    shape = len(rotation), geometry.head_lanes // 2
    cos, sin = (pad_to(half, *shape) for half in jnp.split(rotation, 2, axis=1))
    repeats = geometry.register_lanes // geometry.head_lanes
    return jnp.stack([join_lanes([cos, cos] * repeats), join_lanes([-sin, sin] * repeats)])


def swap_halves(x: jax.Array) -> jax.Array:
    return jnp.asarray(pltpu.roll(x, x.shape[1] // 2, 1))


def pick_halves(low: jax.Array, high: jax.Array) -> jax.Array:
    """A register's first 64 lanes from `low`, and the rest from `high`."""
    return jnp.where(lane_index(low.shape) < _HALF, low, high)


def _rope_partners(x: jax.Array, geometry: Geometry) -> jax.Array:
    if not geometry.narrow:
        return swap_halves(x)
    in_first_half = lane_index(x.shape) & (_HALF // 2) == 0
    ahead, behind = pltpu.roll(x, LANES - _HALF // 2, 1), pltpu.roll(x, _HALF // 2, 1)
    return jnp.where(in_first_half, ahead, behind)


def read_heads(block: Ref, geometry: Geometry, cos_sin: jax.Array | None = None) -> list[jax.Array]:
    """Each head of a block of columns as float32 [tokens, register_lanes], with RoPE if given."""
    heads = []
    for x in split_lanes(block[...], geometry.register_lanes):
        x = x.astype(jnp.float32)
        if cos_sin is not None:
            x = x * cos_sin[0] + _rope_partners(x, geometry) * cos_sin[1]
        if geometry.narrow:
            swapped = swap_halves(x)
            heads += [pick_halves(x, swapped), pick_halves(swapped, x)]
        else:
            heads.append(x)
    return heads


def join_heads(heads: list[jax.Array], geometry: Geometry, lanes: int) -> jax.Array:
    """Puts heads side by side, as `read_heads` found them. Zeros fill up to `lanes`."""
    heads = heads + [jnp.zeros_like(heads[0])] * (lanes // geometry.head_lanes - len(heads))
    if geometry.narrow:
        heads = [pick_halves(low, high) for low, high in zip(heads[::2], heads[1::2])]
    return join_lanes(heads)
