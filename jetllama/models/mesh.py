"""The one axis of the mesh that a model is split over."""

import jax

MESH_AXIS = "model"


def sum_over_devices(x: jax.Array) -> jax.Array:
    return x if jax.lax.axis_size(MESH_AXIS) == 1 else jax.lax.psum(x, MESH_AXIS)
