"""Mixtral: Mistral, with a mixture of experts for each MLP."""

from dataclasses import replace
from functools import partial
from typing import Any

from jetllama.models.config import Experts, Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, parse_windows, read_size
from jetllama.models.decoder import Layer
from jetllama.models.experts import MixtureOfExperts
from jetllama.models.families import llama
from jetllama.models.tensors import Axis
from jetllama.models.weights import Projection, Weights

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def _build_experts(experts: Experts, weights: Weights) -> MixtureOfExperts:
    def projection(expert: int, name: str, label: str, outputs: Axis) -> Projection:
        return Projection(f"{name}_{expert}", f"block_sparse_moe.experts.{expert}.{label}", outputs)

    indices = range(experts.count)
    return MixtureOfExperts(
        router=weights.linear(Projection("router", "block_sparse_moe.gate", Axis.EXPERTS)),
        gate_and_up=weights.experts(
            [
                [
                    projection(n, "gate", "w1", Axis.EXPERT_MLP),
                    projection(n, "up", "w3", Axis.EXPERT_MLP),
                ]
                for n in indices
            ]
        ),
        down=weights.experts(
            [[projection(n, "down", "w2", Axis.EMBED)] for n in indices], inputs=Axis.EXPERT_MLP
        ),
        chosen=experts.chosen,
    )


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    assert config.experts is not None
    attention = llama.build_attention(weights, bias=False, output_bias=False)
    attention = attention.replace(window=config.window(index))
    return llama.build_layer(config, weights, attention, _build_experts(config.experts, weights))


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, hidden_act="silu")
    config = llama.parse_shape(raw, MIXTRAL, Settings())
    experts = Experts(
        read_size(raw, "num_local_experts"), read_size(raw, "num_experts_per_tok"), config.mlp
    )
    return replace(config, experts=experts, windows=parse_windows(raw, [True] * config.layers))


MIXTRAL = Family("mixtral", _parse_config, partial(llama.build_decoder, layer=_layer))
