"""Hugging Face checkpoints: config.json, and safetensors or pytorch_model.bin, whole or sharded."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index, check_float, interpreting
from jetllama.checkpoint_convert.readers.tensor_files import Stored, by_label, scan
from jetllama.checkpoint_convert.readers.unread import check_unread
from jetllama.errors import ConfigError
from jetllama.files import Folder
from jetllama.models.config import ModelConfig
from jetllama.models.config_json import refuse_unless
from jetllama.models.families import find_family
from jetllama.models.families.llama import LLAMA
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


def _are_equal(first: Stored, second: Stored) -> bool:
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
        self._stored: dict[str, Stored] = {}  # By label.

    def open_weights(self) -> None:
        if self._stored:
            return
        files = _weight_files(self._folder)
        stored = by_label(self.config.family, (each for path in files for each in scan(path)))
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

    def _settle_tie(self, stored: dict[str, Stored]) -> None:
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
