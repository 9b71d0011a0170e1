"""Qwen2 and Qwen2.5: Llama, with biases on the queries, keys and values."""

from dataclasses import replace
from functools import partial
from typing import Any

from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_windows
from jetllama.models.decoder import Layer
from jetllama.models.families import llama
from jetllama.models.weights import Weights

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def with_windows(config: ModelConfig, raw: dict[str, Any]) -> ModelConfig:
    """Sets the windows if `use_sliding_window` is on. The first `max_window_layers` have none."""
    if not raw.get("use_sliding_window"):
        return config
    sliding = [index >= raw["max_window_layers"] for index in range(config.layers)]
    return replace(config, windows=parse_windows(raw, sliding))


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    attention = llama.build_attention(weights, bias=True, output_bias=False)
    attention = attention.replace(window=config.window(index))
    return llama.build_layer(config, weights, attention, llama.build_mlp(weights))


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = DEFAULTS | raw
    check_supported(raw, hidden_act="silu", dual_chunk_attention_config=None)
    return with_windows(llama.parse_shape(raw, QWEN2, Settings()), raw)


QWEN2 = Family("qwen2", _parse_config, partial(llama.build_decoder, layer=_layer))
