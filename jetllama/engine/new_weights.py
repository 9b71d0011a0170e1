"""Reads new weights for a running engine. They must suit the programs that it has compiled."""

import traceback
from dataclasses import fields, replace
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from jetllama.checkpoint_convert.checkpoint import Checkpoint
from jetllama.checkpoint_convert.finite import FiniteCheckpoint
from jetllama.checkpoint_convert.formats import locate, open_checkpoint
from jetllama.checkpoint_convert.placement import load_model
from jetllama.checkpoint_convert.readers.arrays import ArrayCheckpoint, NamedArrays
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError, first_line
from jetllama.models.decoder import Decoder

WeightSource = str | NamedArrays  # A string is a checkpoint's location.


def without_explicit_axes(array: Any) -> Any:
    """The same shards on a mesh of automatic axes, or anything else as it is.

    An explicit mesh is part of an array's type, and would follow each slice to our own devices.
    """
    if not isinstance(array, jax.Array) or array.is_deleted():
        return array
    sharding = array.sharding
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    automatic = sharding.update(mesh=Mesh(sharding.mesh.devices, sharding.mesh.axis_names))
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, automatic, shards)


def _open_path(path: str, layout: Layout) -> Checkpoint:
    checkpoint = open_checkpoint(*locate(path))
    checkpoint.open_weights()
    old, new = layout.model, checkpoint.config
    new = new if old.vision else replace(new, vision=None)
    for name in (each.name for each in fields(old)):
        if getattr(new, name) != getattr(old, name):
            raise ConfigError(
                f"{path} is another model: its `{name}` is {getattr(new, name)!r:.100}, and this "
                f"one's is {getattr(old, name)!r:.100}; start a new engine for it"
            )
    return checkpoint


def open_source(source: WeightSource, layout: Layout) -> Checkpoint:
    """Checks every tensor's name, shape and format, and reads none."""
    if isinstance(source, str):
        checkpoint = _open_path(source, layout)
    else:
        arrays = {label: without_explicit_axes(array) for label, array in source.items()}
        # A backend that shares the host copies each weight as it packs it.
        checkpoint = ArrayCheckpoint(
            layout.model, arrays, copied=not layout.backend.shares_the_host
        )
    stored = checkpoint.stored_formats()
    for name, tensor in layout.model.tensors.items():
        given, wanted = stored[name], layout.formats[name]
        if given != wanted and (given.scheme or wanted.order):
            raise ConfigError(
                f"tensor {tensor.label} is not quantized as this engine holds it; give weights "
                "in the form that it was started with"
            )
    return checkpoint


def read_weights(checkpoint: Checkpoint, layout: Layout) -> Decoder:
    """Puts them on the devices, beside the weights that are there."""
    finite = FiniteCheckpoint(checkpoint, layout.backend.dtype)
    try:
        return load_model(finite, layout.partition, layout.mesh, layout.backend, layout.formats)
    except (ConfigError, jax.errors.JaxRuntimeError) as error:
        traceback.clear_frames(error.__traceback__)  # They hold what had been loaded.
        raise ConfigError(f"the new weights cannot be used: {first_line(error)}") from error


def has_room_for_more_weights(layout: Layout) -> bool:
    """Whether steps can go on beside a second copy. It is taken to fit where memory is not reported."""
    needed = layout.weight_bytes + layout.working_bytes
    reports = [device.memory_stats() or {} for device in layout.mesh.local_devices]
    return all(
        each["bytes_limit"] - each["bytes_in_use"] >= needed
        for each in reports
        if "bytes_limit" in each
    )
