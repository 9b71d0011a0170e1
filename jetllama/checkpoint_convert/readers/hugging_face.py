"""Hugging Face checkpoints: config.json, and safetensors or pytorch_model.bin, whole or sharded."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jetllama.checkpoint_convert.checkpoint import (
    Checkpoint,
    Index,
    check_float,
    float_type,
    most_common_float_type,
    parsing,
)
from jetllama.checkpoint_convert.readers.quantized.methods import (
    UNUSED_PARTS,
    QuantMethod,
    parse_method,
)
from jetllama.checkpoint_convert.readers.quantized.module import QuantizedModule
from jetllama.checkpoint_convert.readers.sentence_transformers import dense_tensors, find_pooling
from jetllama.checkpoint_convert.readers.tensor_files import (
    FileTensor,
    Readable,
    are_equal,
    index_by_label,
    list_tensors,
    read_view,
    tensors_as_stored,
)
from jetllama.checkpoint_convert.readers.unread import check_unread
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.models.families import find_family
from jetllama.models.families.llama import LLAMA
from jetllama.quantization.array import Matrix
from jetllama.quantization.schemes import Format, Formats, scheme_named
from jetllama.util.arrays import HostArray
from jetllama.util.files import Folder
from jetllama.vision import Vision

logger = logging.getLogger(__name__)
_OTHER_HEADS = r"(pooler|cls|lm_head|head|decoder)\.|embeddings\.position_ids"


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = find_family(str(raw.get("model_type") or LLAMA.name), raw)
    with parsing("config.json"):
        config = family.parse_config(raw)
    # Decoders that were retrained to embed say so with either key.
    both_ways = raw.get("is_causal") is False or raw.get("use_bidirectional_attention") is True
    if both_ways and not config.is_encoder:
        raise ConfigError(
            f"unsupported architecture: config.json gives {family.name} bidirectional attention "
            "(`is_causal` or `use_bidirectional_attention`)"
        )
    return config


def _find_vision(folder: Folder, config: ModelConfig, raw: dict[str, Any]) -> Vision | None:
    """Newer checkpoints keep the image processor's settings among those of the whole processor."""
    if config.family.parse_vision is None:
        return None
    processor = folder.json("processor_config.json").get("image_processor")
    with parsing("`vision_config` in config.json, or preprocessor_config.json,"):
        given = processor or folder.json("preprocessor_config.json")
        settings = {key: value for key, value in given.items() if value is not None}
        return config.family.parse_vision(raw, settings)


def _method(raw: dict[str, Any]) -> QuantMethod | None:
    settings = raw.get("quantization_config") or raw.get("compression_config")
    if not settings:
        return None
    with parsing("`quantization_config` in config.json"):
        return parse_method(settings)


def _weight_files(folder: Folder) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := folder.find(name):
            return [single]
        if index := folder.json(f"{name}.index.json"):
            with parsing(f"{name}.index.json"):
                return [folder.require(shard) for shard in sorted({*index["weight_map"].values()})]
    raise ConfigError(f"{folder.location} has no model.safetensors or pytorch_model.bin")


class HuggingFaceCheckpoint(Checkpoint):
    """A Hugging Face folder. Weights open lazily, so a plan or a config error downloads none."""

    def __init__(self, folder: Folder) -> None:
        raw = folder.json("config.json")
        self.config = parse_config(raw)
        if pooling := find_pooling(folder, self.config, raw):
            self.config = replace(self.config, pooling=pooling, tied=True)  # So it reads no head.
        else:
            self.config = replace(self.config, vision=_find_vision(folder, self.config, raw))
        self._folder = self.side_files = folder
        self.dtype = float_type(raw.get("dtype") or raw.get("torch_dtype")) or Checkpoint.dtype
        self._method = _method(raw)
        self.scheme = self._method.scheme.name if self._method else None
        self._stored: dict[str, Readable] = {}  # By label.
        self._tensors = self.config.tensors  # Once the files are open, as they label them.

    def open_weights(self) -> None:
        if self._stored:
            return
        listed = [each for path in _weight_files(self._folder) for each in list_tensors(path)]
        if not any(re.fullmatch(self.config.family.vision_labels or "", t.label) for t in listed):
            self.config = replace(self.config, vision=None)  # It was saved without its tower.
        stored = index_by_label(self.config, listed)
        if self.config.pooling:
            stored = self._without_other_heads(stored)
            stored |= dense_tensors(self._folder, self.config.pooling)
        elif self.config.tied:
            self._resolve_tied_weights(stored)
        self._tensors = tensors_as_stored(self.config, stored)
        found: dict[str, Readable] = (
            dict(self._take_quantized(self._method, stored)) if self._method else {}
        )
        tensors = self._tensors.values()
        for tensor in tensors:
            if not isinstance(found.get(tensor.label), QuantizedModule):
                entry = stored.get(tensor.label)
                self.check_shape(tensor.name, tensor.label, entry and entry.shape, tensor.view)
                check_float(tensor.label, stored[tensor.label].dtype)
                found[tensor.label] = stored[tensor.label]
        in_a_layer = next(tensor.label for tensor in tensors if tensor.in_layer)
        layer_prefix = re.split(r"(?<=\.)\d+\.", in_a_layer)[0]
        check_unread(stored, found, layer_prefix)
        self._stored = found
        plain = (each for each in found.values() if isinstance(each, FileTensor))
        self.dtype = most_common_float_type((each.dtype, each.shape) for each in plain)
        self._check_experts()

    def _without_other_heads(self, stored: dict[str, FileTensor]) -> dict[str, FileTensor]:
        """Drops the heads that a model which embeds or scores does not use.

        A decoder that was saved without a head lacks the prefix of its labels, which this restores.
        """
        declared = {tensor.label for tensor in self.config.tensors.values()}
        found = {}
        for label, tensor in stored.items():
            if f"model.{label}" in declared:
                found[f"model.{label}"] = tensor
            elif label in declared or not re.match(_OTHER_HEADS, label):
                found[label] = tensor
        return found

    def _take_quantized(
        self, method: QuantMethod, stored: dict[str, FileTensor]
    ) -> dict[str, QuantizedModule]:
        """Returns the quantized modules by label, and removes their tensors from `stored`.

        Tensors that serve no purpose here, such as activation scales, are removed too.
        """
        declared = {tensor.label for tensor in self._tensors.values()}
        modules = {}
        for name, tensor in self._tensors.items():
            module = tensor.label.removesuffix(".weight")
            if not any(module + marker in stored for marker in method.marker_tensors):
                continue
            rows, columns = self.config.shape(name)
            shape = (tensor.view.of_matrix().stored_rows if tensor.view else rows, columns)
            modules[tensor.label] = method.open(module, shape, stored)
            bias = f"{module}.bias"  # Older GPTQ tools save one of zeros where the model has none.
            if bias in stored and bias not in declared and not stored[bias].read_all().any():
                del stored[bias]
        for label in [label for label in stored if label.endswith(UNUSED_PARTS)]:
            del stored[label]
        if not modules:
            raise ConfigError(
                "config.json has a `quantization_config`, but no tensor is quantized so"
            )
        return modules

    def _check_experts(self) -> None:
        """Checks that a layer's experts share a format, since they run as one grouped matmul."""
        formats = self.stored_formats()
        for array in jax.tree.leaves(self.config.skeleton):
            kinds = {formats[tensor.name] for tensor in array.tensors}
            if array.kind == "experts" and (len(kinds) > 1 or kinds.pop().order):
                raise ConfigError(
                    f"the experts of {array.tensors[0].label} are quantized with act-order, or not "
                    "all in the same way, which cannot be read"
                )

    def stored_formats(self) -> Formats:
        """Until the files are open, this assumes that only the layers were quantized."""
        formats = {}
        for name, tensor in self._tensors.items():
            stored = self._stored.get(tensor.label)
            if stored is None and tensor.in_layer:
                formats[name] = Format(tensor.scheme(scheme_named(self.scheme)))
            else:
                formats[name] = stored.format if isinstance(stored, QuantizedModule) else Format()
        return formats

    def column_order(self, name: str) -> HostArray:
        module = self._stored[self._tensors[name].label]
        assert isinstance(module, QuantizedModule) and module.order is not None
        return module.order

    def _resolve_tied_weights(self, stored: dict[str, FileTensor]) -> None:
        """A tied model may store either matrix or both. If the two differ, it is untied."""
        untied = replace(self.config, tied=False)
        embedding, head = untied.tensors["embedding"].label, untied.tensors["head"].label
        if head not in stored:
            return
        if embedding not in stored or are_equal(stored[embedding], stored[head]):
            stored.setdefault(embedding, stored.pop(head))
            return
        logger.warning(
            "config.json has tie_word_embeddings, but %s differs from the embedding; using it", head
        )
        self.config = untied

    def read(self, name: str, index: Index) -> Matrix:
        self.open_weights()
        tensor = self._tensors[name]
        stored, view = self._stored[tensor.label], tensor.view
        if view and isinstance(stored, QuantizedModule):
            view = view.of_matrix()
        return read_view(stored, view, index)
