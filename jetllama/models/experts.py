"""A mixture of experts: a router gives each token to a few of many small MLPs.

Every device has every token, and either a slice of every expert's hidden axis or some of the experts
whole. Either way it computes a partial sum, so tokens never move between devices.
"""

from typing import Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.backend import NO_EXPERT, Backend, PackedMatrix
from jetllama.models.layers import Linear
from jetllama.models.mesh import MESH_AXIS, sum_over_devices


@runtime_checkable
class SizedByRouting(Protocol):
    """Packed experts whose kernel sizes its tiles by the rows that an expert can expect."""

    def shared_among(self, devices: int) -> Self:
        """The same weights, as one of `devices` equal shares of the experts that rows go to."""


class GroupedLinear(struct.PyTreeNode):
    """One projection of every expert on this device."""

    weight: PackedMatrix
    # Under expert parallelism, how many experts each device holds. Device 0 has the first ones.
    local_experts: int | None = struct.field(pytree_node=False, default=None)

    def __call__(self, ops: Backend, x: jax.Array, experts: jax.Array) -> jax.Array:
        """Multiplies row n of x by experts[n]. A row whose expert is elsewhere gives zeros."""
        if self.local_experts is None:
            return ops.grouped_matmul(x, self.weight, experts)
        local = experts - jax.lax.axis_index(MESH_AXIS) * self.local_experts
        is_local = (local >= 0) & (local < self.local_experts)
        weight = self.weight
        if isinstance(weight, SizedByRouting):
            weight = weight.shared_among(jax.lax.axis_size(MESH_AXIS))
        return ops.grouped_matmul(x, weight, jnp.where(is_local, local, NO_EXPERT))


class MixtureOfExperts(struct.PyTreeNode):
    router: Linear
    gate_and_up: GroupedLinear
    down: GroupedLinear
    chosen: int = struct.field(pytree_node=False)
    # Whether the routing weights are a softmax over only the top k experts, or over them all.
    renormalized: bool = struct.field(pytree_node=False, default=True)

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        scores = self.router(ops, x, precise=True)
        top_scores, experts = jax.lax.top_k(scores, self.chosen)  # [T, chosen]
        softmax_over = top_scores if self.renormalized else scores
        peak = top_scores[:, :1]
        routing_weights = jnp.exp(top_scores - peak) / ops.row_sums(jnp.exp(softmax_over - peak))

        experts = jnp.where(live[:, None], experts, NO_EXPERT).reshape(-1)
        copies = jnp.repeat(x, self.chosen, axis=0)
        hidden = ops.swiglu(self.gate_and_up(ops, copies, experts))
        results = self.down(ops, hidden, experts).reshape(len(x), self.chosen, -1)
        # Added one by one, so that the order does not depend on the size of the batch.
        mixed = sum(routing_weights[:, n, None] * results[:, n] for n in range(self.chosen))
        return sum_over_devices(jnp.asarray(mixed, x.dtype))
