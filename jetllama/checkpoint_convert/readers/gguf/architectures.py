"""GGUF's architectures: the family of each, and what sets its files apart.

A file omits some settings, which llama.cpp fixes at those of the published models. So do we.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jetllama.checkpoint_convert.readers.gguf.config import (
    ROPE_DIVISORS,
    Json,
    common_keys,
    layer_types,
    rotary_share,
)
from jetllama.checkpoint_convert.readers.gguf.metadata import Metadata
from jetllama.errors import ConfigError

_MAVERICK_EXPERTS = 128
_STILL = 1e20  # Gemma 4's files stop a pair of channels from turning with a divisor above this.


def _no_extra_keys(config: Json, metadata: Metadata) -> Json:
    return {}


def _gemma_keys(layers_of_27b: int) -> Callable[[Json, Metadata], Json]:
    """GGUF omits `query_pre_attn_scalar`. It is the head size, except in the 27B model."""

    def extra_keys(config: Json, metadata: Metadata) -> Json:
        by_width = config["hidden_size"] // config["num_attention_heads"]
        is_27b = metadata.layers == layers_of_27b
        return {"query_pre_attn_scalar": by_width if is_27b else config["head_dim"]}

    return extra_keys


def _gemma4_ropes(config: Json, metadata: Metadata) -> Json:
    """The file spells the global layers' proportional RoPE as divisors: ones, then huge numbers."""
    divisors = metadata.take_factors(ROPE_DIVISORS) or []
    turning = divisors.count(1)
    if 2 * len(divisors) != config["head_dim"] or min(divisors[turning:], default=_STILL) < _STILL:
        raise ConfigError(f"unsupported architecture: {ROPE_DIVISORS} is not Gemma 4's RoPE")
    size = metadata["attention.key_length_swa"]
    return {
        "sliding_attention": {
            "rope_theta": config.get("rope_local_base_freq", 1e4),
            "partial_rotary_factor": rotary_share(
                metadata.get("rope.dimension_count_swa", size), size
            ),
        },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": config["rope_theta"],
            "partial_rotary_factor": rotary_share(2 * turning, config["head_dim"]),
        },
    }


def _gemma4_keys(config: Json, metadata: Metadata) -> Json:
    """It takes sizes from one layer of each kind. The others' are checked by their tensors."""
    first_global = config["layer_types"].index("full_attention")
    first_local = config["layer_types"].index("sliding_attention")
    kv_heads = metadata.for_each_layer("attention.head_count_kv")
    widths = metadata.for_each_layer("feed_forward_length")
    has_keys, has_values = (f"blk.{first_global}.attn_{x}.weight" in metadata.tensors for x in "kv")
    global_heads = {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[first_global]}
    return {
        "head_dim": metadata["attention.key_length_swa"],
        "num_key_value_heads": kv_heads[first_local],
        "per_layer_config": {first_global: global_heads},
        "attention_k_eq_v": has_keys and not has_values,
        "num_kv_shared_layers": metadata.get("attention.shared_kv_layers"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata["embedding_length_per_layer_input"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in metadata.tensors,
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
        "rope_parameters": _gemma4_ropes(config, metadata),
        "rope_scaling": None,
    }


def _gpt2_keys(config: Json, metadata: Metadata) -> Json:
    return {"n_inner": config["intermediate_size"], "layer_norm_epsilon": config["layer_norm_eps"]}


def _gpt_oss_keys(config: Json, metadata: Metadata) -> Json:
    """Older files do not say that its YaRN ramp is not truncated."""
    return {
        "intermediate_size": config["moe_intermediate_size"],
        "rope_scaling": {"truncate": False} | config["rope_scaling"],
    }


def _granite_keys(config: Json, metadata: Metadata) -> Json:
    if metadata.get("rope.scaling.finetuned") is False:
        raise ConfigError("this Granite has no RoPE, which cannot be read from GGUF")
    return {"attention_multiplier": config.get("attention_multiplier", config["head_dim"] ** -0.5)}


def _llama4_keys(config: Json, metadata: Metadata) -> Json:
    """Only Maverick has no QK norm. A window of 0 marks a model with no chunks."""
    layers = range(metadata.layers)
    keys = {
        "intermediate_size": config["moe_intermediate_size"],
        "intermediate_size_mlp": config["intermediate_size"],
        "moe_layers": [n for n in layers if f"blk.{n}.ffn_gate_inp.weight" in metadata.tensors],
        "use_qk_norm": config.get("num_local_experts") != _MAVERICK_EXPERTS,
        "layer_types": None,
    }
    if metadata.get("attention.sliding_window") == 0:
        keys["layer_types"] = ["full_attention" for _ in layers]
        keys["no_rope_layers"] = config.get("no_rope_layers", [True for _ in layers])
    return keys


def _mistral3_keys(config: Json, metadata: Metadata) -> Json:
    """It is Ministral 3 if it scales its queries by their position."""
    if not (scale := metadata.get("attention.temperature_scale")):
        return {}
    period = {"original_max_position_embeddings": config["max_position_embeddings"]}
    scaling = period | config["rope_scaling"] | {"llama_4_scaling_beta": scale}
    return {"model_type": "ministral3", "rope_scaling": scaling}


def _olmo_keys(config: Json, metadata: Metadata) -> Json:
    """It is OLMo 3 if it has a window."""
    if not config["sliding_window"]:
        return {}
    local = {"rope_theta": config.get("rope_local_base_freq", config["rope_theta"])}
    return {"model_type": "olmo3", "rope_parameters": {"sliding_attention": local}}


def _qwen3_moe_keys(config: Json, metadata: Metadata) -> Json:
    return {"norm_topk_prob": True}


def _qwen35_keys(config: Json, metadata: Metadata) -> Json:
    """GGUF describes the delta rule's layers in the keys that it has for Mamba's."""
    value_heads = metadata.for_all_layers("ssm.time_step_rank")
    keys = {
        "linear_num_key_heads": metadata.for_all_layers("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.for_all_layers("ssm.state_size"),
        "linear_value_head_dim": metadata.for_all_layers("ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": metadata.for_all_layers("ssm.conv_kernel"),
        "full_attention_interval": metadata.get("full_attention_interval"),
        "num_experts": config.get("num_local_experts"),
    }
    if metadata.get("attention.recurrent_layers") is not None:
        recurrent = metadata.for_each_layer("attention.recurrent_layers")
        keys["layer_types"] = layer_types("linear_attention", recurrent)
    return keys


class Architecture(NamedTuple):
    family: str
    extra_keys: Callable[[Json, Metadata], Json] = _no_extra_keys  # Its own keys of config.json.
    with_experts: str | None = None  # The family, if the file has experts.
    per_layer: tuple[str, ...] = ()  # GGUF's keys that `extra_keys` reads for each layer.
    interleaved: bool = False  # Whether the converter put RoPE's pairs of channels side by side.
    gains_include_one: bool = False  # Whether the converter added 1 to the norms' gains.
    labels: Mapping[str, str] = {}  # The tensors that it names otherwise than most do.


_NORM_AFTER_ATTENTION = {"mlp_norm": "post_attention_norm"}
_GRANITE = Architecture("granite", _granite_keys, with_experts="granitemoe", interleaved=True)
_QWEN35 = Architecture(
    "qwen3_5_text",
    _qwen35_keys,
    with_experts="qwen3_5_moe_text",
    gains_include_one=True,
    labels=_NORM_AFTER_ATTENTION,
)
ARCHITECTURES = {
    "llama": Architecture("llama", with_experts="mixtral", interleaved=True),
    "llama4": Architecture("llama4_text", _llama4_keys, with_experts="llama4_text"),
    "mistral3": Architecture("mistral", _mistral3_keys, interleaved=True),
    "smollm3": Architecture("smollm3", interleaved=True),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe_keys, with_experts="qwen3_moe"),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "gemma": Architecture("gemma", gains_include_one=True),
    "gemma2": Architecture("gemma2", _gemma_keys(layers_of_27b=46), gains_include_one=True),
    "gemma3": Architecture("gemma3_text", _gemma_keys(layers_of_27b=62), gains_include_one=True),
    "gemma4": Architecture(
        "gemma4_text",
        _gemma4_keys,
        with_experts="gemma4_text",
        per_layer=("feed_forward_length", "attention.head_count_kv"),
    ),
    "gpt-oss": Architecture(
        "gpt_oss", _gpt_oss_keys, with_experts="gpt_oss", labels=_NORM_AFTER_ATTENTION
    ),
    "phi3": Architecture("phi3"),
    "olmo2": Architecture("olmo2", _olmo_keys),
    "gpt2": Architecture("gpt2", _gpt2_keys),
    "gptneox": Architecture("gpt_neox"),
}


def to_hf_config(metadata: Metadata) -> tuple[Architecture, Json]:
    """The file's architecture, and the config.json that the same model would have."""
    metadata.check_is_language_model()
    name = metadata.architecture
    if name not in ARCHITECTURES:
        raise ConfigError(
            f"unsupported architecture: {name:.60} in GGUF; "
            f"jetllama reads {', '.join(ARCHITECTURES)}"
        )
    architecture = ARCHITECTURES[name]
    metadata.check_sizes()
    config = common_keys(metadata, architecture.per_layer)
    family = architecture.with_experts if config.get("num_local_experts") else architecture.family
    if family is None:
        raise ConfigError(f"unsupported architecture: {name} with experts in GGUF")
    return architecture, config | {"model_type": family} | architecture.extra_keys(config, metadata)
