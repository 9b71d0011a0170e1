"""Granite: Llama, with multipliers on the embedding, the scores, each block and the logits.

It comes dense, or with experts. Granite 4.0 runs in the sizes that have attention in every layer.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import pydantic
from flax import struct

from jetllama.errors import ConfigError
from jetllama.kernels.backend import Backend
from jetllama.kernels.batch import Batch, Pages
from jetllama.models.config import Experts, Family, ModelConfig
from jetllama.models.config_json import check_supported, read_size
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.experts import MixtureOfExperts
from jetllama.models.families import llama
from jetllama.models.layers import Mlp, scaled
from jetllama.models.rope import NO_ROPE
from jetllama.models.tensors import Axis, View
from jetllama.models.weights import Projection, Weights


class GraniteSettings(llama.LlamaSettings):
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # Scales attention scores, in place of 1 / sqrt(D).
    residual_multiplier: float = 1.0
    logits_scaling: pydantic.PositiveFloat = 1.0  # The logits are divided by it.


class GraniteLayer(llama.LlamaLayer):
    multiplier: float = struct.field(pytree_node=False)

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]:
        attended, pages = self.attention(ops, self.attention_norm(ops, x), rotation, pages, batch)
        x += scaled(attended, self.multiplier)
        mlp_output = self.mlp(ops, self.mlp_norm(ops, x), batch.live)
        return x + scaled(mlp_output, self.multiplier), pages


def _plain_mlp(config: ModelConfig, weights: Weights) -> Mlp:
    return llama.build_mlp(weights, bias=config.settings.mlp_bias)


def _fused_mlp(config: ModelConfig, weights: Weights) -> Mlp:
    return llama.build_fused_mlp(
        config, weights, "shared_mlp.input_linear", "shared_mlp.output_linear"
    )


def _experts(config: ModelConfig, weights: Weights) -> Mlp:
    """Builds the experts. One tensor has all their gate and up projections, another all downs."""
    assert config.experts is not None
    count, width = config.experts.count, config.experts.mlp

    def half(expert: int, name: str, first: int) -> Projection:
        view = View(2 * width, first, expert=(expert, count))
        return Projection(
            f"{name}_{expert}", "block_sparse_moe.input_linear", Axis.EXPERT_MLP, view
        )

    def down(expert: int) -> Projection:
        view = View(config.embed, expert=(expert, count))
        return Projection(f"down_{expert}", "block_sparse_moe.output_linear", Axis.EMBED, view)

    return MixtureOfExperts(
        router=weights.linear(Projection("router", "block_sparse_moe.router.layer", Axis.EXPERTS)),
        gate_and_up=weights.experts(
            [[half(n, "gate", 0), half(n, "up", width)] for n in range(count)]
        ),
        down=weights.experts([[down(n)] for n in range(count)], inputs=Axis.EXPERT_MLP),
        chosen=config.experts.chosen,
    )


def _build(
    config: ModelConfig, weights: Weights, mlp: Callable[[ModelConfig, Weights], Mlp]
) -> Decoder:
    settings: GraniteSettings = config.settings
    bias = settings.attention_bias
    query_scale = settings.attention_multiplier * config.head_dim**0.5

    def layer(config: ModelConfig, weights: Weights, _: int) -> Layer:
        return GraniteLayer(
            weights.rms_norm("attention_norm", "input_layernorm", config.norm_epsilon),
            llama.build_attention(weights, bias=bias, output_bias=bias).replace(
                query_scale=query_scale
            ),
            weights.rms_norm("mlp_norm", "post_attention_layernorm", config.norm_epsilon),
            mlp(config, weights),
            settings.residual_multiplier,
        )

    decoder = llama.build_decoder(config, weights, layer)
    return decoder.replace(
        embedding=decoder.embedding.replace(scale=settings.embedding_multiplier),
        head=decoder.head.replace(scale=1 / settings.logits_scaling),
    )


def _parse(raw: dict[str, Any], family: Family) -> ModelConfig:
    check_supported(raw, hidden_act="silu")
    return llama.parse_shape(raw, family, GraniteSettings.from_config(raw))


def _parse_dense(raw: dict[str, Any]) -> ModelConfig:
    return _parse(raw, GRANITE)


def _parse_mixture(raw: dict[str, Any]) -> ModelConfig:
    config = _parse(raw, GRANITE_MOE)
    count = read_size(raw, "num_local_experts", default=8)
    chosen = read_size(raw, "num_experts_per_tok", default=2)
    return replace(config, experts=Experts(count, chosen, config.mlp))


def _parse_4_0(raw: dict[str, Any]) -> ModelConfig:
    if set(raw.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}:
        raise ConfigError(
            "unsupported architecture: `layer_types` in config.json has Mamba layers; jetllama runs "
            "the Granite 4.0 sizes without an H in their names"
        )
    check_supported({"num_local_experts": 8} | raw, num_local_experts=0)
    config = _parse(raw, GRANITE_4_0)
    return replace(
        config,
        mlp=read_size(raw, "shared_intermediate_size", default=1024),
        rope=config.rope if raw.get("position_embedding_type") == "rope" else NO_ROPE,
    )


GRANITE = Family("granite", _parse_dense, partial(_build, mlp=_plain_mlp), GraniteSettings)
GRANITE_MOE = Family("granitemoe", _parse_mixture, partial(_build, mlp=_experts), GraniteSettings)
GRANITE_4_0 = Family(
    "granitemoehybrid", _parse_4_0, partial(_build, mlp=_fused_mlp), GraniteSettings
)
