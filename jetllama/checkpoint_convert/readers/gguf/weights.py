"""Reads a GGUF tensor into the scheme of ours that holds it exactly, or else into int8 blocks."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Kind

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers.gguf.header import GgufTensor
from jetllama.errors import ConfigError
from jetllama.quantization.array import Matrix, pack_nibbles
from jetllama.quantization.rounding import Parts, by_chunks, round_rows
from jetllama.quantization.schemes import BLOCK, INT4_BLOCKS_F16, INT8_BLOCKS_F16, Scheme
from jetllama.util.arrays import HostArray

_FLOATS = {Kind.F32: np.float32, Kind.F16: np.float16, Kind.BF16: ml_dtypes.bfloat16}


# Each of these takes uint8 [rows, blocks, the bytes of a block].


def _half(blocks: HostArray, at: int) -> HostArray:
    return np.ascontiguousarray(blocks[..., at : at + 2]).view(np.float16)[..., 0]


def _nibbles(runs: HostArray) -> HostArray:
    """A run of bytes holds one stretch of a row in its low halves, and the next in its high ones."""
    return pack_nibbles(np.concatenate([runs & 15, runs >> 4], axis=-1).reshape(len(runs), -1))


def _q8_0(blocks: HostArray) -> Parts:
    return Parts(blocks[..., 2:].reshape(len(blocks), -1).view(np.int8), _half(blocks, 0))


def _q5_0(blocks: HostArray) -> Parts:
    """Each level's fifth bit is apart from the other four."""
    low = np.concatenate([blocks[..., 6:] & 15, blocks[..., 6:] >> 4], axis=-1)
    high = np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little")
    levels = (low | high << 4).view(np.int8) - 16
    return Parts(levels.reshape(len(blocks), -1), _half(blocks, 0))


def _q4_0(blocks: HostArray) -> Parts:
    scales = _half(blocks, 0)
    return Parts(_nibbles(blocks[..., 2:]), scales, -8 * scales)


def _q4_1(blocks: HostArray) -> Parts:
    return Parts(_nibbles(blocks[..., 4:]), _half(blocks, 0), _half(blocks, 2))


def _q4_k(blocks: HostArray) -> Parts:
    """A block has 256 weights, and each 32 of them a multiple of its scale and of its minimum."""
    rows, count, _ = blocks.shape
    multiples = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(rows * count, -1))
    scales, minima = (
        (_half(blocks, at).astype(np.float32).reshape(-1, 1) * each).reshape(rows, -1)
        for at, each in zip((0, 2), multiples)
    )
    return Parts(_nibbles(blocks[..., 16:].reshape(rows, -1, BLOCK)), scales, -minima)


_REPACKERS: dict[Kind, tuple[Scheme, Callable[[HostArray], Parts]]] = {
    Kind.Q8_0: (INT8_BLOCKS_F16, _q8_0),
    Kind.Q5_0: (INT8_BLOCKS_F16, _q5_0),
    Kind.Q4_0: (INT4_BLOCKS_F16, _q4_0),
    Kind.Q4_1: (INT4_BLOCKS_F16, _q4_1),
    Kind.Q4_K: (INT4_BLOCKS_F16, _q4_k),
}


class GgufWeight(NamedTuple):
    stored: GgufTensor

    @classmethod
    def checked(cls, label: str, stored: GgufTensor) -> "GgufWeight":
        if stored.kind not in _FLOATS:
            _, size = gguf.GGML_QUANT_SIZES[stored.kind]
            try:
                gguf.dequantize(np.zeros(size, np.uint8), stored.kind)
            except NotImplementedError as error:
                message = f"tensor {label} has type {stored.kind.name}, which cannot be read"
                raise ConfigError(message) from error
        return cls(stored)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def scheme(self) -> Scheme | None:
        if self.stored.kind in _FLOATS or len(self.shape) == 1:
            return None
        return (
            _REPACKERS[self.stored.kind][0] if self.stored.kind in _REPACKERS else INT8_BLOCKS_F16
        )

    @property
    def is_widened(self) -> bool:
        return self.scheme == INT8_BLOCKS_F16 and self.stored.kind != Kind.Q8_0

    def _floats(self, rows: slice) -> HostArray:
        data, kind = self.stored.bytes_of(rows), self.stored.kind
        return data.view(_FLOATS[kind]) if kind in _FLOATS else gguf.dequantize(data, kind)

    def read(self, index: Index) -> Matrix:
        if len(index) == 1:
            return self._floats(slice(0, 1))[0, index[0]]
        rows, columns = index
        scheme, kind = self.scheme, self.stored.kind
        if scheme is None:
            return self._floats(rows)[:, columns]

        def repack(chunk: slice) -> Parts:
            chunk = slice(rows.start + chunk.start, rows.start + chunk.stop)
            if kind not in _REPACKERS:
                return round_rows(self._floats(chunk), INT8_BLOCKS_F16)
            data = self.stored.bytes_of(chunk)
            return _REPACKERS[kind][1](data.reshape(len(data), -1, gguf.GGML_QUANT_SIZES[kind][1]))

        return by_chunks((rows.stop - rows.start, self.shape[1]), scheme, repack)[:, columns]
