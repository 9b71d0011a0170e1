"""Builds a model on a mesh, a tensor at a time, each device's part going straight to that device.

Each array of the result is the devices' packed parts end to end along axis 0, whatever that axis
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
from jetllama.models.layers import Piece, Pieces
from jetllama.models.mesh import MESH_AXIS
from jetllama.models.sharding import Partition
from jetllama.models.tensors import Axis, Tensor
from jetllama.quantization.array import Matrix, QuantizedArray, stack_rows
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import Formats, Scheme
from jetllama.util.arrays import HostArray, pad_to
from jetllama.util.progress import track

WEIGHT_SPEC = P(MESH_AXIS)


@dataclass
class _PartReader:
    """Reads one tensor's part for each device in turn, and no weight twice."""

    checkpoint: Checkpoint
    partition: Partition
    tensor: Tensor
    scheme: Scheme | None
    needs_whole_rows: bool  # Whether it is being quantized, with one scale for each row.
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
        if self.needs_whole_rows:
            part = self._read((stored_rows, *whole_columns))[:, columns[0]]
        else:
            part = self._read((stored_rows, *columns))
        kept = max(stop - rows.start, 0)
        return jax.tree.map(lambda leaf: pad_to(leaf[:kept], rows.stop - rows.start), part)


def _in_pieces(
    tensors: tuple[Tensor, ...],
    formats: Formats,
    matrix: Callable[[tuple[Tensor, ...]], PackedMatrix],
    order: Callable[[Tensor], jax.Array],
) -> PackedMatrix | Pieces:
    """One matrix, unless the tensors differ in format or have their columns in another order."""
    pieces = []
    for shared, group in groupby(tensors, key=lambda tensor: formats[tensor.name]):
        alike = tuple(group)
        pieces.append(Piece(matrix(alike), order(alike[0]) if shared.order else None))
    is_plain = len(pieces) == 1 and pieces[0].order is None
    return pieces[0].weight if is_plain else Pieces(tuple(pieces))


def _is_tied(config: ModelConfig, table: Tensor) -> bool:
    return config.tied and Axis.VOCAB in table.axes


@dataclass
class _Loader:
    """The `Supplier` that reads a checkpoint."""

    checkpoint: Checkpoint
    partition: Partition
    sharding: NamedSharding
    backend: Backend
    formats: Formats
    progress: Iterator[str]

    def __post_init__(self) -> None:
        self._stored = self.checkpoint.stored_formats()

    def local_size(self, axis: Axis) -> int:
        return self.partition.local_size(axis)

    def vector(self, *tensors: Tensor) -> jax.Array:
        def join(parts: list[HostArray]) -> HostArray:
            return np.concatenate(parts, dtype=np.float32)

        placed: jax.Array = self._place(tensors, join)
        return placed

    def matrix(self, *tensors: Tensor) -> PackedMatrix:
        def matrix(alike: tuple[Tensor, ...]) -> PackedMatrix:
            return self._place(alike, lambda parts: self.backend.pack(self._stack(parts)))

        return _in_pieces(tensors, self.formats, matrix, self._order)

    def _order(self, tensor: Tensor) -> jax.Array:
        order = self.checkpoint.column_order(tensor.name).astype(np.int32)
        placed: jax.Array = self._on_each(lambda n: order[self.partition.index(tensor, n)[1]])
        return placed

    def table(self, tensor: Tensor) -> PackedMatrix:
        tied = _is_tied(self.partition.config, tensor)
        return self._place(
            (tensor,), lambda parts: self.backend.pack_table(self._stack(parts), tied)
        )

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
            scheme = self.formats[tensor.name].scheme
            by_row = bool(scheme and not scheme.block and not self._stored[tensor.name].scheme)
            readers.append(_PartReader(self.checkpoint, self.partition, tensor, scheme, by_row))
            next(self.progress)
        return self._on_each(lambda number: combine([each.part_for(number) for each in readers]))

    def _on_each(self, part_for: Callable[[int], Any]) -> Any:
        shards = []
        for number, device in enumerate(np.ravel(self.sharding.mesh.devices)):
            if device in self.sharding.addressable_devices:
                shards.append(jax.device_put(part_for(number), device, may_alias=True))
        return jax.tree.map(self._join, *jax.block_until_ready(shards))

    def _join(self, *shards: jax.Array) -> jax.Array:
        shape = (self.partition.devices * len(shards[0]), *shards[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.sharding, list(shards))


@lru_cache(maxsize=1024)  # Layers repeat their shapes, and so do the plans that are compared.
def _packed_shapes(
    backend: Backend, method: str, shape: tuple[int, ...], scheme: Scheme | None, *options: Any
) -> PackedMatrix:
    """What the backend's `method` makes of such a matrix.

    The method is given by name, since equal backends have unequal bound methods and would miss the cache.
    """
    plain = jax.ShapeDtypeStruct(shape, backend.dtype)
    unpacked = abstract_quantized(shape, scheme) if scheme else plain
    return jax.eval_shape(lambda weight: getattr(backend, method)(weight, *options), unpacked)


@dataclass
class _Shapes:
    """The `Supplier` that gives what `_Loader` would, as shapes alone."""

    partition: Partition
    sharding: NamedSharding
    backend: Backend
    formats: Formats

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
        def order(tensor: Tensor) -> Any:
            return self._spread(jax.ShapeDtypeStruct((self.local_size(tensor.axes[1]),), np.int32))

        return _in_pieces(tensors, self.formats, partial(self._pack, "pack"), order)

    def table(self, tensor: Tensor) -> PackedMatrix:
        tied = _is_tied(self.partition.config, tensor)
        return self._pack("pack_table", (tensor,), tied)

    def experts(self, each: Sequence[Sequence[Tensor]]) -> PackedMatrix:
        return self._pack("pack_experts", tuple(chain.from_iterable(each)), len(each))

    def _pack(self, method: str, tensors: tuple[Tensor, ...], *options: Any) -> Any:
        shape, scheme = self._stacked_shape(tensors), self.formats[tensors[0].name].scheme
        packed = _packed_shapes(self.backend, method, shape, scheme, *options)
        return jax.tree.map(self._spread, packed)


def load_model(
    checkpoint: Checkpoint, partition: Partition, mesh: Mesh, backend: Backend, formats: Formats
) -> Decoder:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    progress = track(list(partition.config.tensors), "Loading weights")
    try:
        loader = _Loader(checkpoint, partition, sharding, backend, formats, progress)
        return partition.config.build(loader)
    finally:
        progress.close()


def abstract_model(partition: Partition, mesh: Mesh, backend: Backend, formats: Formats) -> Decoder:
    sharding = NamedSharding(mesh, WEIGHT_SPEC)
    return partition.config.build(_Shapes(partition, sharding, backend, formats))
