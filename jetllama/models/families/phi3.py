"""Phi-3 and Phi-4: Llama, with fused projections, and in some sizes partial RoPE or LongRoPE."""

from dataclasses import replace
from functools import partial
from typing import Any

from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_windows, rope_settings
from jetllama.models.decoder import Layer
from jetllama.models.families import llama
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_OLDER_NAMES_OF_LONGROPE = ("su", "yarn")


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    queries, keys = config.size(Axis.HEADS), config.size(Axis.KV_HEADS)
    rows = partial(View, queries + 2 * keys)
    paired = partial(rows, order=config.rope.channel_order(config.head_dim), stride=config.head_dim)
    attention = Attention(
        qkv=weights.linear(
            Projection("query", "self_attn.qkv_proj", Axis.HEADS, paired(first=0)),
            Projection("key", "self_attn.qkv_proj", Axis.KV_HEADS, paired(first=queries)),
            Projection("value", "self_attn.qkv_proj", Axis.KV_HEADS, rows(first=queries + keys)),
        ),
        output=weights.linear(
            Projection("output", "self_attn.o_proj", Axis.EMBED), inputs=Axis.HEADS
        ),
        window=config.window(index),
    )
    mlp = llama.build_fused_mlp(config, weights, "mlp.gate_up_proj", "mlp.down_proj")
    return llama.build_layer(config, weights, attention, mlp)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, hidden_act="silu")
    rope = {"original_max_position_embeddings": 4096} | rope_settings(raw)
    if original_length := raw.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original_length
    if rope.get("rope_type", rope.get("type")) in _OLDER_NAMES_OF_LONGROPE:
        rope["rope_type"] = "longrope"
    raw |= {"rope_parameters": rope, "rope_scaling": None}
    config = llama.parse_shape(raw, PHI3, Settings(), partial_rope=True)
    # Some sizes give a window that is longer than any sequence.
    is_windowed = (raw.get("sliding_window") or config.max_length) < config.max_length
    return replace(config, windows=parse_windows(raw, [is_windowed] * config.layers))


PHI3 = Family("phi3", _parse_config, partial(llama.build_decoder, layer=_layer))
