"""A flat list of work, so that a loop runs as long as all the work and no longer."""

import jax
import jax.numpy as jnp


class WorkList:
    """Numbers the items of several owners in order, where owner n has counts[n] of them."""

    def __init__(self, counts: jax.Array) -> None:
        self._ends = jnp.cumsum(counts)
        self._starts = self._ends - counts
        self.total = counts.sum()

    def locate(self, items: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each item's owner, and its index among that owner's items. Items are below `total`."""
        owners = jnp.sum(self._ends <= items[..., None], axis=-1)
        return owners, items - self._starts[owners]
