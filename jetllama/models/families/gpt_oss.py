"""gpt-oss: Llama, with attention sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace
from functools import partial
from typing import Any

import pydantic

from jetllama.models.config import Experts, Family, ModelConfig, Settings
from jetllama.models.config_json import all_but_every, parse_windows, read_size
from jetllama.models.decoder import Layer
from jetllama.models.experts import ClampedSwiglu, ExpertBiases, MixtureOfExperts
from jetllama.models.families import llama
from jetllama.models.tensors import Axis, SizedAxis, View
from jetllama.models.weights import Projection, Weights
from jetllama.quantization.schemes import MXFP4

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssSettings(Settings):
    attention_bias: bool = True
    swiglu_alpha: float = 1.702
    swiglu_limit: pydantic.PositiveFloat = 7.0


def _build_experts(config: ModelConfig, weights: Weights) -> MixtureOfExperts:
    """One tensor has every expert's gate and up channels, in turn. Another has every down."""
    assert config.experts is not None
    count, chosen, width = config.experts.count, config.experts.chosen, config.experts.mlp
    fused = partial(View, 2 * width, stride=2, transposed=True)
    gate = Projection(
        "gate", "mlp.experts.gate_up_proj", Axis.EXPERT_MLP, fused(first=0), suffix=""
    )
    up = gate._replace(name="up", view=fused(first=1))
    down = Projection(
        "down", "mlp.experts.down_proj", Axis.EMBED, View(config.embed, transposed=True), suffix=""
    )

    def bias(of: Projection) -> Projection:
        return of._replace(name=f"{of.name}_bias", label=f"{of.label}_bias")

    return MixtureOfExperts(
        router=weights.linear(Projection("router", "mlp.router", Axis.EXPERTS), bias=True),
        gate_and_up=weights.experts(
            [[gate.of_expert(n, count), up.of_expert(n, count)] for n in range(count)]
        ),
        down=weights.experts(
            [[down.of_expert(n, count)] for n in range(count)], inputs=Axis.EXPERT_MLP
        ),
        chosen=chosen,
        activation=ClampedSwiglu(config.settings.swiglu_alpha, config.settings.swiglu_limit),
        biases=ExpertBiases(
            weights.parameter(bias(gate), bias(up), columns=Axis.EXPERTS),
            weights.parameter(bias(down), columns=Axis.EXPERTS),
        ),
    )


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    bias = config.settings.attention_bias
    each_head = SizedAxis(config.heads, is_split=True)
    attention = llama.build_attention(weights, bias=bias, output_bias=bias).replace(
        sinks=weights.parameter(Projection("sinks", "self_attn.sinks", each_head)),
        window=config.window(index),
    )
    return llama.build_layer(config, weights, attention, _build_experts(config, weights))


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    if not (raw.get("rope_parameters") or raw.get("rope_scaling")):
        raw["rope_parameters"] = _DEFAULT_ROPE
    config = llama.parse_shape(raw, GPT_OSS, GptOssSettings.from_config(raw))
    count = read_size(raw, "num_local_experts", default=128)
    experts = Experts(count, read_size(raw, "num_experts_per_tok", default=4), config.mlp)
    return replace(
        config, experts=experts, windows=parse_windows(raw, all_but_every(2, config.layers))
    )


GPT_OSS = Family(
    "gpt_oss",
    _parse_config,
    partial(llama.build_decoder, layer=_layer),
    GptOssSettings,
    published_scheme=MXFP4,
    overflows_float16=True,
)
