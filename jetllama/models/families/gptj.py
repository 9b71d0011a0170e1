"""GPT-J: attention and the MLP in parallel after one norm, and interleaved RoPE."""

from typing import Any

import jax
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_activation, read_size
from jetllama.models.decoder import Decoder
from jetllama.models.layers import Head, LayerNorm, UngatedFeedForward
from jetllama.models.rope import Rope, rope_channel_order
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights


class GptJSettings(Settings):
    activation: str = "gelu_tanh"


class GptJLayer(struct.PyTreeNode):
    norm: LayerNorm
    attention: Attention
    mlp: UngatedFeedForward

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        normed = self.norm(ops, x)
        attended, pages = self.attention(ops, normed, rotation, pages, batch)
        return x + attended + self.mlp(ops, normed, batch.live), pages


def _build_layer(config: ModelConfig, weights: Weights) -> GptJLayer:
    order = rope_channel_order(config.head_dim, config.rope.turned or 0, interleaved=True)
    paired = View(config.embed, order=order, stride=config.head_dim)
    return GptJLayer(
        weights.layer_norm("attention_norm", "ln_1", config.norm_epsilon),
        Attention(
            qkv=weights.linear(
                Projection("query", "attn.q_proj", Axis.HEADS, paired),
                Projection("key", "attn.k_proj", Axis.KV_HEADS, paired),
                Projection("value", "attn.v_proj", Axis.KV_HEADS),
            ),
            output=weights.linear(
                Projection("output", "attn.out_proj", Axis.EMBED), inputs=Axis.HEADS
            ),
        ),
        UngatedFeedForward(
            weights.linear(Projection("up", "mlp.fc_in", Axis.MLP), bias=True),
            weights.linear(
                Projection("down", "mlp.fc_out", Axis.EMBED), inputs=Axis.MLP, bias=True
            ),
            config.settings.activation,
        ),
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    embedding = weights.embedding("embedding", "transformer.wte")
    head = Head(
        weights.layer_norm("final_norm", "transformer.ln_f", config.norm_epsilon),
        weights.linear(Projection("head", "lm_head", Axis.VOCAB), bias=True),
    )
    layers = tuple(
        _build_layer(config, weights.for_layer(index, "transformer.h"))
        for index in range(config.layers)
    )
    return Decoder(embedding, layers, head, config.rope, config.head_dim)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    check_supported(raw, tie_word_embeddings=False)
    embed = read_size(raw, "n_embd")
    heads = read_size(raw, "n_head")
    return ModelConfig(
        family=GPTJ,
        settings=GptJSettings(activation=parse_activation(raw, "activation_function", "gelu_new")),
        layers=read_size(raw, "n_layer"),
        embed=embed,
        mlp=read_size(raw, "n_inner", default=4 * embed),
        heads=heads,
        kv_heads=heads,
        head_dim=embed // heads,
        vocab=read_size(raw, "vocab_size"),
        max_length=read_size(raw, "n_positions", default=2048),
        rope=Rope(turned=read_size(raw, "rotary_dim", default=64)),
        norm_epsilon=float(raw.get("layer_norm_epsilon", 1e-5)),
    )


GPTJ = Family(
    "gptj",
    _parse_config,
    _build,
    GptJSettings,
    ignored_labels=r".*\.attn\.(masked_)?bias",  # The causal mask.
)
