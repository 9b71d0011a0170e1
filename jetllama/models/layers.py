"""The blocks that families share. Each computes on one device's shard of the weights."""

from typing import Protocol

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.activations import Activation
from jetllama.kernels.backend import Backend, LoraWeights, PackedMatrix
from jetllama.models.mesh import MESH_AXIS, sum_over_devices


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies in float32, so the factor is not rounded first. A factor of 1 costs nothing."""
    return x if factor == 1 else (x.astype(jnp.float32) * factor).astype(x.dtype)


class MatrixSegment(struct.PyTreeNode):
    """The rows of a `SegmentedMatrix` that share one format."""

    weight: PackedMatrix
    # If the columns are permuted (act-order): the input index of each column on this device.
    order: jax.Array | None = None


class SegmentedMatrix(struct.PyTreeNode):
    """An imported matrix whose projections differ in format, or have permuted columns."""

    segments: tuple[MatrixSegment, ...]

    def multiply(self, ops: Backend, x: jax.Array, precise: bool, is_split: bool) -> jax.Array:
        """If x is split over devices, a permuted column may need its input from another one."""
        results = []
        for segment in self.segments:
            inputs = x
            if segment.order is not None:
                gathered = jax.lax.all_gather(x, MESH_AXIS, axis=1, tiled=True) if is_split else x
                inputs = gathered.at[:, segment.order].get(
                    mode="promise_in_bounds", unique_indices=True
                )
            results.append(ops.matmul(inputs, segment.weight, precise))
        return jnp.concatenate(results, axis=1)


class Linear(struct.PyTreeNode):
    """A linear layer, whose weight may be quantized."""

    weight: PackedMatrix | SegmentedMatrix
    bias: jax.Array | None = None
    # Row-parallel: each device has a partial sum, and the bias is added after the all-reduce.
    has_split_inputs: bool = struct.field(pytree_node=False, default=False)
    # Set for one step by `lora.with_adapters`: the LoRA factors, and each token's LoRA slot.
    adapters: tuple[LoraWeights, jax.Array] | None = None

    def __call__(
        self, ops: Backend, x: jax.Array, precise: bool = False, *, after: Activation | None = None
    ) -> jax.Array:
        """It may come `after` an activation, whose result is stored only if it is needed twice."""
        if isinstance(self.weight, SegmentedMatrix) or self.adapters is not None:
            return self._complete(self._in_steps(ops, ops.activate(x, after), precise))
        if self.has_split_inputs and jax.lax.axis_size(MESH_AXIS) > 1:
            return self._complete(ops.linear(x, self.weight, activation=after, precise=precise))
        return ops.linear(x, self.weight, self.bias, activation=after, precise=precise)

    def _in_steps(self, ops: Backend, x: jax.Array, precise: bool) -> jax.Array:
        if isinstance(self.weight, SegmentedMatrix):
            y = self.weight.multiply(ops, x, precise, self.has_split_inputs)
        else:
            y = ops.matmul(x, self.weight, precise)
        return y if self.adapters is None else ops.add_low_rank(y, x, *self.adapters)

    def _complete(self, y: jax.Array) -> jax.Array:
        if self.has_split_inputs:
            y = sum_over_devices(y)
        return y if self.bias is None else (y + self.bias).astype(y.dtype)


class Embedding(struct.PyTreeNode):
    table: PackedMatrix
    local_rows: int = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)

    def __call__(self, ops: Backend, tokens: jax.Array, live: jax.Array) -> jax.Array:
        """Returns [T, E]. Rows that are not `live` are zero, so the CPU's matmul can skip them."""
        rows = tokens - jax.lax.axis_index(MESH_AXIS) * self.local_rows
        is_local = live & (rows >= 0) & (rows < self.local_rows)
        found = ops.lookup(self.table, jnp.where(is_local, rows, 0))
        return scaled(sum_over_devices(jnp.where(is_local[:, None], found, 0)), self.scale)

    def transposed(self) -> Linear:
        """The projection of a tied head, which shares this table's memory."""
        return Linear(self.table)


class RMSNorm(struct.PyTreeNode):
    gain: jax.Array | None  # None for a norm with no weights.
    epsilon: float = struct.field(pytree_node=False)
    # Whether it multiplies by 1 + `gain`, as Gemma's does.
    add_unit_offset: bool = struct.field(pytree_node=False, default=False)
    # Whether each device has only a part of each row, as when the norm spans all the heads.
    is_split: bool = struct.field(pytree_node=False, default=False)

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        gain = jnp.ones(x.shape[1]) if self.gain is None else self.gain
        gain = gain + 1 if self.add_unit_offset else gain
        if not self.is_split or jax.lax.axis_size(MESH_AXIS) == 1:
            return ops.rms_norm(x, gain, self.epsilon)
        wide = x.astype(jnp.float32)
        mean_square = jax.lax.pmean(ops.row_sums(wide * wide), MESH_AXIS) / x.shape[1]
        return (wide * jax.lax.rsqrt(mean_square + self.epsilon) * gain).astype(x.dtype)


class LayerNorm(struct.PyTreeNode):
    gain: jax.Array
    bias: jax.Array | None
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        return ops.layer_norm(x, self.gain, self.bias, self.epsilon, residual)


class Mlp(Protocol):
    """What follows attention in a layer. Only the rows that are `live` need a result."""

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array: ...


class FeedForward(struct.PyTreeNode):
    gate_and_up: Linear
    down: Linear
    activation: str | None = struct.field(pytree_node=False, default=None)  # None means SiLU.

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        activation = Activation(self.activation or "silu", gated=True)
        return self.down(ops, self.gate_and_up(ops, x), after=activation)


class UngatedFeedForward(struct.PyTreeNode):
    up: Linear
    down: Linear
    activation: str = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        return self.down(ops, self.up(ops, x), after=Activation(self.activation))


class Head(struct.PyTreeNode):
    norm: RMSNorm | LayerNorm | None
    projection: Linear
    scale: float = struct.field(pytree_node=False, default=1.0)
    softcap: float | None = struct.field(pytree_node=False, default=None)

    def __call__(self, ops: Backend, hidden: jax.Array) -> jax.Array:
        """Turns hidden states [S, E] into float32 logits [S, V]."""
        normed = self.norm(ops, hidden) if self.norm else hidden
        logits = scaled(self.projection(ops, normed, precise=True), self.scale)
        return logits if self.softcap is None else self.softcap * jnp.tanh(logits / self.softcap)
