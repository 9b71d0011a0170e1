"""ModernBERT: an encoder with RoPE and a gated MLP. Two layers in three see only nearby tokens."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import (
    check_supported,
    layers_of_type,
    parse_activation,
    parse_rope,
    read_size,
)
from jetllama.models.decoder import Decoder
from jetllama.models.families import llama
from jetllama.models.layers import FeedForward, Head, LayerNorm
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights
from jetllama.pooling import Dense, Pooling


class ModernBertSettings(Settings):
    activation: str = "gelu"
    local_rope: Rope = Rope()


class ModernBertLayer(struct.PyTreeNode):
    attention_norm: LayerNorm | None  # The first layer has the embedding's in its place.
    attention: Attention
    mlp_norm: LayerNorm
    mlp: FeedForward

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        normed = x if self.attention_norm is None else self.attention_norm(ops, x)
        attended, pages = self.attention(ops, normed, rotation, pages, batch)
        x += attended
        return x + self.mlp(ops, self.mlp_norm(ops, x), batch.live), pages


def _build_layer(config: ModelConfig, weights: Weights, index: int) -> ModernBertLayer:
    norm = partial(weights.layer_norm, epsilon=config.norm_epsilon, bias=False)
    parts = (("query", Axis.HEADS), ("key", Axis.KV_HEADS), ("value", Axis.KV_HEADS))
    qkv = (
        Projection(name, "attn.Wqkv", axis, View(3 * config.embed, first=n * config.embed))
        for n, (name, axis) in enumerate(parts)
    )
    mlp = llama.build_fused_mlp(config, weights, "mlp.Wi", "mlp.Wo")
    return ModernBertLayer(
        norm("attention_norm", "attn_norm") if index else None,
        Attention(
            qkv=weights.linear(*qkv),
            output=weights.linear(Projection("output", "attn.Wo", Axis.EMBED), inputs=Axis.HEADS),
            window=config.window(index),
            causal=False,
        ),
        norm("mlp_norm", "mlp_norm"),
        mlp.replace(activation=config.settings.activation),
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    norm = partial(weights.layer_norm, epsilon=config.norm_epsilon, bias=False)
    embedding = weights.embedding("embedding", "embeddings.tok_embeddings")
    return Decoder(
        embedding,
        tuple(
            _build_layer(config, weights.for_layer(index, "layers"), index)
            for index in range(config.layers)
        ),
        Head(norm("final_norm", "final_norm"), embedding.transposed()),
        config.rope,
        config.head_dim,
        layer_ropes=tuple(
            config.settings.local_rope if each else config.rope for each in config.windows
        ),
        embedding_norm=norm("embedding_norm", "embeddings.norm"),
    )


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = {"max_position_embeddings": 8192} | raw
    check_supported(raw, attention_bias=False, mlp_bias=False, norm_bias=False)
    by_layer_type = raw.get("rope_parameters") or {}

    def with_rope(layer_type: str, theta: float) -> dict[str, Any]:
        return raw | {"rope_theta": theta, "rope_parameters": by_layer_type.get(layer_type)}

    settings = ModernBertSettings(
        activation=parse_activation(raw, "hidden_activation", default="gelu"),
        local_rope=parse_rope(with_rope("sliding_attention", raw.get("local_rope_theta") or 1e4)),
    )
    config = llama.parse_shape(
        with_rope("full_attention", raw.get("global_rope_theta") or 1.6e5), MODERNBERT, settings
    )
    every = read_size(raw, "global_attn_every_n_layers", default=3)
    local = layers_of_type(raw, "sliding_attention", [n % every > 0 for n in range(config.layers)])
    window = read_size(raw, "local_attention", default=128) // 2 + 1
    return replace(
        config,
        windows=tuple(window if each else None for each in local),
        norm_epsilon=float(raw.get("norm_eps", 1e-5)),
        tied=True,
    )


def _classifier(raw: dict[str, Any]) -> Pooling:
    hidden = Dense(
        label="head.dense",
        outputs=read_size(raw, "hidden_size"),
        bias=bool(raw.get("classifier_bias")),
        activation=parse_activation(raw, "classifier_activation", default="gelu"),
        norm_label="head.norm",
    )
    mode = raw.get("classifier_pooling", "cls")
    return Pooling(task="score", mode=mode, dense=(hidden, Dense(label="classifier", outputs=1)))


MODERNBERT = Family(
    "modernbert",
    _parse_config,
    _build,
    ModernBertSettings,
    prefix_aliases=(("model.", ""),),
    classifier=_classifier,
)
