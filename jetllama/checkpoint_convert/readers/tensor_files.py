"""The tensors in a safetensors or PyTorch file, read a rectangle at a time."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from jetllama.arrays import HostArray
from jetllama.checkpoint_convert.checkpoint import Index
from jetllama.checkpoint_convert.readers import torch_files
from jetllama.errors import ConfigError, first_line
from jetllama.models.family import Family
from jetllama.models.tensors import View


class Stored(NamedTuple):
    label: str
    shape: Sequence[int]
    dtype: str
    source: Any  # A safetensors path, or a memory-mapped torch tensor.

    def read_all(self) -> HostArray:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def read_view(self, view: View, index: Index) -> HostArray:
        """Reads from the first of the view's rows to the last, and picks them out."""
        rows = view.rows(index[0])
        first = int(rows.min())
        span = (slice(first, int(rows.max()) + 1), *index[1:])
        if view.expert is None:
            return self.read(span)[rows - first]
        expert, _ = view.expert
        return np.asarray(self.read((slice(expert, expert + 1), *span))[0][rows - first])

    def read(self, index: Index) -> HostArray:
        if not isinstance(self.source, Path):
            return torch_files.to_numpy(self.source[index])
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
