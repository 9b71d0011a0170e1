"""What the two attention kernels do to their operands."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Batch, Pages


def in_hbm(pages: Pages, interpret: Any) -> list[Any]:
    """Left to itself, XLA copies a layer's scales to VMEM whole, to read a few of them."""
    arrays = jax.tree.leaves(pages)
    return (
        arrays if interpret else [pltpu.with_memory_space_constraint(a, pltpu.HBM) for a in arrays]
    )


def find_runs(batch: Batch, wanted: jax.Array, breaks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each run's first token [T], and how many runs there are [1].

    A run is one step of a grid: `wanted` tokens of one sequence, ending before any in `breaks`.
    """
    tokens = jnp.arange(batch.size)
    heads = wanted & (breaks | (tokens == batch.starts[batch.owners]))
    seen = jnp.cumsum(heads)
    firsts = jnp.sum(seen[None, :] <= tokens[:, None], axis=1)
    return jnp.where(firsts < batch.size, firsts, 0), seen[-1:]
