"""Gemma 2: Gemma, with a norm after each block, soft caps, and a window in every other layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import pydantic
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import check_supported, parse_activation, parse_windows
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.families import gemma, llama
from jetllama.models.layers import FeedForward, RMSNorm
from jetllama.models.weights import Weights

DEFAULTS = gemma.DEFAULTS | {"num_key_value_heads": 4, "sliding_window": 4096}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


class Gemma2Settings(gemma.GemmaSettings):
    query_pre_attn_scalar: pydantic.PositiveFloat = 256  # Attention scores are divided by its root.
    attn_logit_softcapping: pydantic.PositiveFloat | None = None
    final_logit_softcapping: pydantic.PositiveFloat | None = None


class Gemma2Layer(struct.PyTreeNode):
    attention_norm: RMSNorm
    attention: Attention
    after_attention_norm: RMSNorm
    mlp_norm: RMSNorm
    mlp: FeedForward
    after_mlp_norm: RMSNorm

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += self.after_attention_norm(ops, attended)
        mlp_output = self.mlp(ops, self.mlp_norm(ops, x), batch.live)
        return x + self.after_mlp_norm(ops, mlp_output), pages


def build_layer(config: ModelConfig, weights: Weights, index: int) -> Gemma2Layer:
    settings: Gemma2Settings = config.settings
    bias = settings.attention_bias
    norm = partial(gemma.build_norm, config, weights)
    return Gemma2Layer(
        norm("attention_norm", "input_layernorm"),
        llama.build_attention(weights, bias=bias, output_bias=bias).replace(
            query_scale=(config.head_dim / settings.query_pre_attn_scalar) ** 0.5,
            window=config.window(index),
            softcap=settings.attn_logit_softcapping,
        ),
        norm("after_attention_norm", "post_attention_layernorm"),
        norm("mlp_norm", "pre_feedforward_layernorm"),
        llama.build_mlp(weights).replace(activation=settings.activation),
        norm("after_mlp_norm", "post_feedforward_layernorm"),
    )


def build_decoder(
    config: ModelConfig, weights: Weights, layer: Callable[[ModelConfig, Weights, int], Layer]
) -> Decoder:
    decoder = gemma.build_decoder(config, weights, layer)
    head = decoder.head.replace(softcap=config.settings.final_logit_softcapping)
    return decoder.replace(head=head)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = DEFAULTS | _CAPS | raw
    check_supported(raw, use_bidirectional_attention=False)
    activation = parse_activation(raw, "hidden_activation", default="gelu_pytorch_tanh")
    config = llama.parse_shape(raw, GEMMA2, Gemma2Settings.from_config(raw, activation=activation))
    sliding = [index % 2 == 0 for index in range(config.layers)]
    return replace(config, windows=parse_windows(raw, sliding))


GEMMA2 = Family(
    "gemma2",
    _parse_config,
    partial(build_decoder, layer=build_layer),
    Gemma2Settings,
    overflows_float16=True,
)
