"""The blocks that families share, as one device sees them: its own heads, columns and vocabulary."""

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.backend import Backend, PackedMatrix
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.mesh import MESH_AXIS, sum_over_devices


class Linear(struct.PyTreeNode):
    """Every matrix of a model, quantized or not."""

    weight: PackedMatrix
    bias: jax.Array | None = None
    # If so, each device has only a part of the sum, and the bias is added after the all-reduce.
    has_split_inputs: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, ops: Backend, x: jax.Array, precise: bool = False) -> jax.Array:
        y = ops.matmul(x, self.weight, precise)
        if self.has_split_inputs:
            y = sum_over_devices(y)
        return y if self.bias is None else (y + self.bias).astype(y.dtype)


class Embedding(struct.PyTreeNode):
    table: PackedMatrix
    local_rows: int = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, tokens: jax.Array, live: jax.Array) -> jax.Array:
        """[T, E]. Rows that are not `live` are zero, which lets the CPU's matmul skip them."""
        rows = tokens - jax.lax.axis_index(MESH_AXIS) * self.local_rows
        mine = live & (rows >= 0) & (rows < self.local_rows)
        found = ops.lookup(self.table, jnp.where(mine, rows, 0))
        return sum_over_devices(jnp.where(mine[:, None], found, 0))

    def transposed(self) -> Linear:
        """The projection of a tied head, which shares this table's memory."""
        return Linear(self.table)


class RMSNorm(struct.PyTreeNode):
    gain: jax.Array
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        return ops.rms_norm(x, self.gain, self.epsilon)


class Attention(struct.PyTreeNode):
    qkv: Linear
    output: Linear

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        head_dim = rotation.shape[-1]
        qkv = self.qkv(ops, x).reshape(len(x), -1, head_dim)
        heads, pages = ops.attend(qkv, rotation, pages, batch)
        return self.output(ops, heads.reshape(len(x), -1)), pages


class FeedForward(struct.PyTreeNode):
    gate_and_up: Linear
    down: Linear

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        return self.down(ops, ops.swiglu(self.gate_and_up(ops, x)))


class Head(struct.PyTreeNode):
    norm: RMSNorm
    projection: Linear

    def __call__(self, ops: Backend, hidden: jax.Array) -> jax.Array:
        """[S, E] gives float32 logits [S, V]."""
        return self.projection(ops, self.norm(ops, hidden), precise=True)
