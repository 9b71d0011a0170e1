"""Turns a text's hidden states into one vector."""

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.kernels.activations import ACTIVATIONS
from jetllama.kernels.backend import Backend
from jetllama.models.layers import LayerNorm, Linear, RMSNorm
from jetllama.pooling import Mode
from jetllama.util.arrays import ceil_div

_TOKENS_AT_A_TIME = 16


class DenseLayer(struct.PyTreeNode):
    linear: Linear
    norm: LayerNorm | None
    activation: str | None = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array) -> jax.Array:
        x = self.linear(ops, x.astype(ops.activation_dtype), precise=True)
        x = ACTIVATIONS[self.activation](x) if self.activation else x
        return self.norm(ops, x) if self.norm else x


class Pooler(struct.PyTreeNode):
    norm: RMSNorm | LayerNorm | None  # The model's last, for each token.
    dense: tuple[DenseLayer, ...]
    mode: Mode = struct.field(pytree_node=False)

    def __call__(
        self, ops: Backend, hidden: jax.Array, ends: jax.Array, lengths: jax.Array
    ) -> jax.Array:
        """Returns float32 [S, width], for texts whose last tokens are the rows `ends` of hidden."""

        def states(rows: jax.Array) -> jax.Array:
            found = hidden[rows.ravel()]
            normed = self.norm(ops, found) if self.norm else found
            return normed.astype(jnp.float32).reshape(*rows.shape, -1)

        starts = ends + 1 - lengths
        blank = 0.0 if self.mode == "mean" else -jnp.inf

        def gather(turn: jax.Array, pooled: jax.Array) -> jax.Array:
            rows = starts[:, None] + turn * _TOKENS_AT_A_TIME + jnp.arange(_TOKENS_AT_A_TIME)
            some = jnp.where((rows <= ends[:, None])[..., None], states(rows), blank)
            for token in some.swapaxes(0, 1):  # One by one, in an order that no batch changes.
                pooled = pooled + token if self.mode == "mean" else jnp.maximum(pooled, token)
            return pooled

        if self.mode in ("cls", "last"):
            pooled = states(starts if self.mode == "cls" else ends)
        else:
            turns = ceil_div(lengths.max(), _TOKENS_AT_A_TIME)
            pooled = jax.lax.fori_loop(
                0, turns, gather, jnp.full((len(ends), hidden.shape[1]), blank, jnp.float32)
            )
        if self.mode == "mean":
            pooled /= jnp.maximum(lengths, 1)[:, None]
        for layer in self.dense:
            pooled = layer(ops, pooled)
        return pooled
