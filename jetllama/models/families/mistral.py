"""Mistral: Llama, with a sliding window in its first release, and in some of Ministral's layers.

Ministral 3 scales its queries by their position. Mistral 3 is any of these with a vision tower,
which is ignored.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from jetllama.errors import ConfigError
from jetllama.models.attention import Temperature
from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import (
    check_supported,
    parse_windows,
    read_size,
    rope_settings,
    text_config,
)
from jetllama.models.decoder import Layer
from jetllama.models.families import llama
from jetllama.models.weights import Weights

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MINISTRAL3_DEFAULTS = _DEFAULTS | {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


class Ministral3Settings(llama.LlamaSettings):
    temperature: Temperature | None = None


def _parse(raw: dict[str, Any], family: Family, settings: llama.LlamaSettings) -> ModelConfig:
    check_supported(raw, hidden_act="silu")
    config = llama.parse_shape(raw, family, settings)
    return replace(config, windows=parse_windows(raw, [True] * config.layers))


def _parse_mistral(raw: dict[str, Any]) -> ModelConfig:
    return _parse(_DEFAULTS | raw, MISTRAL, llama.LlamaSettings())


def _parse_ministral(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_mistral(raw), family=MINISTRAL)


def _parse_ministral3(raw: dict[str, Any]) -> ModelConfig:
    rope = rope_settings(raw)
    period = read_size(rope, "original_max_position_embeddings")
    settings = Ministral3Settings(temperature=Temperature(rope["llama_4_scaling_beta"], period))
    return _parse(_MINISTRAL3_DEFAULTS | raw, MINISTRAL3, settings)


def _parse_multimodal(raw: dict[str, Any]) -> ModelConfig:
    text = text_config(raw)
    kind = text.get("model_type") or MISTRAL.name
    if kind == MINISTRAL3.name:
        return replace(_parse_ministral3(text), family=MISTRAL3)
    if kind not in (MISTRAL.name, MINISTRAL.name):
        raise ConfigError(f"unsupported architecture: a mistral3 model around {kind!s:.60}")
    return _parse(_DEFAULTS | text, MISTRAL3, Ministral3Settings())


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    layer = llama.llama_layer(config, weights, index)
    return layer.replace(attention=layer.attention.replace(temperature=config.settings.temperature))


_build = partial(llama.build_decoder, layer=_layer)
MISTRAL = Family("mistral", _parse_mistral, llama.LLAMA.build, llama.LlamaSettings)
MINISTRAL = Family("ministral", _parse_ministral, llama.LLAMA.build, llama.LlamaSettings)
MINISTRAL3 = Family("ministral3", _parse_ministral3, _build, Ministral3Settings)
MISTRAL3 = Family(
    "mistral3",
    _parse_multimodal,
    _build,
    Ministral3Settings,
    prefix_aliases=llama.MULTIMODAL_ALIASES,
    ignored_labels=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
)
