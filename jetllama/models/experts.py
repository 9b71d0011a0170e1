"""A mixture of experts: a router gives each token to a few of many small MLPs.

Every device has every token, and either a slice of every expert's hidden axis or some of the experts
whole. Either way it computes a partial sum, so tokens never move between devices.
"""

from enum import Enum, auto
from typing import NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.activations import Activation, materialize
from jetllama.kernels.backend import NO_EXPERT, Backend, PackedMatrix
from jetllama.models.layers import FeedForward, Linear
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


class Routing(Enum):
    """How the scores of a token's chosen experts become their weights."""

    SOFTMAX_OF_ALL = auto()
    SOFTMAX_OF_CHOSEN = auto()
    SIGMOID_ON_INPUTS = auto()  # These weigh what goes into an expert, and not what comes out.


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation."""

    alpha: float
    limit: float

    def __call__(self, gate_and_up: jax.Array) -> jax.Array:
        gate, up = jnp.split(gate_and_up.astype(jnp.float32), 2, axis=-1)
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return materialize(gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1), gate_and_up)


class ExpertBiases(struct.PyTreeNode):
    """Each is [channels, experts]. Every device has every expert's."""

    gate_and_up: jax.Array
    down: jax.Array


class SharedExpert(struct.PyTreeNode):
    """An MLP that every token goes through, beside the experts that it chooses."""

    mlp: FeedForward
    gate: Linear | None = None  # Its sigmoid scales the result.

    def partial_sum(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        """This device's share, which joins that of the other experts before their all-reduce."""
        unreduced = self.mlp.replace(down=self.mlp.down.replace(has_split_inputs=False))
        result = unreduced(ops, x, live)
        if self.gate is None:
            return result
        return result * jax.nn.sigmoid(self.gate(ops, x, precise=True))


class MixtureOfExperts(struct.PyTreeNode):
    router: Linear
    gate_and_up: GroupedLinear
    down: GroupedLinear
    chosen: int = struct.field(pytree_node=False)
    routing: Routing = struct.field(pytree_node=False, default=Routing.SOFTMAX_OF_CHOSEN)
    # One of `activations.ACTIVATIONS`, if it is a name. None means SiLU.
    activation: str | ClampedSwiglu | None = struct.field(pytree_node=False, default=None)
    biases: ExpertBiases | None = None
    expert_scales: jax.Array | None = None  # [experts]: these multiply the routing weights.
    shared: SharedExpert | None = None

    def __call__(
        self, ops: Backend, x: jax.Array, live: jax.Array, router_input: jax.Array | None = None
    ) -> jax.Array:
        weights, chosen = self._route(ops, x if router_input is None else router_input)
        experts = jnp.where(live[:, None], chosen, NO_EXPERT).reshape(-1)
        copies = jnp.repeat(x, self.chosen, axis=0)
        if self.routing is Routing.SIGMOID_ON_INPUTS:
            copies = (copies * weights.reshape(-1, 1)).astype(x.dtype)
            weights = jnp.ones_like(weights)
        gate_and_up = self.gate_and_up(ops, copies, experts)
        if self.biases:
            gate_and_up = (gate_and_up + self.biases.gate_and_up.T[chosen.ravel()]).astype(x.dtype)
        results = self.down(ops, self._activate(ops, gate_and_up), experts)
        results = results.reshape(len(x), self.chosen, -1)
        if self.biases:  # Each device adds its share of these to its partial sums.
            results += self.biases.down.T[chosen] / jax.lax.axis_size(MESH_AXIS)
        # Added one by one, so that the order does not depend on the size of the batch.
        mixed = sum(weights[:, n, None] * results[:, n] for n in range(self.chosen))
        if self.shared:
            mixed += self.shared.partial_sum(ops, x, live)
        return sum_over_devices(jnp.asarray(mixed, x.dtype))

    def _route(self, ops: Backend, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's routing weights, and its experts. Both are [T, chosen]."""
        scores = self.router(ops, x, precise=True)
        top_scores, experts = jax.lax.top_k(scores, self.chosen)
        if self.routing is Routing.SIGMOID_ON_INPUTS:
            return jax.nn.sigmoid(top_scores), experts
        softmax_over = scores if self.routing is Routing.SOFTMAX_OF_ALL else top_scores
        peak = top_scores[:, :1]
        weights = jnp.exp(top_scores - peak) / ops.row_sums(jnp.exp(softmax_over - peak))
        if self.expert_scales is not None:
            weights *= self.expert_scales[experts]
        return weights, experts

    def _activate(self, ops: Backend, gate_and_up: jax.Array) -> jax.Array:
        if self.activation is None:
            return ops.swiglu(gate_and_up)
        if isinstance(self.activation, str):
            return Activation(self.activation, gated=True)(gate_and_up)
        return self.activation(gate_and_up)
