"""Meta's own downloads: params.json, and a consolidated.NN.pth for each model-parallel rank."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jetllama.checkpoint_convert.checkpoint import (
    Checkpoint,
    Index,
    check_float,
    most_common_float_type,
    parsing,
)
from jetllama.checkpoint_convert.readers import torch_files
from jetllama.checkpoint_convert.readers.unread import check_unread
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.models.config_json import read_size
from jetllama.models.families.llama import LLAMA
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.schemes import BLOCK, FP8_BLOCKS, FP8_E4M3, Format, Formats, Scheme
from jetllama.util.arrays import HostArray, ceil_div
from jetllama.util.files import Folder

_LABELS = {
    "embedding": "tok_embeddings",
    "head": "output",
    "final_norm": "norm",
    "attention_norm": "attention_norm",
    "query": "attention.wq",
    "key": "attention.wk",
    "value": "attention.wv",
    "output": "attention.wo",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}
_OTHER_ARCHITECTURES = (
    "moe_args",
    "moe",
    "vision_args",
    "vision_chunk_size",
    "quantization_args",
    "sliding_window",
)
_ABSENT = -1  # params.json sometimes writes this for a setting that is not used.
# Context length by theta: Llama 2, Code Llama.
_CONTEXT_LENGTHS = {10_000.0: 4096, 1_000_000.0: 16384}
_LLAMA_32_SHAPES = {(2048, 16), (3072, 28)}  # Width and layers of the 1B and the 3B.


def _without_layer(name: str) -> str:
    """A tensor's name without its layer."""
    return name.rpartition(".")[2]


def _label_of(name: str) -> str:
    layer, _, kind = name.rpartition(".")
    label = f"{_LABELS[kind]}.weight"
    return f"layers.{layer}.{label}" if layer else label


def rope_and_length(raw: dict[str, Any]) -> tuple[Rope, int]:
    """The RoPE and context length. params.json has few of their settings, so they go by release."""
    theta = float(raw.get("rope_theta") or 10_000)
    if not raw.get("use_scaled_rope"):
        return Rope(theta), raw.get("max_seq_len") or _CONTEXT_LENGTHS.get(theta, 8192)
    factor = 32.0 if (raw["dim"], raw["n_layers"]) in _LLAMA_32_SHAPES else 8.0
    return Rope(theta, "llama3", float(raw.get("rope_scaling_factor") or factor)), 131072


def _refuse_other_architectures(raw: dict[str, Any]) -> None:
    for key in _OTHER_ARCHITECTURES:
        if raw.get(key) not in (None, _ABSENT):
            raise ConfigError(f"unsupported architecture: params.json has {key}")


def _shard_name(rank: int) -> str:
    return f"consolidated.{rank:02}.pth"


def _shard_files(folder: Folder) -> list[Path]:
    """Finds the shards. Nothing says how many there are, so they are taken until one is absent."""
    paths = [folder.require(_shard_name(0))]
    while path := folder.find(_shard_name(len(paths))):
        paths.append(path)
    return paths


def _fp8_scales(folder: Folder, ranks: int) -> dict[str, Any]:
    """Loads an FP8 release's scales: a file for each rank, for the MLPs of all but two layers."""
    if not folder.find("fp8_scales_0.pt"):
        return {}
    files = [torch_files.load_tensors(folder.require(f"fp8_scales_{n}.pt")) for n in range(ranks)]
    return {key: scales for file in files for key, scales in file.items()}


def _scales_key(name: str, rank: int) -> str:
    layer, _, kind = name.rpartition(".")
    return f"{layer}_{_LABELS[kind]}_{rank}"


class MetaCheckpoint(Checkpoint):
    def __init__(self, folder: Folder) -> None:
        self.side_files = folder
        raw = folder.json("params.json")
        _refuse_other_architectures(raw)
        self._shards = [torch_files.load_tensors(path) for path in _shard_files(folder)]
        with parsing("params.json"):
            self.config = self._parse_config(raw)
        if self._rows("0.query") < self.config.size(Axis.HEADS):
            raise ConfigError(f"{_shard_name(len(self._shards))} is missing from {folder.location}")
        self._scales = _fp8_scales(folder, len(self._shards))
        self._formats = {name: Format(self._scheme_of(name)) for name in self.config.tensors}
        self.scheme = FP8_E4M3.name if self._scales else None
        check_unread(self._shards[0], set(map(_label_of, self.config.tensors)), "layers.")
        for name in self.config.tensors:
            self._check_tensor(name)
        self.dtype = most_common_float_type((t.dtype, t.shape) for t in self._shards[0].values())

    def _parse_config(self, raw: dict[str, Any]) -> ModelConfig:
        """Reads params.json. It lacks the MLP and vocabulary sizes, so the weights give those."""
        rope, length = rope_and_length(raw)
        size = partial(read_size, raw, file="params.json")
        embed, heads = size("dim"), size("n_heads")
        return ModelConfig(
            family=LLAMA,
            layers=size("n_layers"),
            embed=embed,
            mlp=self._rows("0.gate"),
            heads=heads,
            kv_heads=size("n_kv_heads", default=heads),
            head_dim=size("head_dim", default=embed // heads),
            vocab=self._rows("head"),
            max_length=length,
            rope=rope,
            norm_epsilon=float(raw.get("norm_eps", 1e-5)),
        )

    def _rows(self, name: str) -> int:
        return sum(len(part) for part in self._all_parts(name))

    def _scheme_of(self, name: str) -> Scheme | None:
        """A tensor's FP8 scheme. Each rank has its own scales, so a split row needs blocks."""
        if _scales_key(name, 0) not in self._scales:
            return None
        parts, axis = self._parts(name)
        for rank, part in enumerate(parts):
            scales = self._scales.get(_scales_key(name, rank))
            if scales is None or scales.numel() != len(part) or (axis and part.shape[1] % BLOCK):
                raise ConfigError(f"fp8_scales_{rank}.pt does not fit {_label_of(name)}")
        return FP8_BLOCKS if axis else FP8_E4M3

    def stored_formats(self) -> Formats:
        return self._formats

    def _check_tensor(self, name: str) -> None:
        parts, axis = self._parts(name)
        for part in parts:
            if not self._formats[name].scheme:
                check_float(_label_of(name), str(part.dtype))
            joined = list(part.shape)
            joined[axis] *= len(parts)
            self.check_shape(name, _label_of(name), joined)

    def _all_parts(self, name: str) -> list[Any]:
        if any(_label_of(name) not in shard for shard in self._shards):
            raise ConfigError(f"the checkpoint has no tensor {_label_of(name)}; download it again")
        return [shard[_label_of(name)] for shard in self._shards]

    def _parts(self, name: str) -> tuple[list[Any], int]:
        """The ranks' distinct parts of a tensor, and their split axis, which varies by release."""
        parts, whole = self._all_parts(name), self.config.shape(name)
        if _without_layer(name) in ("key", "value"):
            # Heads are repeated when ranks outnumber them.
            parts = parts[:: max(1, len(parts) // self.config.kv_heads)]
        split = [
            axis for axis, (have, want) in enumerate(zip(parts[0].shape, whole)) if have != want
        ]
        return (parts, split[0]) if split else (parts[:1], 0)

    def read(self, name: str, index: Index) -> Matrix:
        scheme = self._formats[name].scheme
        if scheme is None:
            return self._join(name, index)
        rows, columns = index
        parts, axis = self._parts(name)
        keys = (_scales_key(name, rank) for rank in range(len(parts)))
        by_rank = [torch_files.to_numpy(self._scales[key].float()).reshape(-1, 1) for key in keys]
        scales = np.concatenate(by_rank, axis)[rows]
        if scheme.block:
            scales = np.repeat(scales, parts[0].shape[1] // BLOCK, axis=1)
        _, all_columns = self.whole(name)
        values = self._join(name, (rows, all_columns)).astype(scheme.element)
        return QuantizedArray(values, scales, None, scheme, values.shape[1])[:, columns]

    def _join(self, name: str, index: Index) -> HostArray:
        parts, axis = self._parts(name)
        size = parts[0].shape[axis]
        start, stop = index[axis].start, index[axis].stop
        pieces = []
        for rank in range(start // size, ceil_div(stop, size)):
            local = slice(max(start - rank * size, 0), stop - rank * size)
            pieces.append(
                torch_files.to_numpy(parts[rank][(*index[:axis], local, *index[axis + 1 :])])
            )
        tensor = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
        if _without_layer(name) not in ("query", "key"):
            return tensor
        # Meta's RoPE pairs channels (2i, 2i + 1), and ours pairs (i, i + D / 2).
        pairs = tensor.reshape(-1, self.config.head_dim // 2, 2, tensor.shape[1])
        return pairs.swapaxes(1, 2).reshape(tensor.shape)
