"""GPT-NeoX, as in Pythia and Dolly: attention and the MLP in parallel, and partial RoPE."""

from dataclasses import replace
from typing import Any

import jax
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import (
    parse_activation,
    parse_rope,
    read_size,
    rope_settings,
    scaled_max_length,
)
from jetllama.models.decoder import Decoder
from jetllama.models.layers import Head, LayerNorm, UngatedFeedForward
from jetllama.models.rope import rope_channel_order
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights


class NeoXSettings(Settings):
    activation: str = "gelu"
    attention_bias: bool = True
    use_parallel_residual: bool = True


class NeoXLayer(struct.PyTreeNode):
    attention_norm: LayerNorm
    attention: Attention
    mlp_norm: LayerNorm
    mlp: UngatedFeedForward
    parallel: bool = struct.field(pytree_node=False)

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        mlp_input = x if self.parallel else x + attended
        return x + attended + self.mlp(ops, self.mlp_norm(ops, mlp_input), batch.live), pages


def _build_attention(config: ModelConfig, weights: Weights) -> Attention:
    """The fused QKV tensor has the first head's query, key and value, then the second head's."""
    size = config.head_dim
    bias = config.settings.attention_bias
    paired = rope_channel_order(size, config.rope.turned or 0, interleaved=False)

    def projection(name: str, outputs: Axis, qkv_index: int, order: tuple[int, ...]) -> Projection:
        view = View(3 * config.embed, first=qkv_index * size, order=order, stride=3 * size)
        return Projection(name, "attention.query_key_value", outputs, view)

    return Attention(
        qkv=weights.linear(
            projection("query", Axis.HEADS, 0, paired),
            projection("key", Axis.KV_HEADS, 1, paired),
            projection("value", Axis.KV_HEADS, 2, tuple(range(size))),
            bias=bias,
        ),
        output=weights.linear(
            Projection("output", "attention.dense", Axis.EMBED), inputs=Axis.HEADS, bias=bias
        ),
    )


def _build_layer(config: ModelConfig, weights: Weights) -> NeoXLayer:
    settings: NeoXSettings = config.settings
    return NeoXLayer(
        weights.layer_norm("attention_norm", "input_layernorm", config.norm_epsilon),
        _build_attention(config, weights),
        weights.layer_norm("mlp_norm", "post_attention_layernorm", config.norm_epsilon),
        UngatedFeedForward(
            weights.linear(Projection("up", "mlp.dense_h_to_4h", Axis.MLP), bias=True),
            weights.linear(
                Projection("down", "mlp.dense_4h_to_h", Axis.EMBED), inputs=Axis.MLP, bias=True
            ),
            settings.activation,
        ),
        settings.use_parallel_residual,
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    embedding = weights.embedding("embedding", "gpt_neox.embed_in")
    projection = weights.head_projection("embed_out", embedding, tied=config.tied)
    norm = weights.layer_norm("final_norm", "gpt_neox.final_layer_norm", config.norm_epsilon)
    layers = tuple(
        _build_layer(config, weights.for_layer(index, "gpt_neox.layers"))
        for index in range(config.layers)
    )
    return Decoder(embedding, layers, Head(norm, projection), config.rope, config.head_dim)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    older = {
        "rope_theta": raw.get("rotary_emb_base"),
        "partial_rotary_factor": raw.get("rotary_pct", 0.25),
    }
    raw = older | raw
    embed = read_size(raw, "hidden_size")
    heads = read_size(raw, "num_attention_heads")
    head_dim = embed // heads
    rotary_dim = int(head_dim * rope_settings(raw)["partial_rotary_factor"])
    rope = replace(parse_rope(raw), turned=rotary_dim)
    return ModelConfig(
        family=GPT_NEOX,
        settings=NeoXSettings.from_config(
            raw, activation=parse_activation(raw, "hidden_act", "gelu")
        ),
        layers=read_size(raw, "num_hidden_layers"),
        embed=embed,
        mlp=read_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        vocab=read_size(raw, "vocab_size"),
        max_length=scaled_max_length(read_size(raw, "max_position_embeddings", default=2048), rope),
        rope=rope,
        norm_epsilon=float(raw.get("layer_norm_eps", 1e-5)),
        tied=bool(raw.get("tie_word_embeddings")),
    )


GPT_NEOX = Family(
    "gpt_neox",
    _parse_config,
    _build,
    NeoXSettings,
    prefix_aliases=(("lm_head.", "embed_out."),),
    ignored_labels=r".*\.attention\.(masked_)?bias",  # The causal mask.
    loses_precision_in_bfloat16=True,
)
