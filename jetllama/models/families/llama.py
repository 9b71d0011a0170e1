"""Llama 2 and Llama 3."""

from typing import Any

import jax
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.config import ModelConfig
from jetllama.models.config_json import parse_rope, refuse_unless, size_of
from jetllama.models.decoder import Decoder
from jetllama.models.family import Family
from jetllama.models.layers import Attention, FeedForward, Head, RMSNorm
from jetllama.models.tensors import Axis
from jetllama.models.weights import Projection, Weights


class LlamaLayer(struct.PyTreeNode):
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: FeedForward

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += attended
        return x + self.mlp(ops, self.mlp_norm(ops, x)), pages


def _build_layer(config: ModelConfig, weights: Weights) -> LlamaLayer:
    return LlamaLayer(
        attention_norm=weights.rms_norm("attention_norm", "input_layernorm", config.norm_epsilon),
        attention=Attention(
            qkv=weights.linear(
                Projection("query", "self_attn.q_proj", Axis.HEADS),
                Projection("key", "self_attn.k_proj", Axis.KV_HEADS),
                Projection("value", "self_attn.v_proj", Axis.KV_HEADS),
            ),
            output=weights.linear(
                Projection("output", "self_attn.o_proj", Axis.EMBED), inputs=Axis.HEADS
            ),
        ),
        mlp_norm=weights.rms_norm("mlp_norm", "post_attention_layernorm", config.norm_epsilon),
        mlp=FeedForward(
            gate_and_up=weights.linear(
                Projection("gate", "mlp.gate_proj", Axis.MLP),
                Projection("up", "mlp.up_proj", Axis.MLP),
            ),
            down=weights.linear(Projection("down", "mlp.down_proj", Axis.EMBED), inputs=Axis.MLP),
        ),
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    embedding = weights.embedding("embedding", "model.embed_tokens")
    if config.tied:
        projection = embedding.transposed()
    else:
        projection = weights.linear(Projection("head", "lm_head", Axis.VOCAB))
    head = Head(weights.rms_norm("final_norm", "model.norm", config.norm_epsilon), projection)
    layers = tuple(
        _build_layer(config, weights.of_layer(index, "model.layers"))
        for index in range(config.layers)
    )
    return Decoder(embedding, layers, head, config.rope, config.head_dim)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    refuse_unless(
        raw, hidden_act="silu", attention_bias=False, mlp_bias=False, partial_rotary_factor=1
    )
    embed = size_of(raw, "hidden_size")
    heads = size_of(raw, "num_attention_heads")
    return ModelConfig(
        family=LLAMA,
        layers=size_of(raw, "num_hidden_layers"),
        embed=embed,
        mlp=size_of(raw, "intermediate_size"),
        heads=heads,
        kv_heads=size_of(raw, "num_key_value_heads", default=heads),
        head_dim=size_of(raw, "head_dim", default=embed // heads),
        vocab=size_of(raw, "vocab_size"),
        max_length=size_of(raw, "max_position_embeddings", default=2048),
        rope=parse_rope(raw),
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        tied=bool(raw.get("tie_word_embeddings")),
    )


LLAMA = Family("llama", _parse_config, _build)
