"""Qwen3.5's text model: Qwen3, with the gated delta rule for attention in three layers of four.

The rest have attention with a gate and partial RoPE. It comes dense, or with experts beside a shared
one. A vision tower is ignored, and so are the layers that predict further tokens.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import pydantic

from jetllama.errors import ConfigError
from jetllama.kernels.delta_rule import DeltaRule, DeltaShape
from jetllama.models.attention import Attention, GatedDeltaNet
from jetllama.models.config import Experts, Family, ModelConfig, Settings
from jetllama.models.config_json import (
    all_but_every,
    check_supported,
    layers_of_type,
    read_size,
    text_config,
)
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.experts import SharedExpert
from jetllama.models.families import gemma, llama
from jetllama.models.layers import Mlp, RMSNorm
from jetllama.models.tensors import Axis, SizedAxis, View
from jetllama.models.weights import Projection, Weights

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}


class Qwen35Settings(Settings):
    is_recurrent: tuple[bool, ...]  # For each layer.
    attention_bias: bool = False
    linear_num_key_heads: pydantic.PositiveInt = 16
    linear_num_value_heads: pydantic.PositiveInt = 32
    linear_key_head_dim: pydantic.PositiveInt = 128
    linear_value_head_dim: pydantic.PositiveInt = 128
    linear_conv_kernel_dim: int = pydantic.Field(4, ge=2)


def _build_delta_net(config: ModelConfig, weights: Weights) -> GatedDeltaNet:
    settings: Qwen35Settings = config.settings
    key_heads = settings.linear_num_key_heads
    shape = DeltaShape(
        group=settings.linear_num_value_heads // key_heads,
        key_dim=settings.linear_key_head_dim,
        value_dim=settings.linear_value_head_dim,
        taps=settings.linear_conv_kernel_dim,
    )
    keys = SizedAxis(key_heads, shape.key_dim, is_split=True)
    values = SizedAxis(key_heads, shape.group * shape.value_dim, is_split=True)
    value_heads = SizedAxis(key_heads, shape.group, is_split=True)

    def qkv(label: str, suffix: str, kernel: tuple[int, int] | None = None) -> list[Projection]:
        rows = partial(View, key_heads * shape.head_channels, kernel=kernel)
        parts = (("query", keys), ("key", keys), ("value", values))
        return [
            Projection(name + suffix, label, axis, rows(first=n * config.size(keys)))
            for n, (name, axis) in enumerate(parts)
        ]

    return GatedDeltaNet(
        qkv_and_gate=weights.linear(
            *qkv("linear_attn.in_proj_qkv", ""),
            Projection("output_gate", "linear_attn.in_proj_z", values),
        ),
        rule_gates=weights.linear(
            Projection("strength", "linear_attn.in_proj_b", value_heads, is_small=True),
            Projection("step", "linear_attn.in_proj_a", value_heads, is_small=True),
        ),
        rule=DeltaRule(
            weights.parameter(
                *qkv("linear_attn.conv1d.weight", "_convolution", kernel=(1, shape.taps)),
                columns=SizedAxis(shape.taps),
            ),
            weights.parameter(Projection("log_rates", "linear_attn.A_log", value_heads)),
            weights.parameter(Projection("step_biases", "linear_attn.dt_bias", value_heads)),
            shape,
        ),
        norm=weights.rms_norm(
            "output_norm", "linear_attn.norm", config.norm_epsilon, SizedAxis(shape.value_dim)
        ),
        output=weights.linear(
            Projection("output", "linear_attn.out_proj", Axis.EMBED), inputs=values
        ),
        key_heads=key_heads,
    )


def _build_attention(config: ModelConfig, weights: Weights) -> Attention:
    """The query's tensor has the first head's query and then its gate, then the second head's."""
    size, bias = config.head_dim, config.settings.attention_bias
    order = config.rope.channel_order(size)
    by_head = partial(View, 2 * config.size(Axis.HEADS), stride=2 * size)
    _, keys = llama.reordered_heads(config, order)

    def norm(name: str, label: str) -> RMSNorm:
        view = View(size, order=order, stride=size)
        gains = weights.rms_norm(name, label, config.norm_epsilon, Axis.HEAD_DIM, view)
        return gains.replace(add_unit_offset=True)

    return Attention(
        qkv=weights.linear(
            Projection("query", "self_attn.q_proj", Axis.HEADS, by_head(order=order)),
            Projection("key", "self_attn.k_proj", Axis.KV_HEADS, keys),
            Projection("value", "self_attn.v_proj", Axis.KV_HEADS),
            Projection(
                "output_gate",
                "self_attn.q_proj",
                Axis.HEADS,
                by_head(first=size, order=tuple(range(size))),
            ),
            bias=bias,
        ),
        output=weights.linear(
            Projection("output", "self_attn.o_proj", Axis.EMBED), inputs=Axis.HEADS, bias=bias
        ),
        qk_norms=(norm("query_norm", "self_attn.q_norm"), norm("key_norm", "self_attn.k_norm")),
        is_gated=True,
    )


def _build_mlp(config: ModelConfig, weights: Weights) -> Mlp:
    if config.experts is None:
        return llama.build_mlp(weights)
    router = weights.linear(Projection("router", "mlp.gate", Axis.EXPERTS))
    gate = Projection("shared_gate", "mlp.shared_expert_gate", SizedAxis(1), is_small=True)
    shared = SharedExpert(llama.build_mlp(weights, label="mlp.shared_expert"), weights.linear(gate))
    return llama.build_stacked_experts(config, weights, router, "mlp.experts").replace(
        shared=shared
    )


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    build_mixer = _build_delta_net if config.settings.is_recurrent[index] else _build_attention
    return llama.LlamaLayer(
        gemma.build_norm(config, weights, "attention_norm", "input_layernorm"),
        build_mixer(config, weights),
        gemma.build_norm(config, weights, "mlp_norm", "post_attention_layernorm"),
        _build_mlp(config, weights),
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    decoder = llama.build_decoder(config, weights, _layer)
    return decoder.replace(head=gemma.with_unit_offset(decoder.head))


def _parse_dense(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, hidden_act="silu", attn_output_gate=True)
    every = read_size(raw, "full_attention_interval", default=4)
    usual = all_but_every(every, read_size(raw, "num_hidden_layers"))
    settings = Qwen35Settings.from_config(
        raw, is_recurrent=layers_of_type(raw, "linear_attention", usual)
    )
    if all(settings.is_recurrent):
        raise ConfigError("unsupported architecture: config.json has no layer with full_attention")
    if settings.linear_num_value_heads % settings.linear_num_key_heads:
        raise ConfigError("`linear_num_value_heads` in config.json is no multiple of the key heads")
    return llama.parse_shape(raw, QWEN3_5_TEXT, settings, partial_rope=True)


def _parse_mixture(raw: dict[str, Any]) -> ModelConfig:
    shared = read_size(raw, "shared_expert_intermediate_size", default=512)
    config = _parse_dense({"num_key_value_heads": 2} | raw | {"intermediate_size": shared})
    experts = Experts(
        count=read_size(raw, "num_experts", default=256),
        chosen=read_size(raw, "num_experts_per_tok", default=8),
        mlp=read_size(raw, "moe_intermediate_size", default=512),
    )
    return replace(config, family=QWEN3_5_MOE_TEXT, experts=experts)


def _parse_multimodal_dense(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_dense(text_config(raw)), family=QWEN3_5)


def _parse_multimodal_mixture(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_mixture(text_config(raw)), family=QWEN3_5_MOE)


_family = partial(
    Family,
    build=_build,
    settings_type=Qwen35Settings,
    prefix_aliases=llama.MULTIMODAL_ALIASES,
    ignored_labels=r"(mtp|model\.visual)\..*",
)
QWEN3_5_TEXT = _family("qwen3_5_text", _parse_dense)
QWEN3_5_MOE_TEXT = _family("qwen3_5_moe_text", _parse_mixture)
QWEN3_5 = _family("qwen3_5", _parse_multimodal_dense)
QWEN3_5_MOE = _family("qwen3_5_moe", _parse_multimodal_mixture)
