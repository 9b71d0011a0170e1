"""The gated delta rule: linear attention, whose memory of a sequence is a matrix for each head.

A token has all its queries, then its keys, then its values. Each of those channels is convolved
with the tokens before it, and goes through SiLU. Queries and keys are scaled to unit length, and
queries then by 1 / sqrt(key_dim). A value head's memory M [key_dim, value_dim] takes the token so:

    M = M * exp(-exp(log_rate) * softplus(a + step_bias))
    M = M + sigmoid(b) * outer(key, value - key @ M)
    result = query @ M

where the token's gates are every head's b, and then every head's a.

A sequence's page table names *states*. One that adds positions i to j starts from the state in the
entry for position i - 1, or from zeros, and leaves its own in the entry for j. A state that one
sequence writes in a batch is read by no other in that batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.batch import Pages
from jetllama.util.arrays import Leaf, ceil_div

UNIT_LENGTH_EPSILON = 1e-6


class DeltaShape(NamedTuple):
    group: int  # The value heads for each key head.
    key_dim: int
    value_dim: int
    taps: int  # How many tokens the convolution spans.

    @property
    def head_channels(self) -> int:
        """A key head's query and key, and its group's values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def memory_rows(self) -> int:
        return self.group * self.key_dim

    def states(self, count: int, key_heads: int) -> Pages:
        """For a key head, its group's memories, and then its last inputs [taps - 1, head_channels]."""
        rows = self.memory_rows + ceil_div((self.taps - 1) * self.head_channels, self.value_dim)
        shape = (count, key_heads, rows, self.value_dim)
        return Pages(jax.ShapeDtypeStruct(shape, jnp.float32), None)


class DeltaRule(struct.PyTreeNode):
    """One layer's parameters, in float32."""

    convolution: Leaf  # [channels, taps], the oldest token's first.
    log_rates: Leaf  # [value heads]
    step_biases: Leaf  # [value heads]
    shape: DeltaShape = struct.field(pytree_node=False)
