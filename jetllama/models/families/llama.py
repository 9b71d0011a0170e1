"""Llama 2 and Llama 3. Its relatives are built from the parts that are here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import struct

from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention, Mixer
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import (
    check_supported,
    parse_rope,
    read_size,
    rope_settings,
    scaled_max_length,
)
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.experts import MixtureOfExperts
from jetllama.models.layers import FeedForward, Head, Linear, Mlp, RMSNorm
from jetllama.models.tensors import AnyAxis, Axis, View
from jetllama.models.weights import Projection, Weights

# Where multimodal checkpoints keep their text model, in older and newer files.
MULTIMODAL_ALIASES = (("language_model.", ""), ("model.language_model.", "model."))


class LlamaSettings(Settings):
    attention_bias: bool = False
    mlp_bias: bool = False


class LlamaLayer(struct.PyTreeNode):
    attention_norm: RMSNorm
    attention: Mixer
    mlp_norm: RMSNorm
    mlp: Mlp

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += attended
        return x + self.mlp(ops, self.mlp_norm(ops, x), batch.live), pages


def reordered_heads(config: ModelConfig, order: tuple[int, ...]) -> tuple[View, View]:
    """Views of the queries and of the keys, with each head's channels in that order."""
    view = partial(View, order=order, stride=config.head_dim)
    return view(config.size(Axis.HEADS)), view(config.size(Axis.KV_HEADS))


def build_attention(
    weights: Weights, *, bias: bool, output_bias: bool, qk_views: tuple[View, View] | None = None
) -> Attention:
    query_view, key_view = qk_views or (None, None)
    return Attention(
        qkv=weights.linear(
            Projection("query", "self_attn.q_proj", Axis.HEADS, query_view),
            Projection("key", "self_attn.k_proj", Axis.KV_HEADS, key_view),
            Projection("value", "self_attn.v_proj", Axis.KV_HEADS),
            bias=bias,
        ),
        output=weights.linear(
            Projection("output", "self_attn.o_proj", Axis.EMBED),
            inputs=Axis.HEADS,
            bias=output_bias,
        ),
    )


def build_mlp(
    weights: Weights, *, bias: bool = False, label: str = "mlp", hidden: AnyAxis = Axis.MLP
) -> FeedForward:
    return FeedForward(
        gate_and_up=weights.linear(
            Projection("gate", f"{label}.gate_proj", hidden),
            Projection("up", f"{label}.up_proj", hidden),
            bias=bias,
        ),
        down=weights.linear(
            Projection("down", f"{label}.down_proj", Axis.EMBED), inputs=hidden, bias=bias
        ),
    )


def build_fused_mlp(config: ModelConfig, weights: Weights, fused: str, down: str) -> FeedForward:
    """Builds an MLP whose gate and up projections are the halves of the tensor labelled `fused`."""
    return FeedForward(
        gate_and_up=weights.linear(
            Projection("gate", fused, Axis.MLP, View(2 * config.mlp)),
            Projection("up", fused, Axis.MLP, View(2 * config.mlp, first=config.mlp)),
        ),
        down=weights.linear(Projection("down", down, Axis.EMBED), inputs=Axis.MLP),
    )


def build_stacked_experts(
    config: ModelConfig, weights: Weights, router: Linear, label: str, *, transposed: bool = False
) -> MixtureOfExperts:
    """Builds experts that a file stacks in two tensors, or else holds as an MLP for each."""
    assert config.experts is not None
    count, width = config.experts.count, config.experts.mlp
    halves = partial(View, 2 * width, transposed=transposed)
    gate = Projection("gate", f"{label}.gate_up_proj", Axis.EXPERT_MLP, halves(), suffix="")
    up = gate._replace(name="up", view=halves(first=width))
    whole = View(config.embed, transposed=transposed)
    down = Projection("down", f"{label}.down_proj", Axis.EMBED, whole, suffix="")

    def of_expert(index: int, *stacked: Projection) -> list[Projection]:
        return [
            each.of_expert(index, count)._replace(
                unstacked_label=f"{label}.{index}.{each.name}_proj.weight"
            )
            for each in stacked
        ]

    return MixtureOfExperts(
        router,
        gate_and_up=weights.experts([of_expert(n, gate, up) for n in range(count)]),
        down=weights.experts([of_expert(n, down) for n in range(count)], inputs=Axis.EXPERT_MLP),
        chosen=config.experts.chosen,
    )


def build_layer(config: ModelConfig, weights: Weights, attention: Mixer, mlp: Mlp) -> LlamaLayer:
    return LlamaLayer(
        weights.rms_norm("attention_norm", "input_layernorm", config.norm_epsilon),
        attention,
        weights.rms_norm("mlp_norm", "post_attention_layernorm", config.norm_epsilon),
        mlp,
    )


def build_decoder(
    config: ModelConfig, weights: Weights, layer: Callable[[ModelConfig, Weights, int], Layer]
) -> Decoder:
    """Builds Llama's embedding and head around layers that `layer` builds from their index."""
    embedding = weights.embedding("embedding", "model.embed_tokens")
    projection = weights.head_projection("lm_head", embedding, tied=config.tied)
    head = Head(weights.rms_norm("final_norm", "model.norm", config.norm_epsilon), projection)
    layers = tuple(
        layer(config, weights.for_layer(index, "model.layers"), index)
        for index in range(config.layers)
    )
    return Decoder(embedding, layers, head, config.rope, config.head_dim)


def llama_layer(config: ModelConfig, weights: Weights, index: int) -> LlamaLayer:
    settings: LlamaSettings = config.settings
    bias = settings.attention_bias
    attention = build_attention(weights, bias=bias, output_bias=bias)
    mlp = build_mlp(weights, bias=settings.mlp_bias)
    return build_layer(config, weights, attention.replace(window=config.window(index)), mlp)


def parse_shape(
    raw: dict[str, Any], family: Family, settings: Settings, *, partial_rope: bool = False
) -> ModelConfig:
    """Reads the keys of config.json that Llama's relatives share with it."""
    embed = read_size(raw, "hidden_size")
    heads = read_size(raw, "num_attention_heads")
    head_dim = read_size(raw, "head_dim", default=embed // heads)
    rope = parse_rope(raw)
    if not partial_rope:
        check_supported(rope_settings(raw), partial_rotary_factor=1)
    elif (share := rope_settings(raw).get("partial_rotary_factor", 1)) != 1:
        rope = replace(rope, turned=int(head_dim * share))
    return ModelConfig(
        family=family,
        settings=settings,
        layers=read_size(raw, "num_hidden_layers"),
        embed=embed,
        mlp=read_size(raw, "intermediate_size"),
        heads=heads,
        kv_heads=read_size(raw, "num_key_value_heads", default=heads),
        head_dim=head_dim,
        vocab=read_size(raw, "vocab_size"),
        max_length=scaled_max_length(read_size(raw, "max_position_embeddings", default=2048), rope),
        rope=rope,
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        tied=bool(raw.get("tie_word_embeddings")),
    )


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    check_supported(raw, hidden_act="silu")
    return parse_shape(raw, LLAMA, LlamaSettings.from_config(raw))


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    return build_decoder(config, weights, llama_layer)


LLAMA = Family("llama", _parse_config, _build, LlamaSettings)
