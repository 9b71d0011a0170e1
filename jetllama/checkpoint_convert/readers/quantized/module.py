"""One quantized matrix of a checkpoint, repacked into a scheme of ours with the same levels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers.tensor_files import Stored
from jetllama.errors import ConfigError
from jetllama.quantization.array import QuantizedArray, pack_nibbles
from jetllama.quantization.rounding import Parts, by_chunks
from jetllama.quantization.schemes import BLOCK, Format, Scheme
from jetllama.util.arrays import HostArray, ceil_div, pad_to, round_up

INT32 = ("I32",)
FLOATS = ("F16", "BF16", "F32")


class Grouped(NamedTuple):
    """Some rows of a matrix. A weight is (level - zero) * scale, with those of its column's group."""

    levels: HostArray  # [rows, columns], from 0 to 15 or of the scheme's element type.
    scales: HostArray  # [rows, groups]
    zeros: HostArray | int = 0  # As scales.


def split_words(words: HostArray, bits: int) -> HostArray:
    """uint8 [rows, n * 32 / bits] from int32 [rows, n], each word's lowest bits first."""
    each_byte = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return each_byte
    return np.stack([each_byte & 15, each_byte >> 4], axis=-1).reshape(len(words), -1)


class QuantizedModule(ABC):
    """A subclass takes its tensors with `take`, which checks each."""

    scheme: Scheme
    group_size: int
    groups_of: Stored | None = None  # Each column's group, where they are not in order.

    def __init__(self, name: str, shape: tuple[int, int], stored: dict[str, Stored]) -> None:
        """`name` is the module's. Its tensors are taken out of `stored`."""
        self.name = name
        self.shape = shape
        self._stored = stored

    @abstractmethod
    def rows(self, rows: slice) -> Grouped:
        """With the columns in the file's order."""

    def refusal(self, why: str) -> ConfigError:
        return ConfigError(f"the quantized module {self.name} {why}")

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._stored

    def take(self, part: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> Stored:
        tensor = self._stored.pop(f"{self.name}.{part}", None)
        if tensor is None:
            raise self.refusal(f"has no {part}; download it again")
        if tuple(tensor.shape) not in shapes or tensor.dtype not in dtypes:
            raise self.refusal(
                f"has {part} as {tensor.dtype} {tuple(tensor.shape)}, but its config implies "
                f"{' or '.join(dtypes)} {shapes[0]}"
            )
        return tensor

    @property
    def groups(self) -> int:
        return ceil_div(self.shape[1], self.group_size)

    @cached_property
    def order(self) -> HostArray | None:
        """The columns sorted by group, unless they already are."""
        if self.groups_of is None:
            return None
        groups = self.groups_of.read_all()
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(self.shape[1]) // self.group_size):
            raise self.refusal(
                f"has a g_idx that does not put {self.group_size} columns in a group"
            )
        return None if (np.diff(order) > 0).all() else order

    @property
    def format(self) -> Format:
        if self.order is None:
            return Format(self.scheme)
        return Format(self.scheme, blake2b(self.order.tobytes(), digest_size=16).hexdigest())

    def read(self, index: Index) -> QuantizedArray:
        rows, columns = index

        def repack(chunk: slice) -> Parts:
            return self._repack(self.rows(slice(rows.start + chunk.start, rows.start + chunk.stop)))

        return by_chunks((rows.stop - rows.start, self.shape[1]), self.scheme, repack)[:, columns]

    def _repack(self, grouped: Grouped) -> Parts:
        scheme, columns = self.scheme, self.shape[1]
        levels, scales = grouped.levels, grouped.scales.astype(np.float32)
        if self.order is not None:
            levels = levels[:, self.order]
        if scheme.block is None:
            return Parts(levels, scales)
        levels = pad_to(levels, len(levels), round_up(columns, BLOCK))
        group_of_block = np.arange(0, columns, BLOCK) // self.group_size

        def by_block(values: HostArray) -> HostArray:
            if not (np.abs(values) <= np.finfo(scheme.scale_type).max).all():
                raise self.refusal(f"has scales that {scheme.scale_type} cannot hold")
            return values.astype(scheme.scale_type)[:, group_of_block]

        if not scheme.has_offsets:
            return Parts(levels, by_block(scales))
        return Parts(pack_nibbles(levels), by_block(scales), by_block(-scales * grouped.zeros))
