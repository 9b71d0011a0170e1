"""Llama 4's text model: Llama, with experts beside a shared one, and two kinds of attention.

Three layers in four have RoPE, and see only their own chunk of the sequence. The fourth sees all of
it with no RoPE, and scales its queries by their position. A vision tower is ignored.
"""

from dataclasses import replace
from typing import Any

import pydantic

from jetllama.models.attention import Attention, Temperature
from jetllama.models.config import Experts, Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, layers_of_type, layers_with_rope, read_size
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.experts import Routing, SharedExpert
from jetllama.models.families import llama
from jetllama.models.layers import Mlp, RMSNorm
from jetllama.models.rope import NO_ROPE, rope_channel_order
from jetllama.models.tensors import Axis, SizedAxis
from jetllama.models.weights import Projection, Weights

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "attention_chunk_size": 8192,
}


class Llama4Settings(Settings):
    has_rope: tuple[bool, ...]  # Whether each layer applies RoPE.
    chunks: tuple[pydantic.PositiveInt | None, ...]  # Each layer's chunk, if it has one.
    moe_layers: tuple[int, ...]
    attention_bias: bool = False
    use_qk_norm: bool = True
    attn_temperature_tuning: int = 1  # Any but 0 turns it on.
    attn_scale: float = 0.1
    floor_scale: pydantic.PositiveInt = 8192


def _build_attention(config: ModelConfig, weights: Weights, index: int) -> Attention:
    settings: Llama4Settings = config.settings
    order = rope_channel_order(config.head_dim, config.head_dim, interleaved=True)
    views = llama.reordered_heads(config, order)
    bias = settings.attention_bias
    attention = llama.build_attention(weights, bias=bias, output_bias=bias, qk_views=views)
    if settings.has_rope[index] and settings.use_qk_norm:
        norm = RMSNorm(None, config.norm_epsilon)  # It follows RoPE, which keeps a head's length.
        attention = attention.replace(qk_norms=(norm, norm))
    if not settings.has_rope[index] and settings.attn_temperature_tuning:
        temperature = Temperature(settings.attn_scale, settings.floor_scale, offset=1)
        attention = attention.replace(temperature=temperature)
    return attention.replace(chunk=settings.chunks[index])


def _build_mlp(config: ModelConfig, weights: Weights, index: int) -> Mlp:
    if config.experts is None or index not in config.settings.moe_layers:
        return llama.build_mlp(weights, label="feed_forward")
    router = weights.linear(Projection("router", "feed_forward.router", Axis.EXPERTS))
    experts = llama.build_stacked_experts(
        config, weights, router, "feed_forward.experts", transposed=True
    )
    hidden = SizedAxis(config.experts.mlp, is_split=True)
    shared = llama.build_mlp(weights, label="feed_forward.shared_expert", hidden=hidden)
    return experts.replace(routing=Routing.SIGMOID_ON_INPUTS, shared=SharedExpert(shared))


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    attention = _build_attention(config, weights, index)
    return llama.build_layer(config, weights, attention, _build_mlp(config, weights, index))


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    # A norm after RoPE undoes any scaling of the channels that turn.
    rope = replace(config.rope, magnitude=1.0) if config.settings.use_qk_norm else config.rope
    ropes = tuple(rope if each else NO_ROPE for each in config.settings.has_rope)
    return llama.build_decoder(config, weights, _layer).replace(layer_ropes=ropes)


def _parse_text(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, hidden_act="silu")
    layers = read_size(raw, "num_hidden_layers")
    has_rope = layers_with_rope(raw)
    chunked = layers_of_type(raw, "chunked_attention", list(has_rope))
    step = read_size(raw, "interleave_moe_layer_step", default=1)
    listed = raw.get("moe_layers")
    settings = Llama4Settings.from_config(
        raw,
        has_rope=has_rope,
        chunks=[raw["attention_chunk_size"] if each else None for each in chunked],
        moe_layers=list(range(step - 1, layers, step)) if listed is None else listed,
    )
    config = llama.parse_shape(raw, LLAMA4_TEXT, settings)
    experts = None
    if settings.moe_layers:
        count = read_size(raw, "num_local_experts", default=16)
        experts = Experts(count, read_size(raw, "num_experts_per_tok", default=1), config.mlp)
    mlp = read_size(raw, "intermediate_size_mlp", default=16384)
    return replace(config, mlp=mlp, experts=experts)


def _parse_multimodal(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_text(raw["text_config"]), family=LLAMA4)


LLAMA4_TEXT = Family("llama4_text", _parse_text, _build, Llama4Settings)
LLAMA4 = Family(
    "llama4",
    _parse_multimodal,
    _build,
    Llama4Settings,
    prefix_aliases=llama.MULTIMODAL_ALIASES,
    ignored_labels=r"(model\.)?(vision_model|multi_modal_projector)\..*",
)
