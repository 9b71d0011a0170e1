"""Builds a model on a mesh, a tensor at a time, each device's part going straight to that device.

Each array of the result is the devices' packed parts end to end along axis 0, whatever that axis
means to the backend, so one partition spec serves them all.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jetllama.arrays import pad_to
from jetllama.checkpoint_convert.checkpoint import Checkpoint, tensor_scheme
from jetllama.kernels.backend import Backend
from jetllama.models.llama import Llama
from jetllama.models.sharding import MESH_AXIS, Partition
from jetllama.progress import track
from jetllama.quantization.array import Matrix, QuantizedArray, stack_rows
from jetllama.quantization.rounding import abstract_quantized

WEIGHT_SPEC = P(MESH_AXIS)


def _build(partition: Partition, vector: Callable[[str], Any], matrix: Callable[..., Any]) -> Llama:
    return Llama.build(partition.config, partition.vocab // partition.devices, vector, matrix)


def _read_part(
    checkpoint: Checkpoint, partition: Partition, name: str, device: int, scheme: str | None
) -> Matrix:
    rows, columns = partition.index(name, device)
    stop = min(rows.stop, checkpoint.config.shape(name)[0])
    # A part that is all padding still needs its types: it reads one row, and keeps none.
    part = checkpoint.read_as(name, (slice(min(rows.start, stop - 1), stop), columns), scheme)
    kept = max(stop - rows.start, 0)
    return jax.tree.map(lambda leaf: pad_to(leaf[:kept], rows.stop - rows.start), part)


def load_model(
    checkpoint: Checkpoint, partition: Partition, mesh: Mesh, backend: Backend, scheme: str | None
) -> Llama:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    mine = {i: d for i, d in enumerate(mesh.devices.flat) if d in sharding.addressable_devices}
    progress = track(checkpoint.config.tensor_names(), "Loading weights")

    def place(part_for: Callable[[int], Any]) -> Any:
        def join(*parts: jax.Array) -> jax.Array:
            shape = (partition.devices * len(parts[0]), *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

        parts = [jax.device_put(part_for(i), device, may_alias=True) for i, device in mine.items()]
        return jax.tree.map(join, *jax.block_until_ready(parts))

    def vector(name: str) -> Any:
        next(progress)
        gain = np.array(checkpoint.read(name, checkpoint.whole(name)), np.float32)
        return place(lambda _: gain)

    def matrix(*names: str) -> Any:
        def packed(device: int) -> Any:
            parts = [_read_part(checkpoint, partition, name, device, scheme) for name in names]
            if not isinstance(parts[0], QuantizedArray):
                parts = [np.asarray(part, backend.dtype) for part in parts]
            return backend.pack(stack_rows(parts))

        for _ in names:
            next(progress)
        return place(packed)

    try:
        return _build(partition, vector, matrix)
    finally:
        progress.close()


def abstract_model(partition: Partition, mesh: Mesh, backend: Backend, scheme: str | None) -> Llama:
    """What `load_model` would give, as shapes alone."""
    known: dict[Any, Any] = {}

    def spread(part: Any) -> jax.ShapeDtypeStruct:
        shape = (partition.devices * part.shape[0], *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=NamedSharding(mesh, WEIGHT_SPEC))

    def vector(name: str) -> Any:
        return spread(jax.ShapeDtypeStruct(partition.config.shape(name), np.float32))

    def matrix(*names: str) -> Any:
        sizes = [[s.stop - s.start for s in partition.index(name, 0)] for name in names]
        key = shape, kind = (sum(s[0] for s in sizes), sizes[0][1]), tensor_scheme(names[0], scheme)
        if key not in known:
            plain = jax.ShapeDtypeStruct(shape, backend.dtype)
            known[key] = jax.eval_shape(
                backend.pack, abstract_quantized(shape, kind) if kind else plain
            )
        return jax.tree.map(spread, known[key])

    return _build(partition, vector, matrix)
