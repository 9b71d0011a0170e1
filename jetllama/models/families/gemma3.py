"""Gemma 3's text model: Gemma 2, with QK norms, and a sliding window in five layers of six.

The layers with a window have their own RoPE. A multimodal checkpoint's vision tower is ignored.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import (
    all_but_every,
    check_supported,
    parse_activation,
    parse_rope,
    parse_windows,
    read_size,
)
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.families import gemma, gemma2, llama
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis
from jetllama.models.weights import Weights

# A multimodal config leaves out whatever has its default.
_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


class Gemma3Settings(gemma2.Gemma2Settings):
    local_rope: Rope = Rope()


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    layer = gemma2.build_layer(config, weights, index)
    norm = partial(gemma.build_norm, config, weights, over=Axis.HEAD_DIM)
    norms = norm("query_norm", "self_attn.q_norm"), norm("key_norm", "self_attn.k_norm")
    return layer.replace(attention=layer.attention.replace(qk_norms=norms))


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    ropes = tuple(config.settings.local_rope if each else config.rope for each in config.windows)
    return gemma2.build_decoder(config, weights, _layer).replace(layer_ropes=ropes)


def _parse_text(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, use_bidirectional_attention=False)
    by_layer_type = raw.get("rope_parameters") or {}
    local = {
        "rope_theta": raw["rope_local_base_freq"],
        "rope_parameters": by_layer_type.get("sliding_attention"),
    }
    settings = Gemma3Settings.from_config(
        raw,
        activation=parse_activation(raw, "hidden_activation", default="gelu_pytorch_tanh"),
        local_rope=parse_rope(local),
    )
    raw |= {"rope_parameters": by_layer_type.get("full_attention")}
    config = llama.parse_shape(raw, GEMMA3_TEXT, settings)
    every = read_size(raw, "sliding_window_pattern", default=6)
    return replace(
        config,
        windows=parse_windows(raw, all_but_every(every, config.layers)),
        max_length=read_size(raw, "max_position_embeddings"),  # It already includes RoPE's scaling.
    )


def _parse_multimodal(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_text(raw["text_config"]), family=GEMMA3)


GEMMA3_TEXT = Family("gemma3_text", _parse_text, _build, Gemma3Settings, overflows_float16=True)
GEMMA3 = Family(
    "gemma3",
    _parse_multimodal,
    _build,
    Gemma3Settings,
    prefix_aliases=llama.MULTIMODAL_ALIASES,
    ignored_labels=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    overflows_float16=True,
)
