"""Gemma 1: Llama, with GELU, a scaled embedding, and norms that multiply by 1 + gain."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_activation
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.families import llama
from jetllama.models.layers import Head, RMSNorm
from jetllama.models.tensors import Axis
from jetllama.models.weights import Weights

DEFAULTS = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}


class GemmaSettings(Settings):
    attention_bias: bool = False
    activation: str = "gelu_tanh"


def build_norm(
    config: ModelConfig, weights: Weights, name: str, label: str, over: Axis = Axis.EMBED
) -> RMSNorm:
    return weights.rms_norm(name, label, config.norm_epsilon, over).replace(add_unit_offset=True)


def with_unit_offset(head: Head) -> Head:
    assert isinstance(head.norm, RMSNorm)
    return head.replace(norm=head.norm.replace(add_unit_offset=True))


def build_decoder(
    config: ModelConfig, weights: Weights, layer: Callable[[ModelConfig, Weights, int], Layer]
) -> Decoder:
    decoder = llama.build_decoder(config, weights, layer)
    return decoder.replace(
        embedding=decoder.embedding.replace(scale=config.embed**0.5),
        head=with_unit_offset(decoder.head),
    )


def _layer(config: ModelConfig, weights: Weights, _: int) -> Layer:
    settings: GemmaSettings = config.settings
    bias = settings.attention_bias
    return llama.LlamaLayer(
        build_norm(config, weights, "attention_norm", "input_layernorm"),
        llama.build_attention(weights, bias=bias, output_bias=bias),
        build_norm(config, weights, "mlp_norm", "post_attention_layernorm"),
        llama.build_mlp(weights).replace(activation=settings.activation),
    )


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = DEFAULTS | {"num_key_value_heads": 16} | raw
    check_supported(raw, use_bidirectional_attention=False)
    activation = parse_activation(raw, "hidden_act", default="gelu")
    if activation == "gelu":  # Google's configs say "gelu", but mean the tanh approximation.
        activation = "gelu_tanh"
    return llama.parse_shape(raw, GEMMA, GemmaSettings.from_config(raw, activation=activation))


GEMMA = Family(
    "gemma",
    _parse_config,
    partial(build_decoder, layer=_layer),
    GemmaSettings,
    overflows_float16=True,
)
