"""OLMo 2: Llama, with each norm after its block, and QK norms that span all the heads.

OLMo 3 adds a sliding window in three layers of four, which keep plain RoPE when the others scale it.
"""

from dataclasses import replace
from typing import Any

import jax
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import all_but_every, check_supported, parse_rope, parse_windows
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.families import llama
from jetllama.models.layers import FeedForward, RMSNorm
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis
from jetllama.models.weights import Weights

_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
_OLMO3_DEFAULTS = _DEFAULTS | {"sliding_window": 4096, "rope_theta": 5e5}


class OlmoSettings(Settings):
    attention_bias: bool = False
    local_rope: Rope = Rope()


class OlmoLayer(struct.PyTreeNode):
    attention: Attention
    after_attention_norm: RMSNorm
    mlp: FeedForward
    after_mlp_norm: RMSNorm

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, x, rotation, pages, batch)
        x += self.after_attention_norm(ops, attended)
        return x + self.after_mlp_norm(ops, self.mlp(ops, x, batch.live)), pages


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    bias, epsilon = config.settings.attention_bias, config.norm_epsilon
    qk_norms = (
        weights.rms_norm("query_norm", "self_attn.q_norm", epsilon, over=Axis.HEADS),
        weights.rms_norm("key_norm", "self_attn.k_norm", epsilon, over=Axis.KV_HEADS),
    )
    attention = llama.build_attention(weights, bias=bias, output_bias=bias)
    return OlmoLayer(
        attention.replace(qk_norms=qk_norms, window=config.window(index)),
        weights.rms_norm("after_attention_norm", "post_attention_layernorm", epsilon),
        llama.build_mlp(weights),
        weights.rms_norm("after_mlp_norm", "post_feedforward_layernorm", epsilon),
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    ropes = tuple(config.settings.local_rope if each else config.rope for each in config.windows)
    return llama.build_decoder(config, weights, _layer).replace(layer_ropes=ropes)


def _parse_2(raw: dict[str, Any]) -> ModelConfig:
    check_supported(raw, hidden_act="silu")
    return llama.parse_shape(_DEFAULTS | raw, OLMO2, OlmoSettings.from_config(raw))


def _parse_3(raw: dict[str, Any]) -> ModelConfig:
    raw = _OLMO3_DEFAULTS | raw
    check_supported(raw, hidden_act="silu")
    by_layer_type = raw.get("rope_parameters") or {}
    local = raw | {"rope_parameters": by_layer_type.get("sliding_attention"), "rope_scaling": None}
    settings = OlmoSettings.from_config(raw, local_rope=parse_rope(local))
    raw |= {"rope_parameters": by_layer_type.get("full_attention")}
    config = llama.parse_shape(raw, OLMO3, settings)
    return replace(config, windows=parse_windows(raw, all_but_every(4, config.layers)))


OLMO2 = Family("olmo2", _parse_2, _build, OlmoSettings)
OLMO3 = Family("olmo3", _parse_3, _build, OlmoSettings)
