"""Hugging Face checkpoints: config.json, and safetensors or pytorch_model.bin, whole or sharded."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from jetllama.checkpoint_convert import torch_files
from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index, check_float, interpreting
from jetllama.errors import ConfigError, first_line
from jetllama.files import Folder
from jetllama.models.config import ModelConfig
from jetllama.models.rope import Rope
from jetllama.quantization.array import Matrix

_LABELS = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
# Settings that would change the arithmetic, and the one value of each that Llama has.
_FIXED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "partial_rotary_factor": 1,
}


def label_of(name: str) -> str:
    layer, _, kind = name.rpartition(".")
    return f"model.layers.{layer}." * bool(layer) + f"{_LABELS[kind]}.weight"


def _rope(raw: dict[str, Any]) -> Rope:
    given = {**(raw.get("rope_parameters") or {}), **(raw.get("rope_scaling") or {})}
    theta = float(given.get("rope_theta") or raw.get("rope_theta") or 10_000)
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind == "linear":
        return Rope(theta, kind, float(given["factor"]))
    if kind == "llama3":
        factors = (float(given[key]) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        factor, low, high = factors
        return Rope(theta, kind, factor, low, high, int(given["original_max_position_embeddings"]))
    return Rope(theta, kind)


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    for key, expected in _FIXED.items():
        if raw.get(key) not in (None, expected):
            raise ConfigError(
                f"unsupported architecture: config.json has {key}={str(raw[key])[:60]}; "
                "jetllama runs unquantized Llama 2 and Llama 3 checkpoints, and models of their shape"
            )
    with interpreting("config.json"):
        heads = raw["num_attention_heads"]
        return ModelConfig(
            layers=raw["num_hidden_layers"],
            embed=raw["hidden_size"],
            mlp=raw["intermediate_size"],
            heads=heads,
            kv_heads=raw.get("num_key_value_heads") or heads,
            head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
            vocab=raw["vocab_size"],
            max_length=raw.get("max_position_embeddings", 2048),
            rope=_rope(raw),
            norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
            tied=bool(raw.get("tie_word_embeddings")),
        )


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


class HuggingFaceCheckpoint(Checkpoint):
    def __init__(self, folder: Folder) -> None:
        self.config = parse_config(folder.json("config.json"))
        self._folder = self.side_files = folder

    @cached_property
    def _tensors(self) -> dict[str, _Stored]:
        """Opened at the first read, so that a plan or a refusal costs no download."""
        stored = {
            entry.label: entry for path in _weight_files(self._folder) for entry in _scan(path)
        }
        if self.config.tied and label_of("head") in stored:
            stored.setdefault(label_of("embedding"), stored[label_of("head")])
        if (extra := label_of(f"{self.config.layers}.query")) in stored:
            raise ConfigError(
                f"the checkpoint has {extra}, but config.json has too few layers for it"
            )
        for name in self.config.tensor_names():
            entry = stored.get(label_of(name))
            self.check_shape(name, label_of(name), entry.shape if entry else None)
            check_float(label_of(name), stored[label_of(name)].dtype)
        return stored

    def read(self, name: str, index: Index) -> Matrix:
        label, _, _, source = self._tensors[label_of(name)]
        if not isinstance(source, Path):
            return torch_files.to_numpy(source[index])
        with safe_open(source, "numpy") as file:  # Closing unmaps the pages that were read.
            whole = index == self.whole(name)
            return file.get_tensor(label) if whole else file.get_slice(label)[index]
