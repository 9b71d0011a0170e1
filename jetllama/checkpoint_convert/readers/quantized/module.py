"""One quantized matrix of a checkpoint, repacked into a scheme of ours with the same levels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers.tensor_files import FileTensor
from jetllama.errors import ConfigError
from jetllama.quantization.array import QuantizedArray, pack_nibbles
from jetllama.quantization.rounding import QuantizedRows, build_in_chunks
from jetllama.quantization.schemes import BLOCK, Format, Scheme
from jetllama.util.arrays import HostArray, ceil_div, pad_to, round_up

INT32 = ("I32",)
FLOATS = ("F16", "BF16", "F32")


class GroupedRows(NamedTuple):
    """Some rows of a matrix. A weight is (level - zero) * scale, by its column's group."""

    levels: HostArray  # [rows, columns], from 0 to 15 or of the scheme's element type.
    scales: HostArray  # [rows, groups]
    zeros: HostArray | int = 0  # Shaped like `scales`, or one for all.


def unpack_words(words: HostArray, bits: int) -> HostArray:
    """Unpacks int32 [rows, n] into uint8 [rows, n * 32 / bits], each word's lowest bits first."""
    each_byte = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return each_byte
    return np.stack([each_byte & 15, each_byte >> 4], axis=-1).reshape(len(words), -1)


class QuantizedModule(ABC):
    """A quantized linear module. A subclass claims its tensors with `take`, which checks them."""

    scheme: Scheme
    group_size: int
    separator = "."  # Between the module's name and that of one of its tensors.
    g_idx: FileTensor | None = None  # Each column's group, if the file gives it (act-order).

    def __init__(self, name: str, shape: tuple[int, int], stored: dict[str, FileTensor]) -> None:
        """`name` is the module's. Its tensors are taken out of `stored`."""
        self.name = name
        self.shape = shape
        self._stored = stored

    @abstractmethod
    def rows(self, rows: slice) -> GroupedRows:
        """Reads some rows, with the columns in the file's order."""

    def error(self, why: str) -> ConfigError:
        return ConfigError(f"the quantized module {self.name} {why}")

    def has(self, part: str) -> bool:
        return self.name + self.separator + part in self._stored

    def take(self, part: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> FileTensor:
        tensor = self._stored.pop(self.name + self.separator + part, None)
        if tensor is None:
            raise self.error(f"has no {part}; download it again")
        if tuple(tensor.shape) not in shapes or tensor.dtype not in dtypes:
            raise self.error(
                f"has {part} as {tensor.dtype} {tuple(tensor.shape)}, but its config implies "
                f"{' or '.join(dtypes)} {shapes[0]}"
            )
        return tensor

    @property
    def groups(self) -> int:
        return ceil_div(self.shape[1], self.group_size)

    @cached_property
    def order(self) -> HostArray | None:
        """The permutation that sorts the columns by group, or None if they are already sorted."""
        if self.g_idx is None:
            return None
        groups = self.g_idx.read_all()
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(self.shape[1]) // self.group_size):
            raise self.error(f"has a g_idx that does not put {self.group_size} columns in a group")
        return None if (np.diff(order) > 0).all() else order

    @property
    def format(self) -> Format:
        if self.order is None:
            return Format(self.scheme)
        return Format(self.scheme, blake2b(self.order.tobytes(), digest_size=16).hexdigest())

    def read(self, index: Index) -> QuantizedArray:
        rows, columns = index

        def repack(chunk: slice) -> QuantizedRows:
            return self._repack(self.rows(slice(rows.start + chunk.start, rows.start + chunk.stop)))

        return build_in_chunks((rows.stop - rows.start, self.shape[1]), self.scheme, repack)[
            :, columns
        ]

    def _repack(self, grouped: GroupedRows) -> QuantizedRows:
        scheme, columns = self.scheme, self.shape[1]
        levels, scales = grouped.levels, grouped.scales.astype(np.float32)
        if self.order is not None:
            levels = levels[:, self.order]
        if scheme.block is None:
            return QuantizedRows(levels, scales)
        levels = pad_to(levels, len(levels), round_up(columns, BLOCK))
        group_of_block = np.arange(0, columns, BLOCK) // self.group_size

        def by_block(values: HostArray) -> HostArray:
            if not (np.abs(values) <= np.finfo(scheme.scale_type).max).all():
                raise self.error(f"has scales that {scheme.scale_type} cannot hold")
            return values.astype(scheme.scale_type)[:, group_of_block]

        if not scheme.has_offsets:
            return QuantizedRows(levels, by_block(scales))
        return QuantizedRows(
            pack_nibbles(levels), by_block(scales), by_block(-scales * grouped.zeros)
        )
