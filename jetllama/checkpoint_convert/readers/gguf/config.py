"""Turns GGUF's metadata into the config.json that the same model would have."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jetllama.checkpoint_convert.readers.gguf.header import Header
from jetllama.errors import ConfigError, flag

Json = dict[str, Any]
_KEYS = {  # GGUF's keys without the architecture's prefix, and config.json's for each.
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "use_parallel_residual": "use_parallel_residual",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}


def _no_extra_keys(config: Json, metadata: Json) -> Json:
    return {}


def _gemma_keys(layers_of_27b: int) -> Callable[[Json, Json], Json]:
    """GGUF omits `query_pre_attn_scalar`. It is the head size, except in the 27B model."""

    def extra_keys(config: Json, metadata: Json) -> Json:
        by_width = config["hidden_size"] // config["num_attention_heads"]
        is_27b = config["num_hidden_layers"] == layers_of_27b
        window = config.get("sliding_window")
        return {
            "query_pre_attn_scalar": by_width if is_27b else config["head_dim"],
            "sliding_window": window,
        }

    return extra_keys


def _granite_keys(config: Json, metadata: Json) -> Json:
    if metadata.get("rope.scaling.finetuned") is False:
        raise ConfigError("this Granite has no RoPE, which cannot be read from GGUF")
    return {"attention_multiplier": config.get("attention_multiplier", config["head_dim"] ** -0.5)}


def _neox_keys(config: Json, metadata: Json) -> Json:
    rotary_dim = metadata["rope.dimension_count"] + 0.5  # The family rounds the product down.
    return {"partial_rotary_factor": rotary_dim / config["head_dim"], "attention_bias": True}


class Architecture(NamedTuple):
    family: str
    interleaved: bool = False  # Whether RoPE pairs a head's channel 2i with 2i + 1.
    gains_include_one: bool = False  # Whether the file's norm gains have Gemma's 1 already added.
    extra_keys: Callable[[Json, Json], Json] = _no_extra_keys  # Its own keys of config.json.


ARCHITECTURES = {
    "llama": Architecture("llama", interleaved=True),
    "smollm3": Architecture("smollm3", interleaved=True),
    "granite": Architecture("granite", interleaved=True, extra_keys=_granite_keys),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "gemma": Architecture("gemma", gains_include_one=True),
    "gemma2": Architecture(
        "gemma2", gains_include_one=True, extra_keys=_gemma_keys(layers_of_27b=46)
    ),
    "gemma3": Architecture(
        "gemma3_text", gains_include_one=True, extra_keys=_gemma_keys(layers_of_27b=62)
    ),
    "gptneox": Architecture("gpt_neox", extra_keys=_neox_keys),
}


def _rename_keys(metadata: Json, names: dict[str, str]) -> Json:
    """Renames keys. A value may be given for each layer, as long as they are all the same."""
    renamed = {}
    for key in metadata.keys() & names.keys():
        value = metadata[key]
        each = set(value.tolist()) if hasattr(value, "tolist") else {value}
        if len(each) != 1:
            raise ConfigError(f"unsupported architecture: its layers differ in {key}")
        renamed[names[key]] = each.pop()
    return renamed


def _yarn_magnitude(metadata: Json) -> float:
    """GGUF's `attn_factor` multiplies YaRN's own magnitude, where config.json's replaces it."""
    own = 1 + 0.1 * math.log(max(metadata.get("rope.scaling.factor", 1), 1))
    return float(own * metadata.get("rope.scaling.attn_factor", 1))


def to_hf_config(header: Header) -> tuple[Architecture, Json]:
    name = str(header.metadata.get("general.architecture"))
    metadata = {key.removeprefix(f"{name}."): value for key, value in header.metadata.items()}
    if header.metadata.get("general.type") == "adapter":
        raise ConfigError(
            f"this GGUF file is an adapter; {flag('lora')} takes adapters as PEFT saves them"
        )
    if name not in ARCHITECTURES or metadata.get("expert_count"):
        experts = " with experts" if name in ARCHITECTURES else ""
        raise ConfigError(
            f"unsupported architecture: {name:.60}{experts} in GGUF; jetllama reads "
            f"{', '.join(ARCHITECTURES)}, without experts"
        )
    architecture = ARCHITECTURES[name]
    config = _rename_keys(metadata, _KEYS)
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    scaling = _rename_keys(metadata, _SCALING_KEYS)
    if factor := metadata.get("rope.scale_linear"):
        scaling = {"rope_type": "linear", "factor": factor}
    if scaling.get("rope_type") == "yarn":
        scaling["attention_factor"] = _yarn_magnitude(metadata)
    config |= {
        "model_type": architecture.family,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "partial_rotary_factor": metadata.get("rope.dimension_count", config["head_dim"])
        / config["head_dim"],
        "rope_scaling": scaling if scaling.get("rope_type", "none") != "none" else None,
    }
    return architecture, config | architecture.extra_keys(config, metadata)
