"""A GGUF file's metadata, and where its tensors are.

The `gguf` package gives the types and their sizes. Its own reader is not used, because it takes
seconds to read a vocabulary, and may never finish if a length is corrupt.
"""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from jetllama.errors import ConfigError
from jetllama.util.arrays import HostArray, round_up

_MAX_HEADER_BYTES = 64 << 20  # Bytes. Real ones have up to about 15 MiB.
_MAX_STRINGS = 2 << 20
_MAX_ENTRIES = 1 << 16  # The limit on metadata entries, and on tensors.
_MAX_SPLIT_FILES = 1000
_VERSIONS = (2, 3)
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_NUMBERS = gguf.GGUFReader.gguf_scalar_to_np
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")


class GgufTensor(NamedTuple):
    path: Path
    offset: int  # In bytes, from the start of the file.
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # Rows first.

    @property
    def row_bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block * size

    def read_rows(self, rows: slice) -> HostArray:
        """Reads rows as uint8 [rows, row_bytes]. A vector is one row."""
        count = rows.stop - rows.start
        start = self.offset + rows.start * self.row_bytes
        return np.fromfile(self.path, np.uint8, count * self.row_bytes, offset=start).reshape(
            count, -1
        )


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


class _Cursor:
    """Reads a header's fields in turn. Raises ValueError rather than read past its end."""

    def __init__(self, data: mmap.mmap) -> None:
        self.offset = 0
        self._data = data
        self._end = min(len(data), _MAX_HEADER_BYTES)
        self._strings_left = _MAX_STRINGS

    def take(self, size: int) -> bytes:
        if self.offset + size > self._end:
            raise ValueError("its header is longer than the file, or than any real one")
        self.offset += size
        return self._data[self.offset - size : self.offset]

    def number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self.take(layout.size))[0])

    def count(self, layout: struct.Struct, limit: int) -> int:
        if (count := self.number(layout)) > limit:
            raise ValueError(f"its header counts {count} of something, and the limit is {limit}")
        return count

    def text(self) -> str:
        return self.take(self.number(_U64)).decode(errors="replace")

    def value(self) -> Any:
        """Reads a string, a number, a list of strings or an array of numbers."""
        kind = gguf.GGUFValueType(self.number(_U32))
        if kind == gguf.GGUFValueType.STRING:
            return self.text()
        if kind != gguf.GGUFValueType.ARRAY:
            return self._numbers(kind, 1).item()
        kind = gguf.GGUFValueType(self.number(_U32))
        if kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("its metadata has a list of lists")
        if kind != gguf.GGUFValueType.STRING:
            return self._numbers(kind, self.number(_U64))
        count = self.count(_U64, self._strings_left)
        self._strings_left -= count
        return [self.text() for _ in range(count)]

    def _numbers(self, kind: gguf.GGUFValueType, count: int) -> HostArray:
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)


def _parse(path: Path, data: mmap.mmap) -> Header:
    cursor = _Cursor(data)
    if cursor.number(_U32) != gguf.GGUF_MAGIC:
        raise ValueError("it does not start with GGUF")
    if (version := cursor.number(_U32)) not in _VERSIONS:
        raise ConfigError(
            f"{path} is GGUF version {version}; jetllama reads 2 and 3, little-endian"
        )
    tensor_count = cursor.count(_U64, _MAX_ENTRIES)
    metadata = {cursor.text(): cursor.value() for _ in range(cursor.count(_U64, _MAX_ENTRIES))}
    tensors = {}
    for _ in range(tensor_count):
        name = cursor.text()
        shape = [cursor.number(_U64) for _ in range(cursor.count(_U32, 4))][::-1]
        if (kind := cursor.number(_U32)) not in gguf.GGML_QUANT_SIZES:
            raise ConfigError(
                f"tensor {name:.80} of {path} has type {kind}, which `gguf` does not know"
            )
        tensors[name] = GgufTensor(
            path, cursor.number(_U64), gguf.GGMLQuantizationType(kind), tuple(shape)
        )
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is not a positive integer")
    return Header(
        metadata, _with_file_offsets(tensors, round_up(cursor.offset, alignment), len(data))
    )


def _with_file_offsets(
    tensors: dict[str, GgufTensor], start: int, size: int
) -> dict[str, GgufTensor]:
    """Makes offsets absolute. Overlaps are refused, so no more is read than the file holds."""
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].offset):
        block, _ = gguf.GGML_QUANT_SIZES[tensor.kind]
        if (
            not (tensor.shape and all(tensor.shape))
            or tensor.shape[-1] % block
            or tensor.offset < end
        ):
            raise ValueError(f"tensor {name:.80} has an impossible shape or place")
        end = tensor.offset + math.prod(tensor.shape[:-1]) * tensor.row_bytes
        if start + end > size:
            raise ValueError(f"tensor {name:.80} goes on past the end of the file")
    return {name: each._replace(offset=start + each.offset) for name, each in tensors.items()}


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(path, data)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}); download it again") from error


def split_file_names(name: str) -> list[str]:
    """The names of all the files of a model, given that of any one."""
    match = _SPLIT_NAME.fullmatch(name)
    count = int(match[2]) if match else 0
    if not (match and 0 < count <= _MAX_SPLIT_FILES):
        return [name]
    return [f"{match[1]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
