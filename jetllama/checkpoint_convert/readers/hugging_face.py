"""Hugging Face checkpoints: config.json, and safetensors or pytorch_model.bin, whole or sharded."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from jetllama.arrays import HostArray
from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index, check_float, interpreting
from jetllama.checkpoint_convert.readers import torch_files
from jetllama.checkpoint_convert.readers.unread import check_unread
from jetllama.errors import ConfigError, first_line
from jetllama.files import Folder
from jetllama.models.config import ModelConfig
from jetllama.models.config_json import refuse_unless
from jetllama.models.families import find_family
from jetllama.models.families.llama import LLAMA
from jetllama.models.family import Family
from jetllama.models.tensors import View
from jetllama.quantization.array import Matrix

logger = logging.getLogger(__name__)
_COMPARED_ROWS = 4096  # At a time, which bounds memory.


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = find_family(str(raw.get("model_type") or LLAMA.name))
    refuse_unless(raw, quantization_config=None)
    with interpreting("config.json"):
        return family.parse_config(raw)


def _weight_files(folder: Folder) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := folder.find(name):
            return [single]
        if index := folder.json(f"{name}.index.json"):
            with interpreting(f"{name}.index.json"):
                return [folder.require(shard) for shard in sorted({*index["weight_map"].values()})]
    raise ConfigError(f"{folder.location} has no model.safetensors or pytorch_model.bin")


class _Stored(NamedTuple):
    label: str
    shape: Sequence[int]
    dtype: str
    source: Any  # A safetensors path, or a memory-mapped torch tensor.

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


def _scan(path: Path) -> list[_Stored]:
    if path.suffix != ".safetensors":
        tensors = torch_files.load_tensors(path)
        return [_Stored(label, t.shape, str(t.dtype), t) for label, t in tensors.items()]
    try:
        with safe_open(path, "numpy") as file:
            headers = {label: file.get_slice(label) for label in file.keys()}  # noqa: SIM118
            return [_Stored(key, h.get_shape(), h.get_dtype(), path) for key, h in headers.items()]
    except SafetensorError as error:
        message = f"{path} is truncated or damaged ({first_line(error)}); download it again"
        raise ConfigError(message) from error


def _by_label(family: Family, stored: Iterable[_Stored]) -> dict[str, _Stored]:
    """Under the labels that the family declares, and without what it does not need."""
    found = {}
    for each in stored:
        label = each.label
        if family.unneeded and re.fullmatch(family.unneeded, label):
            continue
        for other, declared in family.other_prefixes:
            if each.label.startswith(other):
                label = declared + each.label.removeprefix(other)
        found[label] = each
    return found


def _are_equal(first: _Stored, second: _Stored) -> bool:
    if tuple(first.shape) != tuple(second.shape):
        return False
    rows, columns = first.shape
    for start in range(0, rows, _COMPARED_ROWS):
        index = slice(start, min(start + _COMPARED_ROWS, rows)), slice(0, columns)
        if not np.array_equal(first.read(index), second.read(index)):
            return False
    return True


class HuggingFaceCheckpoint(Checkpoint):
    """Its weights are opened only when needed, so that a plan or a refusal costs no download."""

    def __init__(self, folder: Folder) -> None:
        self.config = parse_config(folder.json("config.json"))
        self._folder = self.side_files = folder
        self._stored: dict[str, _Stored] = {}  # By label.

    def open_weights(self) -> None:
        if self._stored:
            return
        files = _weight_files(self._folder)
        stored = _by_label(self.config.family, (each for path in files for each in _scan(path)))
        if self.config.tied:
            self._settle_tie(stored)
        tensors = self.config.tensors.values()
        for tensor in tensors:
            entry = stored.get(tensor.label)
            self.check_shape(tensor.name, tensor.label, entry.shape if entry else None)
            check_float(tensor.label, stored[tensor.label].dtype)
        in_a_layer = next(tensor.label for tensor in tensors if tensor.in_layer)
        layer_prefix = re.split(r"(?<=\.)\d+\.", in_a_layer)[0]
        check_unread(stored, {tensor.label for tensor in tensors}, layer_prefix)
        self._stored = stored

    def _settle_tie(self, stored: dict[str, _Stored]) -> None:
        """A tied model may store either matrix or both. If they differ, it is not tied after all."""
        untied = replace(self.config, tied=False)
        embedding, head = untied.tensors["embedding"].label, untied.tensors["head"].label
        if head not in stored:
            return
        if embedding not in stored or _are_equal(stored[embedding], stored[head]):
            stored.setdefault(embedding, stored.pop(head))
            return
        logger.warning(
            "config.json has tie_word_embeddings, but %s differs from the embedding; using it", head
        )
        self.config = untied

    def read(self, name: str, index: Index) -> Matrix:
        self.open_weights()
        tensor = self.config.tensors[name]
        stored = self._stored[tensor.label]
        return stored.read(index) if tensor.view is None else stored.read_view(tensor.view, index)
