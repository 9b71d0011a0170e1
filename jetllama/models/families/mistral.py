"""Mistral: Llama, with a sliding window in its first release."""

from dataclasses import replace
from typing import Any

from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import (
    check_supported,
    parse_windows,
)
from jetllama.models.families import llama

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, hidden_act="silu")
    config = llama.parse_shape(raw, MISTRAL, llama.LlamaSettings())
    return replace(config, windows=parse_windows(raw, [True] * config.layers))


MISTRAL = Family("mistral", _parse_config, llama.LLAMA.build, llama.LlamaSettings)
