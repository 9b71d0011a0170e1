"""MXFP4, as gpt-oss is published: one pair of tensors holds a projection of every expert."""

import numpy as np

from jetllama.checkpoint_convert.readers.quantized.module import GroupedRows, QuantizedModule
from jetllama.checkpoint_convert.readers.tensor_files import FileTensor
from jetllama.quantization.array import e8m0_values
from jetllama.quantization.rounding import QuantizedRows
from jetllama.quantization.schemes import BLOCK, MXFP4


class Mxfp4Experts(QuantizedModule):
    """The experts stacked by rows. Each block has 32 E2M1 nibbles, and a power of two as its scale."""

    scheme = MXFP4
    group_size = BLOCK
    separator = "_"

    def __init__(self, name: str, shape: tuple[int, int], stored: dict[str, FileTensor]) -> None:
        super().__init__(name, shape, stored)
        experts = max(stored[f"{name}_blocks"].shape[0], 1)
        self._rows_each = shape[0] // experts
        by_block = (experts, self._rows_each, self.groups)
        self._nibbles = self.take("blocks", ("U8",), (*by_block, BLOCK // 2))
        self._exponents = self.take("scales", ("U8",), by_block)

    def rows(self, rows: slice) -> GroupedRows:
        """The rows are all one expert's. Their levels stay two to a byte."""
        expert, first = divmod(rows.start, self._rows_each)
        count = rows.stop - rows.start
        index = slice(expert, expert + 1), slice(first, first + count), slice(0, self.groups)
        scales = e8m0_values(self._exponents.read(index)[0])
        if np.isnan(scales).any():
            raise self.error("has scales that are not numbers")
        nibbles = self._nibbles.read((*index, slice(0, BLOCK // 2))).reshape(count, -1)
        return GroupedRows(nibbles, scales)

    def _repack(self, grouped: GroupedRows) -> QuantizedRows:
        return QuantizedRows(grouped.levels, grouped.scales)
