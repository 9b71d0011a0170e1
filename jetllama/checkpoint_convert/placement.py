"""Builds a model on a mesh, a tensor at a time, each device's part going straight to that device.

Each array of the result is the devices' packed parts end to end along axis 0, whatever that axis
means to the backend, so one partition spec serves them all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jetllama.arrays import HostArray, pad_to
from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index
from jetllama.kernels.backend import Backend, PackedMatrix
from jetllama.models.decoder import Decoder
from jetllama.models.mesh import MESH_AXIS
from jetllama.models.sharding import Partition
from jetllama.models.tensors import Axis, Tensor
from jetllama.progress import track
from jetllama.quantization.array import Matrix, QuantizedArray, stack_rows
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import Scheme, scheme_named

WEIGHT_SPEC = P(MESH_AXIS)


@dataclass
class _PartReader:
    """Reads one tensor's part for each device in turn, and no weight twice."""

    checkpoint: Checkpoint
    partition: Partition
    tensor: Tensor
    scheme: str | None
    _last_index: Index | None = None
    _last: Matrix = None

    def _read(self, index: Index) -> Matrix:
        """Devices that share a KV head, or a vector, ask for the same part one after another."""
        if index != self._last_index:
            self._last = self.checkpoint.read_as(self.tensor.name, index, self.scheme)
            self._last_index = index
        return self._last

    def part_for(self, device: int) -> Matrix:
        rows, *columns = self.partition.index(self.tensor, device)
        whole_rows, *whole_columns = self.checkpoint.whole(self.tensor.name)
        stop = min(rows.stop, whole_rows.stop)
        # A part that is all padding still needs its types: it reads one row, and keeps none.
        stored_rows = slice(min(rows.start, stop - 1), stop)
        if self.checkpoint.needs_whole_rows(self.tensor.name, self.scheme):
            part = self._read((stored_rows, *whole_columns))[:, columns[0]]
        else:
            part = self._read((stored_rows, *columns))
        kept = max(stop - rows.start, 0)
        return jax.tree.map(lambda leaf: pad_to(leaf[:kept], rows.stop - rows.start), part)


@dataclass
class _Loader:
    """The `Supplier` that reads a checkpoint."""

    checkpoint: Checkpoint
    partition: Partition
    sharding: NamedSharding
    backend: Backend
    scheme: str | None
    progress: Iterator[str]

    def local_size(self, axis: Axis) -> int:
        return self.partition.local_size(axis)

    def vector(self, *tensors: Tensor) -> jax.Array:
        def join(parts: list[HostArray]) -> HostArray:
            return np.concatenate(parts, dtype=np.float32)

        placed: jax.Array = self._place(tensors, join)
        return placed

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        return self._place(tensors, lambda parts: self.backend.pack(self._stack(parts)))

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        def pack(parts: list[Matrix]) -> PackedMatrix:
            return self.backend.pack_experts(self._stack(parts), len(each))

        return self._place(tuple(chain.from_iterable(each)), pack)

    def _stack(self, parts: list[Matrix]) -> Matrix:
        if not isinstance(parts[0], QuantizedArray):
            parts = [np.asarray(part, self.backend.dtype) for part in parts]
        return stack_rows(parts)

    def _place(self, tensors: tuple[Tensor, ...], combine: Callable[[list[Any]], Any]) -> Any:
        readers = []
        for tensor in tensors:
            readers.append(_PartReader(self.checkpoint, self.partition, tensor, self.scheme))
            next(self.progress)
        shards = []
        for number, device in enumerate(np.ravel(self.sharding.mesh.devices)):
            if device in self.sharding.addressable_devices:
                on_host = combine([reader.part_for(number) for reader in readers])
                shards.append(jax.device_put(on_host, device, may_alias=True))
        return jax.tree.map(self._join, *jax.block_until_ready(shards))

    def _join(self, *shards: jax.Array) -> jax.Array:
        shape = (self.partition.devices * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.sharding, list(shards))


@dataclass
class _Shapes:
    """The `Supplier` that gives what `_Loader` would, as shapes alone."""

    partition: Partition
    sharding: NamedSharding
    backend: Backend
    scheme: Scheme | None
    _packed: dict[Any, PackedMatrix] = field(default_factory=dict)  # Layers repeat their shapes.

    def local_size(self, axis: Axis) -> int:
        return self.partition.local_size(axis)

    def _stacked_shape(self, tensors: tuple[Tensor, ...]) -> tuple[int, ...]:
        rows = sum(self.local_size(tensor.axes[0]) for tensor in tensors)
        return rows, *map(self.local_size, tensors[0].axes[1:])

    def _spread(self, part: Any) -> Any:
        shape = (self.partition.devices * part.shape[0], *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype, sharding=self.sharding)

    def vector(self, *tensors: Tensor) -> Any:
        return self._spread(jax.ShapeDtypeStruct(self._stacked_shape(tensors), np.float32))

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        return self._packed_shapes(tensors, experts=None)

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        return self._packed_shapes(tuple(each[0]), experts=len(each))

    def _packed_shapes(self, tensors: tuple[Tensor, ...], experts: int | None) -> PackedMatrix:
        rows, columns = self._stacked_shape(tensors)
        shape, scheme = (rows * (experts or 1), columns), tensors[0].scheme(self.scheme)
        key = (shape, scheme, experts)
        if key not in self._packed:
            plain = jax.ShapeDtypeStruct(shape, self.backend.dtype)
            unpacked = abstract_quantized(shape, scheme) if scheme else plain
            pack = (
                partial(self.backend.pack_experts, count=experts) if experts else self.backend.pack
            )
            self._packed[key] = jax.eval_shape(pack, unpacked)
        return jax.tree.map(self._spread, self._packed[key])


def load_model(
    checkpoint: Checkpoint, partition: Partition, mesh: Mesh, backend: Backend, scheme: str | None
) -> Decoder:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    progress = track(list(partition.config.tensors), "Loading weights")
    try:
        loader = _Loader(checkpoint, partition, sharding, backend, scheme, progress)
        return partition.config.build(loader)
    finally:
        progress.close()


def abstract_model(
    partition: Partition, mesh: Mesh, backend: Backend, scheme: str | None
) -> Decoder:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    return partition.config.build(_Shapes(partition, sharding, backend, scheme_named(scheme)))
