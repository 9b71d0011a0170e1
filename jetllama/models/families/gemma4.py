"""Gemma 4's text model: Gemma 3, with wider heads in the layers that see the whole sequence.

The small sizes give each layer an embedding of its own, and their last layers attend to earlier
layers' keys and values. One size has experts beside each MLP. Vision and audio towers are ignored.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import pydantic
from flax import struct

from jetllama.errors import ConfigError
from jetllama.kernels.activations import ACTIVATIONS, materialize
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.attention import Attention, HeadShape
from jetllama.models.config import Experts, Family, ModelConfig
from jetllama.models.config_json import (
    all_but_every,
    check_supported,
    layers_of_type,
    parse_activation,
    parse_rope,
    read_size,
    text_config,
)
from jetllama.models.decoder import Decoder, Layer, PerLayerInputs
from jetllama.models.experts import MixtureOfExperts
from jetllama.models.families import gemma, llama
from jetllama.models.layers import FeedForward, Linear, RMSNorm, scaled
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis, SizedAxis
from jetllama.models.weights import Projection, Weights

_DEFAULTS = gemma.DEFAULTS | {"num_key_value_heads": 4, "max_position_embeddings": 131072}
_DEFAULT_ROPES: dict[str, Any] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class Gemma4Settings(gemma.GemmaSettings):
    global_heads: HeadShape  # Of the layers with no window.
    global_rope: Rope
    # Each layer from this one on shares the cache of the last layer of its kind before this one.
    first_sharing_layer: int
    hidden_size_per_layer_input: pydantic.NonNegativeInt = 256
    # Whether layers with no window make keys and values by one matrix.
    attention_k_eq_v: bool = False
    use_double_wide_mlp: bool = False  # In the layers that share a cache.
    final_logit_softcapping: pydantic.PositiveFloat | None = None

    def unused_labels(self) -> str | None:
        """Files may have key and value weights for the layers that share another's."""
        owning = "|".join(map(str, range(self.first_sharing_layer)))
        return rf".*\.layers\.(?!({owning})\.)\d+\.self_attn\.[kv]_(proj|norm)\..*"


class MlpBesideExperts(struct.PyTreeNode):
    """Each has its own norms. The router has a third, of the same input."""

    mlp_norm: RMSNorm
    mlp: FeedForward
    after_mlp_norm: RMSNorm
    router_norm: RMSNorm
    experts_norm: RMSNorm
    experts: MixtureOfExperts
    after_experts_norm: RMSNorm

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        dense = self.mlp(ops, self.mlp_norm(ops, x), live)
        router_input = scaled(self.router_norm(ops, x), x.shape[1] ** -0.5)
        routed = self.experts(ops, self.experts_norm(ops, x), live, router_input)
        return self.after_mlp_norm(ops, dense) + self.after_experts_norm(ops, routed)


class NormedMlp(struct.PyTreeNode):
    norm: RMSNorm
    mlp: FeedForward

    def __call__(self, ops: Backend, x: jax.Array, live: jax.Array) -> jax.Array:
        return self.mlp(ops, self.norm(ops, x), live)


class OwnInputBlock(struct.PyTreeNode):
    """A small MLP, whose gate comes from the hidden state and whose values are the layer's own input."""

    gate: Linear
    down: Linear
    norm: RMSNorm
    activation: str = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, x: jax.Array, own_input: jax.Array) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate(ops, x).astype("float32"))
        return self.norm(ops, self.down(ops, materialize(gate * own_input, x)))


class Gemma4Layer(struct.PyTreeNode):
    attention_norm: RMSNorm
    attention: Attention
    after_attention_norm: RMSNorm
    mlp: NormedMlp | MlpBesideExperts
    after_mlp_norm: RMSNorm
    own_input_block: OwnInputBlock | None
    scale: jax.Array  # [1]
    own_input: jax.Array | None = None  # See `PerLayerInputs`.

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += self.after_attention_norm(ops, attended)
        x += self.after_mlp_norm(ops, self.mlp(ops, x, batch.live))
        if self.own_input_block is not None and self.own_input is not None:
            x += self.own_input_block(ops, x, self.own_input)
        return (x * self.scale).astype(x.dtype), pages


def _build_attention(config: ModelConfig, weights: Weights, index: int) -> Attention:
    settings: Gemma4Settings = config.settings
    window, bias = config.window(index), settings.attention_bias
    shape = HeadShape(config.kv_heads, config.head_dim) if window else settings.global_heads
    heads = SizedAxis(config.heads, shape.head_dim, is_split=True)
    kv_heads = SizedAxis(*shape, is_split=True, repeats=True)
    norm = partial(weights.rms_norm, epsilon=config.norm_epsilon, over=SizedAxis(shape.head_dim))

    projections = [Projection("query", "self_attn.q_proj", heads)]
    key_norm = value_norm = shares = None
    if index < settings.first_sharing_layer:
        values = "k_proj" if settings.attention_k_eq_v and not window else "v_proj"
        projections.append(Projection("key", "self_attn.k_proj", kv_heads))
        projections.append(Projection("value", f"self_attn.{values}", kv_heads))
        key_norm, value_norm = (
            norm("key_norm", "self_attn.k_norm"),
            RMSNorm(None, config.norm_epsilon),
        )
    else:
        shares = max(n for n in range(settings.first_sharing_layer) if config.window(n) == window)
    return Attention(
        qkv=weights.linear(*projections, bias=bias),
        output=weights.linear(
            Projection("output", "self_attn.o_proj", Axis.EMBED), inputs=heads, bias=bias
        ),
        qk_norms=(norm("query_norm", "self_attn.q_norm"), key_norm),
        value_norm=value_norm,
        query_scale=shape.head_dim**0.5,  # Its scores are not scaled at all.
        window=window,
        shape=shape,
        shares=shares,
    )


def _build_mlp(config: ModelConfig, weights: Weights, index: int) -> NormedMlp | MlpBesideExperts:
    settings: Gemma4Settings = config.settings
    norm = partial(weights.rms_norm, epsilon=config.norm_epsilon)
    is_wide = settings.use_double_wide_mlp and index >= settings.first_sharing_layer
    hidden = SizedAxis(config.mlp * (2 if is_wide else 1), is_split=True)
    mlp_norm = norm("mlp_norm", "pre_feedforward_layernorm")
    mlp = llama.build_mlp(weights, hidden=hidden).replace(activation=settings.activation)
    if config.experts is None:
        return NormedMlp(mlp_norm, mlp)
    router = weights.linear(Projection("router", "router.proj", Axis.EXPERTS))
    router_gain = weights.parameter(Projection("router_norm", "router.scale", Axis.EMBED))
    scales = weights.parameter(Projection("expert_scales", "router.per_expert_scale", Axis.EXPERTS))
    experts = llama.build_stacked_experts(config, weights, router, "experts")
    return MlpBesideExperts(
        mlp_norm,
        mlp,
        norm("after_dense_norm", "post_feedforward_layernorm_1"),
        RMSNorm(router_gain, config.norm_epsilon),
        norm("experts_norm", "pre_feedforward_layernorm_2"),
        experts.replace(activation=settings.activation, expert_scales=scales),
        norm("after_experts_norm", "post_feedforward_layernorm_2"),
    )


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    norm = partial(weights.rms_norm, epsilon=config.norm_epsilon)
    own_input_block = None
    if width := config.settings.hidden_size_per_layer_input:
        own_input_block = OwnInputBlock(
            weights.linear(Projection("own_input_gate", "per_layer_input_gate", SizedAxis(width))),
            weights.linear(
                Projection("own_input_down", "per_layer_projection", Axis.EMBED),
                inputs=SizedAxis(width),
            ),
            norm("own_input_norm", "post_per_layer_input_norm"),
            config.settings.activation,
        )
    return Gemma4Layer(
        norm("attention_norm", "input_layernorm"),
        _build_attention(config, weights, index),
        norm("after_attention_norm", "post_attention_layernorm"),
        _build_mlp(config, weights, index),
        norm("after_mlp_norm", "post_feedforward_layernorm"),
        own_input_block,
        weights.parameter(Projection("scale", "layer_scalar", SizedAxis(1))),
    )


def _build_per_layer_inputs(config: ModelConfig, weights: Weights, width: int) -> PerLayerInputs:
    each_layer = SizedAxis(config.layers, width)
    table = weights.embedding("per_layer_embedding", "model.embed_tokens_per_layer", each_layer)
    return PerLayerInputs(
        table.replace(scale=width**0.5),
        weights.linear(
            Projection("per_layer_projection", "model.per_layer_model_projection", each_layer)
        ),
        weights.rms_norm(
            "per_layer_norm",
            "model.per_layer_projection_norm",
            config.norm_epsilon,
            SizedAxis(width),
        ),
        width,
    )


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    settings: Gemma4Settings = config.settings
    decoder = llama.build_decoder(config, weights, _layer)
    width = settings.hidden_size_per_layer_input
    return decoder.replace(
        embedding=decoder.embedding.replace(scale=config.embed**0.5),
        head=decoder.head.replace(softcap=settings.final_logit_softcapping),
        layer_ropes=tuple(
            config.rope if config.window(n) else settings.global_rope for n in range(config.layers)
        ),
        per_layer_inputs=_build_per_layer_inputs(config, weights, width) if width else None,
    )


def _parse_global_heads(raw: dict[str, Any]) -> HeadShape:
    """Published configs have two keys for them. `transformers` saves an entry for each such layer."""
    usual = {"num_key_value_heads": raw["num_key_value_heads"], "head_dim": raw["head_dim"]}
    if "per_layer_config" in raw:
        first, *others = list((raw["per_layer_config"] or {}).values()) or [{}]
        if any(other != first for other in others) or first.keys() - usual.keys():
            raise ConfigError(
                "unsupported architecture: `per_layer_config` in config.json changes more than "
                "the heads of the layers with no window"
            )
    else:
        kv_heads = raw.get("num_global_key_value_heads") if raw.get("attention_k_eq_v") else None
        first = {"head_dim": raw.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    shape = HeadShape(*(read_size(first, key, default) for key, default in usual.items()))
    if read_size(raw, "num_attention_heads") % shape.kv_heads or shape.head_dim % 2:
        raise ConfigError(f"{shape.kv_heads} global KV heads of size {shape.head_dim} cannot work")
    return shape


def _parse_global_rope(raw: dict[str, Any], given: dict[str, Any], head_dim: int) -> Rope:
    """In "proportional" RoPE only the fastest channels turn, at the speeds that they would anyway."""
    if given.get("rope_type") != "proportional":
        return parse_rope(raw | {"rope_parameters": given})
    turned = 2 * int(given.get("partial_rotary_factor", 1) * head_dim // 2)
    theta = float(given["rope_theta"]) ** (turned / head_dim)
    return Rope(theta, "linear", factor=float(given.get("factor", 1)), turned=turned)


def _parse_text(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    if raw.get("use_bidirectional_attention") != "vision":  # That leaves text as it is.
        check_supported(raw, use_bidirectional_attention=False)
    layers = read_size(raw, "num_hidden_layers")
    sliding = [*layers_of_type(raw, "sliding_attention", all_but_every(6, layers))[:-1], False]
    first_sharing_layer = layers - int(raw.get("num_kv_shared_layers") or 0)
    if set(sliding[: max(first_sharing_layer, 0)]) != set(sliding):
        raise ConfigError("`num_kv_shared_layers` in config.json leaves a layer no cache to share")
    ropes = raw.get("rope_parameters") or _DEFAULT_ROPES
    heads = _parse_global_heads(raw)
    settings = Gemma4Settings.from_config(
        raw,
        activation=parse_activation(raw, "hidden_activation", default="gelu_pytorch_tanh"),
        global_heads=heads,
        global_rope=_parse_global_rope(raw, ropes["full_attention"], heads.head_dim),
        first_sharing_layer=first_sharing_layer,
    )
    config = llama.parse_shape(
        raw | {"rope_parameters": ropes.get("sliding_attention")}, GEMMA4_TEXT, settings
    )
    if settings.hidden_size_per_layer_input:
        check_supported(raw, vocab_size_per_layer_input=config.vocab)
    experts = None
    if raw.get("enable_moe_block"):
        sizes = ("num_experts", "top_k_experts", "moe_intermediate_size")
        experts = Experts(*(read_size(raw, key) for key in sizes))
    window = read_size(raw, "sliding_window", default=512)
    return replace(
        config, experts=experts, windows=tuple(window if each else None for each in sliding)
    )


def _parse_multimodal(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_text(text_config(raw)), family=GEMMA4)


_family = partial(
    Family,
    build=_build,
    settings_type=Gemma4Settings,
    prefix_aliases=llama.MULTIMODAL_ALIASES,
    ignored_labels=r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio)\..*",
    overflows_float16=True,
)
GEMMA4_TEXT = _family("gemma4_text", _parse_text)
GEMMA4 = _family("gemma4", _parse_multimodal)
