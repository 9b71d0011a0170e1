"""Loads a model onto a mesh, a tensor at a time, each shard going straight to its device.

Each array of the result is the devices' packed shards concatenated along axis 0, whatever that axis
means to the backend, so one partition spec serves them all.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, groupby
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index
from jetllama.kernels.backend import Backend, PackedMatrix
from jetllama.models.config import ModelConfig
from jetllama.models.decoder import Decoder
from jetllama.models.layers import MatrixSegment, SegmentedMatrix
from jetllama.models.mesh import MESH_AXIS
from jetllama.models.sharding import Partition
from jetllama.models.tensors import AnyAxis, Tensor
from jetllama.quantization.array import Matrix, QuantizedArray, stack_rows
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import Formats, Scheme
from jetllama.util.arrays import Leaf, concatenate, pad_to
from jetllama.util.progress import track

WEIGHT_SPEC = P(MESH_AXIS)


@dataclass
class _ShardReader:
    """Reads one tensor's shard for each device in turn, without reading any weight twice."""

    checkpoint: Checkpoint
    partition: Partition
    tensor: Tensor
    scheme: Scheme | None
    devices: Sequence[Any]
    needs_whole_rows: bool  # Whether it is being quantized, with one scale for each row.
    _last_index: Index | None = None
    _last: Matrix = None

    def _read(self, index: Index) -> Matrix:
        """Keeps the last read, since devices that share a KV head or a vector ask in turn."""
        if index != self._last_index:
            self._last = self.checkpoint.read_as(self.tensor.name, index, self.scheme)
            self._last_index = index
        return self._last

    def shard_for(self, device: int) -> Matrix:
        rows, *columns = self.partition.index(self.tensor, device)
        whole_rows, *whole_columns = self.checkpoint.whole(self.tensor.name)
        stop = min(rows.stop, whole_rows.stop)
        # A shard that is all padding still needs its dtypes, so it reads one row and keeps none.
        stored_rows = slice(min(rows.start, stop - 1), stop)
        if self.needs_whole_rows:
            shard = self._read((stored_rows, *whole_columns))[:, columns[0]]
        else:
            shard = self._read((stored_rows, *columns))
        if isinstance(shard, jax.Array):  # It is packed on its device, and never meets the host.
            shard = jax.device_put(shard, self.devices[device])
        kept = max(stop - rows.start, 0)
        return jax.tree.map(lambda leaf: pad_to(leaf[:kept], rows.stop - rows.start), shard)


def _pack_segments(
    tensors: tuple[Tensor, ...],
    formats: Formats,
    matrix: Callable[[tuple[Tensor, ...]], PackedMatrix],
    order: Callable[[Tensor], jax.Array],
) -> PackedMatrix | SegmentedMatrix:
    """One packed matrix, or segments if the tensors differ in format or have permuted columns."""
    segments = []
    for shared, group in groupby(tensors, key=lambda tensor: formats[tensor.name]):
        same_format = tuple(group)
        segments.append(
            MatrixSegment(matrix(same_format), order(same_format[0]) if shared.order else None)
        )
    is_plain = len(segments) == 1 and segments[0].order is None
    return segments[0].weight if is_plain else SegmentedMatrix(tuple(segments))


def _is_tied(config: ModelConfig, table: Tensor) -> bool:
    return config.tied and table.name == "embedding"


@dataclass
class _CheckpointProvider:
    """The `ArrayProvider` that reads a checkpoint."""

    checkpoint: Checkpoint
    partition: Partition
    sharding: NamedSharding
    backend: Backend
    formats: Formats
    progress: Iterator[str]

    def __post_init__(self) -> None:
        self._stored = self.checkpoint.stored_formats()
        self._devices = list(self.sharding.mesh.devices.flat)

    def local_size(self, axis: AnyAxis) -> int:
        return self.partition.local_size(axis)

    def whole_experts(self) -> int | None:
        return self.partition.local_experts if self.partition.expert_parallel else None

    def vector(self, *tensors: Tensor) -> jax.Array:
        def join(shards: list[Leaf]) -> Leaf:
            return concatenate([shard.astype(np.float32) for shard in shards])

        array: jax.Array = self._load(tensors, join)
        return array

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        def matrix(same_format: tuple[Tensor, ...]) -> PackedMatrix:
            return self._load(
                same_format, lambda shards: self.backend.pack_stacked(self._cast(shards))
            )

        return _pack_segments(tensors, self.formats, matrix, self._order)

    def _order(self, tensor: Tensor) -> jax.Array:
        order = self.checkpoint.column_order(tensor.name).astype(np.int32)
        array: jax.Array = self._put_shards(lambda n: order[self.partition.index(tensor, n)[1]])
        return array

    def table(self, tensor: Tensor) -> PackedMatrix:
        tied = _is_tied(self.partition.config, tensor)
        return self._load(
            (tensor,), lambda shards: self.backend.pack_embedding(self._cast(shards)[0], tied)
        )

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        readers = [self._readers(tensors) for tensors in each]

        def shard_for(device: int) -> PackedMatrix:
            held = readers[self.partition.experts_on(device)]
            shards = [reader.shard_for(device) for reader in chain.from_iterable(held)]
            return self.backend.pack_experts(stack_rows(self._cast(shards)), len(held))

        return self._put_shards(shard_for)

    def _cast(self, shards: list[Matrix]) -> list[Matrix]:
        if isinstance(shards[0], QuantizedArray):
            return shards
        floats: list[Leaf] = shards
        return [shard.astype(self.backend.dtype, copy=False) for shard in floats]

    def _readers(self, tensors: Sequence[Tensor]) -> list[_ShardReader]:
        readers = []
        for tensor in tensors:
            scheme = self.formats[tensor.name].scheme
            by_row = bool(scheme and not scheme.block and not self._stored[tensor.name].scheme)
            readers.append(
                _ShardReader(self.checkpoint, self.partition, tensor, scheme, self._devices, by_row)
            )
            next(self.progress)
        return readers

    def _load(self, tensors: tuple[Tensor, ...], combine: Callable[[list[Any]], Any]) -> Any:
        readers = self._readers(tensors)
        return self._put_shards(
            lambda number: combine([each.shard_for(number) for each in readers])
        )

    def _put_shards(self, shard_for: Callable[[int], Any]) -> Any:
        shards = []
        for number, device in enumerate(self._devices):
            if device in self.sharding.addressable_devices:
                shards.append(jax.device_put(shard_for(number), device, may_alias=True))
        return jax.tree.map(self._join, *jax.block_until_ready(shards))

    def _join(self, *shards: jax.Array) -> jax.Array:
        shape = (self.partition.devices * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.sharding, list(shards))


@lru_cache(maxsize=1024)  # Layers repeat their shapes, and so do the plans that are compared.
def _packed_shapes(
    backend: Backend, method: str, shape: tuple[int, ...], scheme: Scheme | None, *options: Any
) -> PackedMatrix:
    """The shapes that the backend's packing `method` gives for a matrix of this shape and scheme.

    The method is given by name, since equal backends have unequal bound methods, which would miss
    the `lru_cache`.
    """
    plain = jax.ShapeDtypeStruct(shape, backend.dtype)
    unpacked = abstract_quantized(shape, scheme) if scheme else plain
    return jax.eval_shape(lambda weight: getattr(backend, method)(weight, *options), unpacked)


@dataclass
class _ShapeProvider:
    """The `ArrayProvider` that gives only the shapes of what `_CheckpointProvider` would load."""

    partition: Partition
    sharding: NamedSharding
    backend: Backend
    formats: Formats

    def local_size(self, axis: AnyAxis) -> int:
        return self.partition.local_size(axis)

    def whole_experts(self) -> int | None:
        return self.partition.local_experts if self.partition.expert_parallel else None

    def _stacked_shape(self, tensors: tuple[Tensor, ...]) -> tuple[int, ...]:
        rows = sum(self.local_size(tensor.axes[0]) for tensor in tensors)
        return rows, *map(self.local_size, tensors[0].axes[1:])

    def _global_shape(self, shard: Any) -> Any:
        shape = (self.partition.devices * shard.shape[0], *shard.shape[1:])
        return jax.ShapeDtypeStruct(shape, shard.dtype, sharding=self.sharding)

    def vector(self, *tensors: Tensor) -> Any:
        return self._global_shape(jax.ShapeDtypeStruct(self._stacked_shape(tensors), np.float32))

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        def order(tensor: Tensor) -> Any:
            return self._global_shape(
                jax.ShapeDtypeStruct((self.local_size(tensor.axes[1]),), np.int32)
            )

        return _pack_segments(tensors, self.formats, partial(self._pack, "pack"), order)

    def table(self, tensor: Tensor) -> PackedMatrix:
        tied = _is_tied(self.partition.config, tensor)
        return self._pack("pack_embedding", (tensor,), tied)

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        held = each[self.partition.experts_on(0)]  # Every device's shard has the same shape.
        return self._pack("pack_experts", tuple(chain.from_iterable(held)), len(held))

    def _pack(self, method: str, tensors: tuple[Tensor, ...], *options: Any) -> Any:
        shape, scheme = self._stacked_shape(tensors), self.formats[tensors[0].name].scheme
        packed = _packed_shapes(self.backend, method, shape, scheme, *options)
        return jax.tree.map(self._global_shape, packed)


def load_model(
    checkpoint: Checkpoint, partition: Partition, mesh: Mesh, backend: Backend, formats: Formats
) -> Decoder:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    progress = track(list(partition.config.tensors), "Loading weights")
    try:
        provider = _CheckpointProvider(checkpoint, partition, sharding, backend, formats, progress)
        return partition.config.build(provider)
    finally:
        progress.close()
        backend.end_packing()


def abstract_model(partition: Partition, mesh: Mesh, backend: Backend, formats: Formats) -> Decoder:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    return partition.config.build(_ShapeProvider(partition, sharding, backend, formats))
