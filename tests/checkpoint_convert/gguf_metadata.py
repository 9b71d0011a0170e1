"""The metadata that llama.cpp's converter writes for a config.json, and its tensors for RoPE."""

import json
import math

import numpy as np
from gguf import GGUFValueType

KEYS = {  # Those of config.json that are only renamed.
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "use_parallel_residual": "use_parallel_residual",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
SCALING_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "truncate": "yarn_truncate",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "mscale_all_dim": "yarn_log_multiplier",
}
GPT2_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
}
WITH_A_WINDOW = ("gemma2", "gemma3", "gemma4", "gpt-oss", "olmo2", "phi3")
TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


def read_config(folder):
    """The text model's config, under the keys that most families use."""
    config = json.loads((folder / "config.json").read_text())
    config |= config.get("text_config", {})
    return {GPT2_NAMES.get(key, key): value for key, value in config.items()}


def _layers_with(config, kind):
    return [each == f"{kind}_attention" for each in config["layer_types"]]


def _rope(config):
    rope, entries = config.get("rope_parameters"), {}
    if rope is None:
        return entries
    if "full_attention" in rope:
        entries["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    entries["rope.freq_base"] = rope["rope_theta"]
    entries["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
    entries["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    entries["attention.rope_pattern"] = [bool(x) for x in config.get("no_rope_layers", ())] or None
    if rope["rope_type"] in ("linear", "yarn"):
        entries |= {f"rope.scaling.{name}": rope.get(key) for key, name in SCALING_KEYS.items()}
    return entries


def _gemma4(config, writer):
    sliding = _layers_with(config, "sliding")
    heads = config | next(iter(config["per_layer_config"].values()))
    size, rope = heads["head_dim"], config["rope_parameters"]["full_attention"]
    is_still = np.arange(size // 2) >= int(size * rope["partial_rotary_factor"] / 2)
    writer.add_tensor("rope_freqs.weight", np.where(is_still, 1e30, 1).astype(np.float32))
    entries = {
        "attention.sliding_window_pattern": sliding,
        "attention.key_length": size,
        "attention.key_length_swa": config["head_dim"],
        "rope.dimension_count": size,
        "rope.dimension_count_swa": config["head_dim"],
    }
    if heads["num_key_value_heads"] != config["num_key_value_heads"]:
        each = [(config if is_local else heads)["num_key_value_heads"] for is_local in sliding]
        entries["attention.head_count_kv"] = each
    if config["use_double_wide_mlp"]:
        width, sharing = config["intermediate_size"], config["num_kv_shared_layers"]
        entries["feed_forward_length"] = [width] * (len(sliding) - sharing) + [2 * width] * sharing
    return entries


def _gpt2(config, writer):
    return {"feed_forward_length": 4 * config["hidden_size"]}


def _gpt_oss(config, writer):
    return {"expert_feed_forward_length": config["intermediate_size"]}


def _llama4(config, writer):
    return {
        "feed_forward_length": config["intermediate_size_mlp"],
        "expert_feed_forward_length": config["intermediate_size"],
        "interleave_moe_layer_step": config["interleave_moe_layer_step"],
    }


def _olmo(config, writer):
    if "sliding_window" not in config:
        return {}
    return {"attention.sliding_window_pattern": _layers_with(config, "sliding")}


def _phi3(config, writer):
    rope, original = config["rope_parameters"], config["original_max_position_embeddings"]
    for length in ("long", "short"):
        writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))
    growth = config["max_position_embeddings"] / original
    return {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": math.sqrt(1 + math.log(growth, original)),
    }


def _qwen35(config, writer):
    return {
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "attention.recurrent_layers": _layers_with(config, "linear"),
        "full_attention_interval": 4,
    }


OWN_ENTRIES = {
    "gemma4": _gemma4,
    "gpt2": _gpt2,
    "gpt-oss": _gpt_oss,
    "llama4": _llama4,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}


def add(writer, config):
    entries = {name: config[key] for key, name in KEYS.items() if config.get(key) is not None}
    entries |= _rope(config)
    if writer.arch in WITH_A_WINDOW:
        entries["attention.sliding_window"] = config.get("sliding_window")
    if writer.arch in OWN_ENTRIES:
        entries |= OWN_ENTRIES[writer.arch](config, writer)
    for key, value in entries.items():
        if value is not None:
            writer.add_key_value(f"{writer.arch}.{key}", value, TYPES[type(value)])
