"""The tensors in a safetensors or PyTorch file, read a slice at a time."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers import torch_files
from jetllama.errors import ConfigError, first_line
from jetllama.models.config import ModelConfig
from jetllama.models.tensors import Tensor, View
from jetllama.quantization.array import Matrix, take_rows
from jetllama.util.arrays import HostArray

_FLOAT8 = "F8_E4M3"
_LENGTH_BYTES = 8  # The size of the header's length, which starts a safetensors file.
_COMPARED_ROWS = 4096  # At a time, which bounds memory.
_WEIGHT_PARTS = (".weight", ".qweight", ".weight_packed")


class Readable(Protocol):
    """A tensor in a file, plain or quantized."""

    @property
    def shape(self) -> Sequence[int]: ...

    def read(self, index: Index) -> Matrix: ...


def read_view(tensor: Readable, view: View | None, index: Index) -> Matrix:
    """Reads a slice of a view: it reads the span of the view's rows, and picks them out."""
    if view is None:
        return tensor.read(index)
    rows = view.rows(index[0])
    first = int(rows.min())
    span = (slice(first, int(rows.max()) + 1), *index[1:])
    if view.transposed:
        span = span[::-1]
    part: Any
    if view.kernel:
        part = tensor.read((span[0], *(slice(0, size) for size in view.kernel)))
        part = part.reshape(len(part), -1)[:, span[1]]
    elif view.expert:
        expert, _ = view.expert
        part = tensor.read((slice(expert, expert + 1), *span))
        part = part[0]
    else:
        part = tensor.read(span)
    return take_rows(part.T if view.transposed else part, rows - first)


def _map_float8(path: Path, label: str, shape: Sequence[int]) -> HostArray:
    """Maps an FP8 tensor, which `safetensors` has checked but cannot give to NumPy."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        start, _ = json.loads(file.read(length))[label]["data_offsets"]
    offset = _LENGTH_BYTES + length + start
    return np.memmap(path, ml_dtypes.float8_e4m3fn, "r", offset, tuple(shape))


class FileTensor(NamedTuple):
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


def list_tensors(path: Path) -> list[FileTensor]:
    """Lists a file's tensors, without reading their data."""
    if path.suffix != ".safetensors":
        tensors = torch_files.load_tensors(path)
        return [FileTensor(label, t.shape, str(t.dtype), t) for label, t in tensors.items()]
    try:
        with safe_open(path, "numpy") as file:
            headers = {label: file.get_slice(label) for label in file.keys()}  # noqa: SIM118
            return [
                FileTensor(key, h.get_shape(), h.get_dtype(), path) for key, h in headers.items()
            ]
    except SafetensorError as error:
        message = f"{path} is truncated or damaged ({first_line(error)}); download it again"
        raise ConfigError(message) from error


def are_equal(first: FileTensor, second: FileTensor) -> bool:
    if tuple(first.shape) != tuple(second.shape):
        return False
    rows, columns = first.shape
    for start in range(0, rows, _COMPARED_ROWS):
        index = slice(start, min(start + _COMPARED_ROWS, rows)), slice(0, columns)
        if not (first.read(index) == second.read(index)).all():
            return False
    return True


def index_by_label(
    config: ModelConfig, stored: Iterable[FileTensor], wrapper: str = ""
) -> dict[str, FileTensor]:
    """The tensors by the labels that the family declares, without those that it ignores.

    `wrapper` is a prefix to remove from every label, such as the one that PEFT adds.
    """
    family, found = config.family, {}
    unused_tower = None if config.vision else family.vision_labels
    patterns = [family.ignored_labels, config.settings.unused_labels(), unused_tower]
    ignored = "|".join(filter(None, patterns))
    for each in stored:
        label = written = each.label.removeprefix(wrapper)
        if re.fullmatch(ignored, label):
            continue
        for alias, declared in family.prefix_aliases:
            if written.startswith(alias):
                label = declared + written.removeprefix(alias)
        # The first BERT checkpoints have TensorFlow's names.
        found[label.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")] = each
    return found


def tensors_as_stored(config: ModelConfig, stored: dict[str, FileTensor]) -> dict[str, Tensor]:
    """The model's tensors by name, with the labels of separate experts if the files have those."""
    tensors = dict(config.tensors)
    for name, tensor in config.tensors.items():
        if label := tensor.unstacked_label:
            module = label.removesuffix(".weight")
            if any(module + part in stored for part in _WEIGHT_PARTS):
                tensors[name] = replace(tensor, label=label, view=None, unstacked_label=None)
    return tensors
