"""How each tool lays a quantized matrix out in its tensors."""

from abc import abstractmethod

import numpy as np

from jetllama.checkpoint_convert.readers.quantized.module import (
    FLOATS,
    INT32,
    Grouped,
    QuantizedModule,
    split_words,
)
from jetllama.checkpoint_convert.readers.tensor_files import Stored
from jetllama.quantization import schemes
from jetllama.quantization.schemes import Scheme
from jetllama.util.arrays import HostArray, ceil_div

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in a word each of 8 rows in turn is.
_ALL = slice(None)
Shape = tuple[int, int]


def integer_scheme(bits: int, grouped: bool) -> Scheme:
    if bits == 4:
        return schemes.INT4_BLOCKS_F16
    return schemes.INT8_BLOCKS_F16 if grouped else schemes.INT8_PER_CHANNEL


def byte_scheme(is_integer: bool, grouped: bool) -> Scheme:
    """For weights that are stored one to a byte, as int8 or as FP8."""
    if is_integer:
        return integer_scheme(8, grouped)
    return schemes.FP8_BLOCKS if grouped else schemes.FP8_E4M3


def _words_over(rows: slice, bits: int) -> tuple[slice, slice]:
    """The words that hold some rows, and where those rows are once the words are split."""
    per_word = 32 // bits
    words = slice(rows.start // per_word, ceil_div(rows.stop, per_word))
    first_row = words.start * per_word
    return words, slice(rows.start - first_row, rows.stop - first_row)


class _Integers(QuantizedModule):
    """Unsigned levels of 4 or 8 bits, packed in 32-bit words."""

    def __init__(
        self, name: str, shape: Shape, stored: dict[str, Stored], bits: int, group_size: int | None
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

    def grouped(self, levels: HostArray, scales: HostArray, zeros: HostArray | int) -> Grouped:
        if self.bits == 4:
            return Grouped(levels, scales, zeros)
        if np.any(zeros != 128):
            raise self.refusal(
                "has 8 bits with zero points, which cannot be read; 8 bits must be symmetric"
            )
        return Grouped((levels ^ 128).view(np.int8), scales)


class Awq(_Integers):
    """Transposed, with eight rows to a word."""

    def take_tensors(self, outputs: int, inputs: int) -> None:
        self._levels = self.take("qweight", INT32, (inputs, self.words(outputs)))
        self._zeros = self.take("qzeros", INT32, (self.groups, self.words(outputs)))
        self._scales = self.take("scales", FLOATS, (self.groups, outputs))

    def rows(self, rows: slice) -> Grouped:
        words, wanted = _words_over(rows, self.bits)

        def unpack(tensor: Stored) -> HostArray:
            split = split_words(tensor.read((_ALL, words)), self.bits)
            in_order = split.reshape(len(split), -1, 8)[..., _AWQ_PLACES].reshape(split.shape)
            return in_order[:, wanted].T

        return Grouped(unpack(self._levels), self._scales.read((_ALL, rows)).T, unpack(self._zeros))


class Gptq(_Integers):
    """Transposed. Levels have several columns to a word, and zeros several rows."""

    zeros_less = 1  # The first format stores each zero less one.

    def take_tensors(self, outputs: int, inputs: int) -> None:
        self._levels = self.take("qweight", INT32, (self.words(inputs), outputs))
        self._zeros = self.take("qzeros", INT32, (self.groups, self.words(outputs)))
        self._scales = self.take("scales", FLOATS, (self.groups, outputs))
        if self.has("g_idx"):
            self.groups_of = self.take("g_idx", ("I32", "I64"), (inputs,))

    def rows(self, rows: slice) -> Grouped:
        words, wanted = _words_over(rows, self.bits)
        levels = split_words(self._levels.read((_ALL, rows)).T, self.bits)[:, : self.shape[1]]
        # Added to whole words, since a zero of 0 borrowed from its neighbour when it was packed.
        ones = np.uint32(self.zeros_less * (0x11111111 if self.bits == 4 else 0x01010101))
        zeros = split_words(self._zeros.read((_ALL, words)).view(np.uint32) + ones, self.bits)
        return self.grouped(levels, self._scales.read((_ALL, rows)).T, zeros[:, wanted].T)


class Gptq2(Gptq):
    zeros_less = 0


class Packed(_Integers):
    """compressed-tensors' `pack-quantized`. With no zeros stored, the middle level is zero."""

    def take_tensors(self, outputs: int, inputs: int) -> None:
        self._levels = self.take("weight_packed", INT32, (outputs, self.words(inputs)))
        self._scales = self.take("weight_scale", FLOATS, (outputs, self.groups))
        self._zeros = None
        if self.has("weight_zero_point"):
            self._zeros = self.take("weight_zero_point", INT32, (self.words(outputs), self.groups))
        if self.has("weight_g_idx"):
            self.groups_of = self.take("weight_g_idx", ("I32", "I64"), (inputs,))

    def rows(self, rows: slice) -> Grouped:
        levels = split_words(self._levels.read((rows, _ALL)), self.bits)[:, : self.shape[1]]
        zeros: HostArray | int = 1 << (self.bits - 1)
        if self._zeros:
            words, wanted = _words_over(rows, self.bits)
            zeros = split_words(self._zeros.read((words, _ALL)).T, self.bits)[:, wanted].T
        return self.grouped(levels, self._scales.read((rows, _ALL)), zeros)


class Scaled(QuantizedModule):
    """A `weight` of int8 or FP8, with one scale for all of it, for each row, or for each tile."""

    def __init__(
        self, name: str, shape: Shape, stored: dict[str, Stored], tile: Shape | None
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
                raise self.refusal(
                    "has zero points, which cannot be read; 8 bits must be symmetric"
                )
        self.scheme = byte_scheme(is_integer=self._levels.dtype == "I8", grouped=bool(tile))

    def rows(self, rows: slice) -> Grouped:
        tiles = np.arange(rows.start, rows.stop) // self._tile_rows
        if tuple(self._scales.shape) == self._grid:
            scales = self._scales.read((slice(tiles[0], tiles[-1] + 1), _ALL))[tiles - tiles[0]]
        else:  # A vector, or one number.
            scales = np.broadcast_to(self._scales.read_all().reshape(-1, 1), self._grid)[tiles]
        return Grouped(self._levels.read((rows, _ALL)), scales)
