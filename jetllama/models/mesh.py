"""The one axis of the mesh that a model is split over."""

from collections.abc import Callable
from typing import TypeVar

import jax

MESH_AXIS = "model"
T = TypeVar("T")


def sum_over_devices(x: jax.Array) -> jax.Array:
    return x if jax.lax.axis_size(MESH_AXIS) == 1 else jax.lax.psum(x, MESH_AXIS)


def run_unsharded(work: Callable[[], T]) -> T:
    """Runs layers as on a one-device mesh, but with no `shard_map`, so values are not traced."""
    return jax.vmap(work, out_axes=None, axis_name=MESH_AXIS, axis_size=1)()
