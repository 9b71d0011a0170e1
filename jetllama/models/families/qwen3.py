"""Qwen3: Llama, with a norm on each query and key (QK norm). It comes dense, or with experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from jetllama.models.config import Experts, Family, ModelConfig, Settings
from jetllama.models.config_json import check_supported, read_size
from jetllama.models.decoder import Layer
from jetllama.models.experts import MixtureOfExperts, Routing
from jetllama.models.families import llama, qwen2
from jetllama.models.layers import Mlp
from jetllama.models.tensors import Axis
from jetllama.models.weights import Projection, Weights


class Qwen3Settings(Settings):
    attention_bias: bool = False
    norm_topk_prob: bool = False
    layers_with_experts: tuple[int, ...] = ()


def _build_experts(experts: Experts, weights: Weights, renormalized: bool) -> MixtureOfExperts:
    def projection(expert: int, name: str, outputs: Axis) -> Projection:
        return Projection(f"{name}_{expert}", f"mlp.experts.{expert}.{name}_proj", outputs)

    indices = range(experts.count)
    return MixtureOfExperts(
        router=weights.linear(Projection("router", "mlp.gate", Axis.EXPERTS)),
        gate_and_up=weights.experts(
            [
                [projection(n, "gate", Axis.EXPERT_MLP), projection(n, "up", Axis.EXPERT_MLP)]
                for n in indices
            ]
        ),
        down=weights.experts(
            [[projection(n, "down", Axis.EMBED)] for n in indices], inputs=Axis.EXPERT_MLP
        ),
        chosen=experts.chosen,
        routing=Routing.SOFTMAX_OF_CHOSEN if renormalized else Routing.SOFTMAX_OF_ALL,
    )


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    settings: Qwen3Settings = config.settings
    bias = settings.attention_bias
    norm = partial(weights.rms_norm, epsilon=config.norm_epsilon, over=Axis.HEAD_DIM)
    attention = llama.build_attention(weights, bias=bias, output_bias=bias).replace(
        qk_norms=(norm("query_norm", "self_attn.q_norm"), norm("key_norm", "self_attn.k_norm")),
        window=config.window(index),
    )
    mlp: Mlp
    if config.experts and index in settings.layers_with_experts:
        mlp = _build_experts(config.experts, weights, settings.norm_topk_prob)
    else:
        mlp = llama.build_mlp(weights)
    return llama.build_layer(config, weights, attention, mlp)


def _parse_dense(raw: dict[str, Any]) -> ModelConfig:
    raw = qwen2.DEFAULTS | {"head_dim": 128} | raw
    check_supported(raw, hidden_act="silu", dual_chunk_attention_config=None)
    return qwen2.with_windows(llama.parse_shape(raw, QWEN3, Qwen3Settings.from_config(raw)), raw)


def _parse_mixture(raw: dict[str, Any]) -> ModelConfig:
    raw = qwen2.DEFAULTS | {"num_key_value_heads": 4} | raw
    check_supported(raw, hidden_act="silu", dual_chunk_attention_config=None)
    every = read_size(raw, "decoder_sparse_step", default=1)
    with_experts = tuple(
        index
        for index in range(every - 1, read_size(raw, "num_hidden_layers"), every)
        if index not in (raw.get("mlp_only_layers") or ())
    )
    experts = Experts(
        count=read_size(raw, "num_experts" if "num_experts" in raw else "num_local_experts"),
        chosen=read_size(raw, "num_experts_per_tok", default=8),
        mlp=read_size(raw, "moe_intermediate_size"),
    )
    settings = Qwen3Settings.from_config(raw, layers_with_experts=with_experts)
    config = replace(llama.parse_shape(raw, QWEN3_MOE, settings), experts=experts)
    return qwen2.with_windows(config, raw | {"max_window_layers": 0})


_build = partial(llama.build_decoder, layer=_layer)
QWEN3 = Family("qwen3", _parse_dense, _build, Qwen3Settings)
QWEN3_MOE = Family("qwen3_moe", _parse_mixture, _build, Qwen3Settings)
