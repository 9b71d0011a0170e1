"""OPT: learned positions in place of RoPE. The 350M size, whose layers differ, is refused."""

from functools import partial
from typing import Any

from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_activation, read_size
from jetllama.models.decoder import Decoder
from jetllama.models.families.gpt_neox import NeoXLayer
from jetllama.models.layers import Head, UngatedFeedForward
from jetllama.models.rope import NO_ROPE
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights

_UNUSED_POSITIONS = 2  # Rows at the start of the position table that OPT never reads.


class OptSettings(Settings):
    activation: str = "relu"
    enable_bias: bool = True


def _build_layer(config: ModelConfig, weights: Weights) -> NeoXLayer:
    settings: OptSettings = config.settings
    linear = partial(weights.linear, bias=settings.enable_bias)
    return NeoXLayer(
        weights.layer_norm("attention_norm", "self_attn_layer_norm", config.norm_epsilon),
        Attention(
            qkv=linear(
                Projection("query", "self_attn.q_proj", Axis.HEADS),
                Projection("key", "self_attn.k_proj", Axis.KV_HEADS),
                Projection("value", "self_attn.v_proj", Axis.KV_HEADS),
            ),
            output=linear(
                Projection("output", "self_attn.out_proj", Axis.EMBED), inputs=Axis.HEADS
            ),
        ),
        weights.layer_norm("mlp_norm", "final_layer_norm", config.norm_epsilon),
        UngatedFeedForward(
            linear(Projection("up", "fc1", Axis.MLP)),
            linear(Projection("down", "fc2", Axis.EMBED), inputs=Axis.MLP),
            settings.activation,
        ),
        parallel=False,
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    embedding = weights.embedding("embedding", "model.decoder.embed_tokens")
    used = View(_UNUSED_POSITIONS + config.max_length, first=_UNUSED_POSITIONS)
    positions = weights.table(
        Projection("positions", "model.decoder.embed_positions", Axis.POSITIONS, used)
    )
    projection = weights.head_projection("lm_head", embedding, tied=config.tied)
    norm = weights.layer_norm("final_norm", "model.decoder.final_layer_norm", config.norm_epsilon)
    layers = tuple(
        _build_layer(config, weights.for_layer(index, "model.decoder.layers"))
        for index in range(config.layers)
    )
    head = Head(norm, projection)
    return Decoder(embedding, layers, head, config.rope, config.head_dim, positions=positions)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    embed = read_size(raw, "hidden_size")
    heads = read_size(raw, "num_attention_heads")
    check_supported(
        raw,
        word_embed_proj_dim=embed,
        do_layer_norm_before=True,
        _remove_final_layer_norm=False,
        layer_norm_elementwise_affine=True,
    )
    activation = parse_activation(raw, "activation_function", default="relu")
    return ModelConfig(
        family=OPT,
        settings=OptSettings.from_config(raw, activation=activation),
        layers=read_size(raw, "num_hidden_layers"),
        embed=embed,
        mlp=read_size(raw, "ffn_dim"),
        heads=heads,
        kv_heads=heads,
        head_dim=embed // heads,
        vocab=read_size(raw, "vocab_size"),
        max_length=read_size(raw, "max_position_embeddings", default=2048),
        rope=NO_ROPE,
        tied=bool(raw.get("tie_word_embeddings", True)),
    )


OPT = Family(
    "opt", _parse_config, _build, OptSettings, prefix_aliases=(("decoder.", "model.decoder."),)
)
