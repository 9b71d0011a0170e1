"""The keys of config.json that all architectures take from GGUF's metadata in the same way."""

import math
from collections.abc import Collection, Iterable
from typing import Any

from jetllama.checkpoint_convert.readers.gguf.metadata import Metadata
from jetllama.models.config_json import all_but_every

Json = dict[str, Any]
ROPE_DIVISORS = "rope_freqs.weight"
_KEYS = {  # GGUF's keys without the architecture's prefix, and config.json's for each.
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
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
    "rope.scaling.yarn_truncate": "truncate",
}


def layer_types(kind: str, flags: Iterable[object]) -> list[str]:
    return [kind if each else "full_attention" for each in flags]


def rotary_share(turned: int, head_dim: int) -> float:
    """The `partial_rotary_factor` that gives `turned` channels once its product is rounded down."""
    return 1.0 if turned == head_dim else (turned + 0.5) / head_dim


def _yarn_magnitude(metadata: Metadata) -> float:
    """GGUF's `attn_factor` multiplies YaRN's own magnitude, where config.json's replaces it."""
    growth = 0.1 * math.log(max(metadata.get("rope.scaling.factor", 1), 1))
    own = (1 + growth) / (1 + growth * metadata.get("rope.scaling.yarn_log_multiplier", 0))
    return float(own * metadata.get("rope.scaling.attn_factor", 1))


def _rope_scaling(metadata: Metadata) -> Json:
    scaling = metadata.renamed(_SCALING_KEYS)
    if long_factors := metadata.take_factors("rope_factors_long.weight"):
        if not (short_factors := metadata.take_factors("rope_factors_short.weight")):
            raise KeyError("rope_factors_short.weight")
        return scaling | {
            "rope_type": "longrope",
            "long_factor": long_factors,
            "short_factor": short_factors,
            "attention_factor": metadata.get("rope.scaling.attn_factor", 1),
        }
    if factor := metadata.get("rope.scale_linear"):
        return {"rope_type": "linear", "factor": factor}
    if scaling.get("rope_type") == "yarn":
        return scaling | {"attention_factor": _yarn_magnitude(metadata)}
    if scaling.get("rope_type", "none") == "none":
        return scaling | {"rope_type": "default"}
    return scaling


def _layer_patterns(metadata: Metadata) -> Json:
    """Which layers have a window and which have RoPE, if the file says."""
    patterns: Json = {}
    key = "attention.sliding_window_pattern"
    if (given := metadata.get(key)) is not None:
        is_period = type(given) is int
        flags = all_but_every(given, metadata.layers) if is_period else metadata.for_each_layer(key)
        patterns["layer_types"] = layer_types("sliding_attention", flags)
    if metadata.get("attention.rope_pattern") is not None:
        patterns["no_rope_layers"] = metadata.for_each_layer("attention.rope_pattern")
    return patterns


def common_keys(metadata: Metadata, per_layer: Collection[str]) -> Json:
    """It leaves out GGUF's keys in `per_layer`, whose values may differ from layer to layer."""
    config = metadata.renamed({key: new for key, new in _KEYS.items() if key not in per_layer})
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    size = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    labels = metadata.tensors
    config |= {
        "num_hidden_layers": metadata.layers,
        "vocab_size": labels["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in labels,
        "attention_bias": any(label.endswith(("attn_q.bias", "attn_qkv.bias")) for label in labels),
        "mlp_bias": "blk.0.ffn_up.bias" in labels,
        "sliding_window": config.get("sliding_window") or None,
        "partial_rotary_factor": rotary_share(metadata.get("rope.dimension_count", size), size),
        "rope_scaling": _rope_scaling(metadata),
    }
    return config | _layer_patterns(metadata)
