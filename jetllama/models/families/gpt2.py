"""GPT-2: learned positions, and matrices that its files hold as [in, out]."""

from typing import Any

from jetllama.models.attention import Attention
from jetllama.models.config import Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_activation, read_size
from jetllama.models.decoder import Decoder
from jetllama.models.families.gpt_neox import NeoXLayer
from jetllama.models.layers import Head, Linear, UngatedFeedForward
from jetllama.models.rope import NO_ROPE
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights

# `transformers` takes either name for each of these sizes.
_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


class Gpt2Settings(Settings):
    activation: str = "gelu_tanh"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False


def _build_layer(config: ModelConfig, weights: Weights, index: int) -> NeoXLayer:
    settings: Gpt2Settings = config.settings

    def fused(name: str, outputs: Axis, part: int) -> Projection:
        view = View(3 * config.embed, first=part * config.embed, transposed=True)
        return Projection(name, "attn.c_attn", outputs, view)

    def linear(name: str, label: str, outputs: Axis, inputs: Axis) -> Linear:
        view = View(config.size(outputs), transposed=True)
        return weights.linear(Projection(name, label, outputs, view), inputs=inputs, bias=True)

    query_scale = 1.0 if settings.scale_attn_weights else config.head_dim**0.5
    if settings.scale_attn_by_inverse_layer_idx:
        query_scale /= index + 1
    qkv = (
        fused("query", Axis.HEADS, 0),
        fused("key", Axis.KV_HEADS, 1),
        fused("value", Axis.KV_HEADS, 2),
    )
    return NeoXLayer(
        weights.layer_norm("attention_norm", "ln_1", config.norm_epsilon),
        Attention(
            qkv=weights.linear(*qkv, bias=True),
            output=linear("output", "attn.c_proj", Axis.EMBED, inputs=Axis.HEADS),
            query_scale=query_scale,
        ),
        weights.layer_norm("mlp_norm", "ln_2", config.norm_epsilon),
        UngatedFeedForward(
            linear("up", "mlp.c_fc", Axis.MLP, inputs=Axis.EMBED),
            linear("down", "mlp.c_proj", Axis.EMBED, inputs=Axis.MLP),
            settings.activation,
        ),
        parallel=False,
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    embedding = weights.embedding("embedding", "transformer.wte")
    positions = weights.table(Projection("positions", "transformer.wpe", Axis.POSITIONS))
    projection = weights.head_projection("lm_head", embedding, tied=config.tied)
    head = Head(
        weights.layer_norm("final_norm", "transformer.ln_f", config.norm_epsilon), projection
    )
    layers = tuple(
        _build_layer(config, weights.for_layer(index, "transformer.h"), index)
        for index in range(config.layers)
    )
    return Decoder(embedding, layers, head, config.rope, config.head_dim, positions=positions)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = raw | {name: raw[other] for other, name in _OTHER_NAMES.items() if other in raw}
    check_supported(raw, add_cross_attention=False)
    embed, heads = read_size(raw, "n_embd"), read_size(raw, "n_head")
    activation = parse_activation(raw, "activation_function", default="gelu_new")
    return ModelConfig(
        family=GPT2,
        settings=Gpt2Settings.from_config(raw, activation=activation),
        layers=read_size(raw, "n_layer"),
        embed=embed,
        mlp=read_size(raw, "n_inner", default=4 * embed),
        heads=heads,
        kv_heads=heads,
        head_dim=embed // heads,
        vocab=read_size(raw, "vocab_size"),
        max_length=read_size(raw, "n_positions", default=1024),
        rope=NO_ROPE,
        norm_epsilon=float(raw.get("layer_norm_epsilon", 1e-5)),
        tied=bool(raw.get("tie_word_embeddings", True)),
    )


GPT2 = Family(
    "gpt2",
    _parse_config,
    _build,
    Gpt2Settings,
    prefix_aliases=tuple((each, f"transformer.{each}") for each in ("h.", "wte.", "wpe.", "ln_f.")),
    ignored_labels=r".*\.attn\.(masked_)?bias",  # The causal mask.
)
