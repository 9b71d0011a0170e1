"""How each tool lays a quantized matrix out in its tensors."""

from abc import abstractmethod

import numpy as np

from jetllama.checkpoint_convert.readers.quantized.module import (
    FLOATS,
    INT32,
    GroupedRows,
    QuantizedModule,
    unpack_words,
)
from jetllama.checkpoint_convert.readers.tensor_files import FileTensor
from jetllama.quantization import schemes
from jetllama.quantization.schemes import Scheme
from jetllama.util.arrays import HostArray, ceil_div

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # The nibble of a word that holds each of its 8 rows.
_ALL = slice(None)
Shape = tuple[int, int]


def integer_scheme(bits: int, grouped: bool) -> Scheme:
    if bits == 4:
        return schemes.INT4_BLOCKS_F16
    return schemes.INT8_BLOCKS_F16 if grouped else schemes.INT8_PER_CHANNEL


def byte_scheme(is_integer: bool, grouped: bool) -> Scheme:
    """The scheme for weights that are stored one to a byte, as int8 or as FP8."""
    if is_integer:
        return integer_scheme(8, grouped)
    return schemes.FP8_BLOCKS if grouped else schemes.FP8_E4M3


def _words_for_rows(rows: slice, bits: int) -> tuple[slice, slice]:
    """The words that hold some rows, and where those rows are once the words are unpacked."""
    per_word = 32 // bits
    words = slice(rows.start // per_word, ceil_div(rows.stop, per_word))
    first_row = words.start * per_word
    return words, slice(rows.start - first_row, rows.stop - first_row)


class _PackedIntegers(QuantizedModule):
    """Unsigned levels of 4 or 8 bits, packed in 32-bit words."""

    def __init__(
        self,
        name: str,
        shape: Shape,
        stored: dict[str, FileTensor],
        bits: int,
        group_size: int | None,
    ) -> None:
        super().__init__(name, shape, stored)
        self.bits = bits
        self.group_size = group_size or shape[1]
        self.scheme = integer_scheme(bits, grouped=bool(group_size))
        self.take_tensors(*shape)

    @abstractmethod
    def take_tensors(self, outputs: int, inputs: int) -> None:
        """Takes this layout's tensors, for a matrix [outputs, inputs]."""

    def words(self, count: int) -> int:
        return ceil_div(count * self.bits, 32)

    def grouped(self, levels: HostArray, scales: HostArray, zeros: HostArray | int) -> GroupedRows:
        if self.bits == 4:
            return GroupedRows(levels, scales, zeros)
        if np.any(zeros != 128):
            raise self.error(
                "has 8 bits with zero points, which cannot be read; 8 bits must be symmetric"
            )
        return GroupedRows((levels ^ 128).view(np.int8), scales)


class Awq(_PackedIntegers):
    """AWQ's layout: transposed, with eight rows to a word."""

    def take_tensors(self, outputs: int, inputs: int) -> None:
        self._levels = self.take("qweight", INT32, (inputs, self.words(outputs)))
        self._zeros = self.take("qzeros", INT32, (self.groups, self.words(outputs)))
        self._scales = self.take("scales", FLOATS, (self.groups, outputs))

    def rows(self, rows: slice) -> GroupedRows:
        words, wanted = _words_for_rows(rows, self.bits)

        def unpack(tensor: FileTensor) -> HostArray:
            split = unpack_words(tensor.read((_ALL, words)), self.bits)
            in_order = split.reshape(len(split), -1, 8)[..., _AWQ_ORDER].reshape(split.shape)
            return in_order[:, wanted].T

        return GroupedRows(
            unpack(self._levels), self._scales.read((_ALL, rows)).T, unpack(self._zeros)
        )


class Gptq(_PackedIntegers):
    """GPTQ's layout: transposed. A word holds several columns' levels, or several rows' zeros."""

    zero_point_offset = 1  # GPTQ v1 stores each zero point minus one.

    def take_tensors(self, outputs: int, inputs: int) -> None:
        self._levels = self.take("qweight", INT32, (self.words(inputs), outputs))
        self._zeros = self.take("qzeros", INT32, (self.groups, self.words(outputs)))
        self._scales = self.take("scales", FLOATS, (self.groups, outputs))
        if self.has("g_idx"):
            self.g_idx = self.take("g_idx", ("I32", "I64"), (inputs,))

    def rows(self, rows: slice) -> GroupedRows:
        words, wanted = _words_for_rows(rows, self.bits)
        levels = unpack_words(self._levels.read((_ALL, rows)).T, self.bits)[:, : self.shape[1]]
        # Add to whole words, since packing a zero point of 0 borrowed from its neighbour.
        ones = np.uint32(self.zero_point_offset * (0x11111111 if self.bits == 4 else 0x01010101))
        zeros = unpack_words(self._zeros.read((_ALL, words)).view(np.uint32) + ones, self.bits)
        return self.grouped(levels, self._scales.read((_ALL, rows)).T, zeros[:, wanted].T)


class GptqV2(Gptq):
    zero_point_offset = 0


class PackQuantized(_PackedIntegers):
    """compressed-tensors' `pack-quantized`. With no zeros stored, the middle level is zero."""

    def take_tensors(self, outputs: int, inputs: int) -> None:
        self._levels = self.take("weight_packed", INT32, (outputs, self.words(inputs)))
        self._scales = self.take("weight_scale", FLOATS, (outputs, self.groups))
        self._zeros = None
        if self.has("weight_zero_point"):
            self._zeros = self.take("weight_zero_point", INT32, (self.words(outputs), self.groups))
        if self.has("weight_g_idx"):
            self.g_idx = self.take("weight_g_idx", ("I32", "I64"), (inputs,))

    def rows(self, rows: slice) -> GroupedRows:
        levels = unpack_words(self._levels.read((rows, _ALL)), self.bits)[:, : self.shape[1]]
        zeros: HostArray | int = 1 << (self.bits - 1)
        if self._zeros:
            words, wanted = _words_for_rows(rows, self.bits)
            zeros = unpack_words(self._zeros.read((words, _ALL)).T, self.bits)[:, wanted].T
        return self.grouped(levels, self._scales.read((rows, _ALL)), zeros)


class ScaledBytes(QuantizedModule):
    """A `weight` of int8 or FP8, with one scale for all of it, for each row, or for each tile."""

    def __init__(
        self, name: str, shape: Shape, stored: dict[str, FileTensor], tile: Shape | None
    ) -> None:
        super().__init__(name, shape, stored)
        self._levels = self.take("weight", ("I8", "F8_E4M3"), shape)
        self._tile_rows, self.group_size = tile or (1, shape[1])
        self._grid = (ceil_div(shape[0], self._tile_rows), self.groups)
        untiled_shapes = () if tile else (shape[:1], (1,), (1, 1), ())
        part = "weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale"
        self._scales = self.take(part, FLOATS, self._grid, *untiled_shapes)
        if self.has("weight_zero_point"):
            zeros = self.take("weight_zero_point", (self._levels.dtype,), tuple(self._scales.shape))
            if zeros.read_all().any():
                raise self.error("has zero points, which cannot be read; 8 bits must be symmetric")
        self.scheme = byte_scheme(is_integer=self._levels.dtype == "I8", grouped=bool(tile))

    def rows(self, rows: slice) -> GroupedRows:
        tiles = np.arange(rows.start, rows.stop) // self._tile_rows
        if tuple(self._scales.shape) == self._grid:
            scales = self._scales.read((slice(tiles[0], tiles[-1] + 1), _ALL))[tiles - tiles[0]]
        else:  # A vector, or one number.
            scales = np.broadcast_to(self._scales.read_all().reshape(-1, 1), self._grid)[tiles]
        return GroupedRows(self._levels.read((rows, _ALL)), scales)
