"""The tensors in a safetensors or PyTorch file, read a rectangle at a time."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers import torch_files
from jetllama.errors import ConfigError, first_line
from jetllama.models.config import Family
from jetllama.models.tensors import View
from jetllama.quantization.array import Matrix, take_rows
from jetllama.util.arrays import HostArray

_FLOAT8 = "F8_E4M3"
_LENGTH_BYTES = 8  # Before a safetensors file's header.


class Readable(Protocol):
    """A tensor in a file, plain or quantized."""

    @property
    def shape(self) -> Sequence[int]: ...

    def read(self, index: Index) -> Matrix: ...


def read_view(tensor: Readable, view: View | None, index: Index) -> Matrix:
    """Reads from the first of the view's rows to the last, and picks them out."""
    if view is None:
        return tensor.read(index)
    rows = view.rows(index[0])
    first = int(rows.min())
    span = (slice(first, int(rows.max()) + 1), *index[1:])
    if view.expert is None:
        return take_rows(tensor.read(span), rows - first)
    expert, _ = view.expert
    return np.asarray(tensor.read((slice(expert, expert + 1), *span)))[0][rows - first]


def _map_float8(path: Path, label: str, shape: Sequence[int]) -> HostArray:
    """The library has checked the file, but cannot give this type to NumPy."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        start, _ = json.loads(file.read(length))[label]["data_offsets"]
    offset = _LENGTH_BYTES + length + start
    return np.memmap(path, ml_dtypes.float8_e4m3fn, "r", offset, tuple(shape))


class Stored(NamedTuple):
    label: str
    shape: Sequence[int]
    dtype: str
    source: Any  # A safetensors path, or a memory-mapped torch tensor.

    def read_all(self) -> HostArray:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def read(self, index: Index) -> HostArray:
        if not isinstance(self.source, Path):
            return torch_files.to_numpy(self.source[index])
        if self.dtype == _FLOAT8:
            return np.array(_map_float8(self.source, self.label, self.shape)[index])
        with safe_open(self.source, "numpy") as file:  # Closing unmaps the pages that were read.
            if index == tuple(slice(0, size) for size in self.shape):
                return np.asarray(file.get_tensor(self.label))
            return np.asarray(file.get_slice(self.label)[index])


def scan(path: Path) -> list[Stored]:
    """Reads a file's header."""
    if path.suffix != ".safetensors":
        tensors = torch_files.load_tensors(path)
        return [Stored(label, t.shape, str(t.dtype), t) for label, t in tensors.items()]
    try:
        with safe_open(path, "numpy") as file:
            headers = {label: file.get_slice(label) for label in file.keys()}  # noqa: SIM118
            return [Stored(key, h.get_shape(), h.get_dtype(), path) for key, h in headers.items()]
    except SafetensorError as error:
        message = f"{path} is truncated or damaged ({first_line(error)}); download it again"
        raise ConfigError(message) from error


def by_label(family: Family, stored: Iterable[Stored], wrapper: str = "") -> dict[str, Stored]:
    """Under the labels that the family declares, and without what it does not need.

    `wrapper` is what a model that holds this one has put in front of every label.
    """
    found = {}
    for each in stored:
        label = written = each.label.removeprefix(wrapper)
        if family.unneeded and re.fullmatch(family.unneeded, label):
            continue
        for other, declared in family.other_prefixes:
            if written.startswith(other):
                label = declared + written.removeprefix(other)
        found[label] = each
    return found
