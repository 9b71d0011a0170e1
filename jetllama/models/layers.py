"""The blocks that families share, as one device sees them: its own heads, columns and vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.backend import Backend, LowRank, PackedMatrix
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.mesh import MESH_AXIS, sum_over_devices

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """The factor is not rounded to x's type first. One of 1 adds nothing to the program."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class Piece(struct.PyTreeNode):
    """Some rows of an imported matrix, whose projections are not all stored in the same way."""

    weight: PackedMatrix
    # If its columns are stored in another order: which input each of this device's takes.
    order: jax.Array | None = None


class Pieces(struct.PyTreeNode):
    each: tuple[Piece, ...]

    def multiply(self, ops: Backend, x: jax.Array, precise: bool, is_split: bool) -> jax.Array:
        """Where x `is_split`, a reordered column may need its input from another device."""
        results = []
        for piece in self.each:
            inputs = x
            if piece.order is not None:
                whole = jax.lax.all_gather(x, MESH_AXIS, axis=1, tiled=True) if is_split else x
                inputs = whole.at[:, piece.order].get(mode="promise_in_bounds", unique_indices=True)
            results.append(ops.matmul(inputs, piece.weight, precise))
        return jnp.concatenate(results, axis=1)


class Linear(struct.PyTreeNode):
    """Every matrix of a model, quantized or not."""

    weight: PackedMatrix | Pieces
    bias: jax.Array | None = None
    # If so, each device has only a part of the sum, and the bias is added after the all-reduce.
    has_split_inputs: bool = struct.field(pytree_node=False, default=False)
    # For one step: the adapters' factors, and which adapter each row has. See `adapters.py`.
    adapters: tuple[LowRank, jax.Array] | None = None

    def __call__(self, ops: Backend, x: jax.Array, precise: bool = False) -> jax.Array:
        if isinstance(self.weight, Pieces):
            y = self.weight.multiply(ops, x, precise, self.has_split_inputs)
        else:
            y = ops.matmul(x, self.weight, precise)
        if self.adapters is not None:
            y = ops.add_low_rank(y, x, *self.adapters)
        if self.has_split_inputs:
            y = sum_over_devices(y)
        return y if self.bias is None else (y + self.bias).astype(y.dtype)


class Embedding(struct.PyTreeNode):
    table: PackedMatrix
    local_rows: int = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, ops: Backend, tokens: jax.Array, live: jax.Array) -> jax.Array:
        """[T, E]. Rows that are not `live` are zero, which lets the CPU's matmul skip them."""
        rows = tokens - jax.lax.axis_index(MESH_AXIS) * self.local_rows
        mine = live & (rows >= 0) & (rows < self.local_rows)
        found = ops.lookup(self.table, jnp.where(mine, rows, 0))
        return scaled(sum_over_devices(jnp.where(mine[:, None], found, 0)), self.scale)

    def transposed(self) -> Linear:
        """The projection of a tied head, which shares this table's memory."""
        return Linear(self.table)


class RMSNorm(struct.PyTreeNode):
    gain: jax.Array
    epsilon: float = struct.field(pytree_node=False)
    gain_is_less_one: bool = struct.field(pytree_node=False, default=False)  # As Gemma stores it.

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        return ops.rms_norm(x, self.gain + 1 if self.gain_is_less_one else self.gain, self.epsilon)


class LayerNorm(struct.PyTreeNode):
    gain: jax.Array
    bias: jax.Array
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centered = wide - ops.row_sums(wide) / x.shape[-1]
        return (ops.rms_norm(centered, self.gain, self.epsilon) + self.bias).astype(x.dtype)


class Attention(struct.PyTreeNode):
    qkv: Linear
    output: Linear
    head_norms: tuple[RMSNorm, RMSNorm] | None = None  # For each query, and for each key.
    query_scale: float = struct.field(pytree_node=False, default=1.0)  # Beyond 1 / sqrt(D).
    window: int | None = struct.field(pytree_node=False, default=None)
    softcap: float | None = struct.field(pytree_node=False, default=None)

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        head_dim = rotation.shape[-1]
        qkv = self.qkv(ops, x).reshape(len(x), -1, head_dim)
        if self.head_norms or self.query_scale != 1:
            qkv = self._adjust_heads(ops, qkv, kv_heads=pages.values.shape[1])
        heads, pages = ops.attend(
            qkv, rotation, pages, batch, window=self.window, softcap=self.softcap
        )
        return self.output(ops, heads.reshape(len(x), -1)), pages

    def _adjust_heads(self, ops: Backend, qkv: jax.Array, kv_heads: int) -> jax.Array:
        def each_head(norm: RMSNorm, heads: jax.Array) -> jax.Array:
            return norm(ops, heads.reshape(-1, heads.shape[-1])).reshape(heads.shape)

        queries = qkv[:, : -2 * kv_heads]
        keys = qkv[:, -2 * kv_heads : -kv_heads]
        if self.head_norms:
            query_norm, key_norm = self.head_norms
            queries = each_head(query_norm, queries)
            keys = each_head(key_norm, keys)
        return jnp.concatenate([scaled(queries, self.query_scale), keys, qkv[:, -kv_heads:]], 1)


class Mlp(Protocol):
    """What follows attention in a layer. Only the rows that are `live` need a result."""

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array: ...


class FeedForward(struct.PyTreeNode):
    gate_and_up: Linear
    down: Linear
    activation: str | None = struct.field(pytree_node=False, default=None)  # In place of SiLU.

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        both = self.gate_and_up(ops, x)
        if self.activation is None:
            return self.down(ops, ops.swiglu(both))
        gate, up = jnp.split(both.astype(jnp.float32), 2, axis=-1)
        return self.down(ops, _materialize(ACTIVATIONS[self.activation](gate) * up, x))


class UngatedFeedForward(struct.PyTreeNode):
    up: Linear
    down: Linear
    activation: str = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        up = self.up(ops, x).astype(jnp.float32)
        return self.down(ops, _materialize(ACTIVATIONS[self.activation](up), x))


def _materialize(hidden: jax.Array, like: jax.Array) -> jax.Array:
    """Without the barrier, XLA computes an activation inside the next matmul, again for each tile."""
    return jnp.asarray(jax.lax.optimization_barrier(hidden.astype(like.dtype)))


class Head(struct.PyTreeNode):
    norm: RMSNorm | LayerNorm
    projection: Linear
    scale: float = struct.field(pytree_node=False, default=1.0)
    softcap: float | None = struct.field(pytree_node=False, default=None)

    def __call__(self, ops: Backend, hidden: jax.Array) -> jax.Array:
        """[S, E] gives float32 logits [S, V]."""
        logits = scaled(self.projection(ops, self.norm(ops, hidden), precise=True), self.scale)
        return logits if self.softcap is None else self.softcap * jnp.tanh(logits / self.softcap)
