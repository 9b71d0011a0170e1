"""A small random model of each family, built and saved by `transformers`.

Sizes are odd where a family allows it, every window is shorter than the test sequences, and each
setting that a family has is away from its default in at least one case.
"""

import json

from jetllama.engine.compile_cache import use_compile_cache
from tests import checkpoints as ck

SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
GQA = SHAPE | {"intermediate_size": 86, "num_key_value_heads": 2}
WINDOW = {"sliding_window": 9}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 64}
GRANITE = GQA | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
GRANITE_4 = GRANITE | {
    "num_local_experts": 0,
    "shared_intermediate_size": 94,
    "layer_types": ["full_attention"] * 2,
    "mamba_n_heads": 4,
}
GEMMA = GQA | {"head_dim": 20}
GEMMA_2 = GEMMA | WINDOW | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 4.0}
GEMMA_3 = GEMMA_2 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    },
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
NEOX = SHAPE | {"intermediate_size": 86}

CASES = {  # Keys are a `model_type`, and after a colon, the name of a variant.
    "llama": GQA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "mistral": GQA | WINDOW | {"head_dim": 16},
    "mixtral": GQA | WINDOW | EXPERTS,
    "qwen2": GQA | QWEN_WINDOW | {"tie_word_embeddings": True},
    "qwen3": GQA | QWEN_WINDOW | {"head_dim": 20, "attention_bias": True},
    "qwen3_moe": GQA | EXPERTS | {"moe_intermediate_size": 38, "mlp_only_layers": [0]},
    "qwen3_moe:renormalized": GQA
    | EXPERTS
    | WINDOW
    | {"moe_intermediate_size": 38, "norm_topk_prob": True, "use_sliding_window": True},
    "smollm3": GQA | WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "gemma": GEMMA | {"num_key_value_heads": 1},
    "gemma2": GEMMA_2 | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA_3,
    "gemma3": {
        "text_config": GEMMA_3 | {"final_logit_softcapping": None},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "granitemoehybrid": GRANITE_4 | {"position_embedding_type": "rope"},
    "granitemoehybrid:no rope": GRANITE_4 | {"position_embedding_type": "nope"},
    "opt": SHAPE | {"ffn_dim": 86, "init_std": 0.15},
    "gptj": SHAPE | {"n_inner": 86, "rotary_dim": 8},
    "gpt_neox": NEOX | {"rotary_pct": 0.5},
    "gpt_neox:in sequence": NEOX
    | {"use_parallel_residual": False, "hidden_act": "gelu_fast"}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.7}},
}


def write(folder, case, **changes):
    import torch
    import transformers

    settings = json.loads(json.dumps(CASES[case] | changes))  # A config edits what it is given.
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.partition(":")[0], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
        elif parameter.ndim == 1:
            parameter.data += torch.rand_like(parameter) - 0.5
    model.save_pretrained(folder)
    ck.write_tokenizer(folder)
    return folder


def oracle_logits(folder, ids):
    """Runs eagerly: fused attention omits Gemma 2's soft cap, and fused experts need even sizes."""
    ck.oracle(folder).set_attn_implementation("eager")
    ck.oracle(folder).set_experts_implementation("eager")
    return ck.oracle_logits(folder, ids)


def uncached_logits(folder, ids, **flags):
    """Our logits with the compile cache off, since other tests put unoptimized programs in it."""
    try:
        return ck.our_logits(folder, ids, compile_cache_dir="", **flags)
    finally:
        use_compile_cache(None)  # An engine sets the cache for its whole process.
