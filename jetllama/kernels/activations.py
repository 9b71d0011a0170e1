"""The activation functions, in plain XLA."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def materialize(hidden: jax.Array, like: jax.Array) -> jax.Array:
    """Adds a barrier, or XLA would recompute the activation for each tile of the next matmul."""
    return jnp.asarray(jax.lax.optimization_barrier(hidden.astype(like.dtype)))


class Activation(NamedTuple):
    name: str  # A key of `ACTIVATIONS`.
    gated: bool = False  # Whether each row is two halves, and gives activation(first) * second.

    def __call__(self, x: jax.Array) -> jax.Array:
        function, wide = ACTIVATIONS[self.name], x.astype(jnp.float32)
        if not self.gated:
            return materialize(function(wide), x)
        gate, up = jnp.split(wide, 2, axis=-1)
        return materialize(function(gate) * up, x)


SWIGLU = Activation("silu", gated=True)
