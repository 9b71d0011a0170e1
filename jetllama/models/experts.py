"""A mixture of experts: a router gives each token to a few of many small MLPs.

Every device has a slice of every expert's hidden axis, so tokens never move between devices.
"""

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.backend import NO_EXPERT, Backend, PackedMatrix
from jetllama.models.layers import Linear
from jetllama.models.mesh import sum_over_devices


class MixtureOfExperts(struct.PyTreeNode):
    router: Linear
    gate_and_up: PackedMatrix
    down: PackedMatrix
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
        hidden = ops.swiglu(ops.grouped_matmul(copies, self.gate_and_up, experts))
        results = ops.grouped_matmul(hidden, self.down, experts).reshape(len(x), self.chosen, -1)
        # Added one by one, so that the order does not depend on the size of the batch.
        mixed = sum(routing_weights[:, n, None] * results[:, n] for n in range(self.chosen))
        return sum_over_devices(jnp.asarray(mixed, x.dtype))
