"""Reads a GGUF tensor into the scheme of ours that holds it exactly, or else into int8 blocks."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Kind

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers.gguf.header import GgufTensor
from jetllama.errors import ConfigError
from jetllama.quantization.array import Matrix, e8m0_values, pack_nibbles
from jetllama.quantization.rounding import QuantizedRows, build_in_chunks, round_rows
from jetllama.quantization.schemes import (
    BLOCK,
    INT4_BLOCKS_F16,
    INT5_BLOCKS_F16,
    INT8_BLOCKS_F16,
    MXFP4,
    Scheme,
)
from jetllama.util.arrays import HostArray

_FLOATS = {Kind.F32: np.float32, Kind.F16: np.float16, Kind.BF16: ml_dtypes.bfloat16}


# Each function below takes uint8 [rows, blocks, the bytes of a block].


def _float16_at(blocks: HostArray, offset: int) -> HostArray:
    return np.ascontiguousarray(blocks[..., offset : offset + 2]).view(np.float16)[..., 0]


def _repack_nibbles(runs: HostArray) -> HostArray:
    """Repacks GGUF's nibbles: a run's low halves are consecutive weights, then its high halves."""
    return pack_nibbles(np.concatenate([runs & 15, runs >> 4], axis=-1).reshape(len(runs), -1))


def _q8_0(blocks: HostArray) -> QuantizedRows:
    return QuantizedRows(
        blocks[..., 2:].reshape(len(blocks), -1).view(np.int8), _float16_at(blocks, 0)
    )


def _q5_0(blocks: HostArray) -> QuantizedRows:
    """Each level's fifth bit is stored apart from its other four."""
    low = np.concatenate([blocks[..., 6:] & 15, blocks[..., 6:] >> 4], axis=-1)
    high = np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little")
    levels = (low | high << 4).view(np.int8) - 16
    return QuantizedRows(levels.reshape(len(blocks), -1), _float16_at(blocks, 0))


def _q4_0(blocks: HostArray) -> QuantizedRows:
    scales = _float16_at(blocks, 0)
    return QuantizedRows(_repack_nibbles(blocks[..., 2:]), scales, -8 * scales)


def _q4_1(blocks: HostArray) -> QuantizedRows:
    return QuantizedRows(
        _repack_nibbles(blocks[..., 4:]), _float16_at(blocks, 0), _float16_at(blocks, 2)
    )


def _q4_k(blocks: HostArray) -> QuantizedRows:
    """A super-block has 256 weights. Each 32 have their own multiples of its scale and minimum."""
    rows, count, _ = blocks.shape
    multiples = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(rows * count, -1))
    scales, minima = (
        (_float16_at(blocks, offset).astype(np.float32).reshape(-1, 1) * each).reshape(rows, -1)
        for offset, each in zip((0, 2), multiples)
    )
    return QuantizedRows(
        _repack_nibbles(blocks[..., 16:].reshape(rows, -1, BLOCK)), scales, -minima
    )


def _mxfp4(blocks: HostArray) -> QuantizedRows:
    """A block's first byte is the exponent of its scale."""
    scales = e8m0_values(blocks[..., 0])
    if np.isnan(scales).any():
        raise ConfigError("this GGUF file has MXFP4 scales that are not numbers; download it again")
    return QuantizedRows(_repack_nibbles(blocks[..., 1:]), scales)


_REPACKERS: dict[Kind, tuple[Scheme, Callable[[HostArray], QuantizedRows]]] = {
    Kind.Q8_0: (INT8_BLOCKS_F16, _q8_0),
    Kind.Q5_0: (INT5_BLOCKS_F16, _q5_0),
    Kind.Q4_0: (INT4_BLOCKS_F16, _q4_0),
    Kind.Q4_1: (INT4_BLOCKS_F16, _q4_1),
    Kind.Q4_K: (INT4_BLOCKS_F16, _q4_k),
    Kind.MXFP4: (MXFP4, _mxfp4),
}


@cache
def _can_dequantize(kind: Kind) -> bool:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _scheme_for(stored: GgufTensor) -> Scheme | None:
    if stored.kind in _FLOATS or len(stored.shape) == 1:
        return None
    scheme = _REPACKERS[stored.kind][0] if stored.kind in _REPACKERS else INT8_BLOCKS_F16
    has_experts = len(stored.shape) == 3
    return INT8_BLOCKS_F16 if scheme.only_experts and not has_experts else scheme


class GgufWeight(NamedTuple):
    """A vector, or a matrix in which any experts are stacked by rows."""

    stored: GgufTensor
    scheme: Scheme | None  # What it is read as. With None, it is read as floats.

    @classmethod
    def checked(cls, label: str, stored: GgufTensor) -> "GgufWeight":
        if stored.kind not in _FLOATS and not _can_dequantize(stored.kind):
            raise ConfigError(f"tensor {label} has type {stored.kind.name}, which cannot be read")
        return cls(stored, _scheme_for(stored))

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, columns = self.stored.shape
        return (math.prod(outer), columns) if outer else (columns,)

    @property
    def is_widened(self) -> bool:
        return self.scheme == INT8_BLOCKS_F16 and self.stored.kind != Kind.Q8_0

    def _floats(self, rows: slice) -> HostArray:
        data, kind = self.stored.read_rows(rows), self.stored.kind
        return data.view(_FLOATS[kind]) if kind in _FLOATS else gguf.dequantize(data, kind)

    def read(self, index: Index) -> Matrix:
        if len(index) == 1:
            return self._floats(slice(0, 1))[0, index[0]]
        rows, columns = index
        scheme, kind = self.scheme, self.stored.kind
        if scheme is None:
            return self._floats(rows)[:, columns]

        def repack(chunk: slice) -> QuantizedRows:
            chunk = slice(rows.start + chunk.start, rows.start + chunk.stop)
            if self.is_widened:
                return round_rows(np.asarray(self._floats(chunk), np.float32), INT8_BLOCKS_F16)
            data = self.stored.read_rows(chunk)
            return _REPACKERS[kind][1](data.reshape(len(data), -1, gguf.GGML_QUANT_SIZES[kind][1]))

        return build_in_chunks((rows.stop - rows.start, self.shape[1]), scheme, repack)[:, columns]
