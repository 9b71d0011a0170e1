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
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.7,
    "short_factor": [1.0, 1.1, 1.2, 1.5],
    "long_factor": [1.2, 2.0, 4.0, 8.0],
}
MINISTRAL_3 = GQA | {
    "head_dim": 16,
    "rope_parameters": YARN | {"original_max_position_embeddings": 10, "llama_4_scaling_beta": 0.4},
}
LLAMA_4 = (
    GQA
    | EXPERTS
    | {
        "head_dim": 16,
        "intermediate_size_mlp": 94,
        "attention_chunk_size": 11,
        "no_rope_layer_interval": 2,
        "floor_scale": 7,
        "attn_scale": 0.5,
    }
)
QWEN_3_5 = GQA | {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 3,
}
QWEN_3_5_EXPERTS = QWEN_3_5 | {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 38,
    "shared_expert_intermediate_size": 46,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 72, "num_position_embeddings": 4}
GEMMA_4 = (
    GEMMA
    | WINDOW
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 4.0,
    }
)
NEOX = SHAPE | {"intermediate_size": 86}

CASES = {  # Keys are a `model_type`, and after a colon, the name of a variant.
    "llama": GQA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    "mistral": GQA | WINDOW | {"head_dim": 16},
    "llama4_text": LLAMA_4 | {"interleave_moe_layer_step": 2, "attention_bias": True},
    "llama4": {
        "text_config": LLAMA_4 | {"use_qk_norm": False, "num_experts_per_tok": 1},
        "vision_config": VISION
        | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
    },
    "ministral": GQA
    | WINDOW
    | {"head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": MINISTRAL_3,
    "mistral3": {
        "text_config": MINISTRAL_3 | {"model_type": "ministral3"},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    "mixtral": GQA | WINDOW | EXPERTS,
    "qwen2": GQA | QWEN_WINDOW | {"tie_word_embeddings": True},
    "qwen3": GQA | QWEN_WINDOW | {"head_dim": 20, "attention_bias": True},
    "qwen3_moe": GQA | EXPERTS | {"moe_intermediate_size": 38, "mlp_only_layers": [0]},
    "qwen3_moe:renormalized": GQA
    | EXPERTS
    | WINDOW
    | {"moe_intermediate_size": 38, "norm_topk_prob": True, "use_sliding_window": True},
    "qwen3_5_text": QWEN_3_5 | {"attention_bias": True},
    "qwen3_5_moe_text": QWEN_3_5_EXPERTS,
    "qwen3_5": {
        "text_config": QWEN_3_5 | {"linear_num_value_heads": 2},
        "vision_config": QWEN_VISION,
    },
    "qwen3_5_moe": {"text_config": QWEN_3_5_EXPERTS, "vision_config": QWEN_VISION},
    "gpt_oss": GQA
    | WINDOW
    | EXPERTS
    | {"head_dim": 16, "swiglu_limit": 1.5, "swiglu_alpha": 1.2}
    | {"rope_parameters": YARN | {"truncate": False}},
    "phi3": GQA | WINDOW | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20},
    "olmo2": GQA | {"attention_bias": True},
    "olmo3": GQA
    | WINDOW
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": YARN,
        },
    },
    "smollm3": GQA | WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True},
    "gemma": GEMMA | {"num_key_value_heads": 1},
    "gemma2": GEMMA_2 | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA_3,
    "gemma3": {
        "text_config": GEMMA_3 | {"final_logit_softcapping": None},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "gemma4_text": GEMMA_4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 301,
    },
    "gemma4": {
        "text_config": GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 38, "pad_token_id": 0},
    },
    "idefics3": {"text_config": GQA | {"model_type": "llama"}, "vision_config": VISION}
    | {"pad_token_id": 2},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "granitemoehybrid": GRANITE_4 | {"position_embedding_type": "rope"},
    "granitemoehybrid:no rope": GRANITE_4 | {"position_embedding_type": "nope"},
    "opt": SHAPE | {"ffn_dim": 86, "init_std": 0.15},
    "gpt2": SHAPE | {"n_inner": 86, "scale_attn_by_inverse_layer_idx": True},
    "gptj": SHAPE | {"n_inner": 86, "rotary_dim": 8},
    "gpt_neox": NEOX | {"rotary_pct": 0.5},
    "gpt_neox:in sequence": NEOX
    | {"use_parallel_residual": False, "hidden_act": "gelu_fast"}
    | {"rope_parameters": YARN | {"partial_rotary_factor": 0.7}},
}
ENCODERS = {
    "bert": NEOX,
    "roberta": NEOX | {"pad_token_id": 1, "type_vocab_size": 1, "max_position_embeddings": 300},
    "xlm-roberta": NEOX | {"pad_token_id": 3, "hidden_act": "relu", "max_position_embeddings": 300},
    "modernbert": NEOX
    | {"local_attention": 12, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
    | {"pad_token_id": 2, "cls_token_id": 0, "sep_token_id": 1},
}


def write(folder, case, model_class=None, **changes):
    import torch
    import transformers

    # A copy, since a config edits what it is given.
    settings = json.loads(json.dumps((CASES | ENCODERS)[case] | changes))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.partition(":")[0], **settings)
    model = (model_class or ck.model_class(config)).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "mm_input_projection_weight")):  # These start as zeros.
            parameter.data.normal_(0, 0.3)
        elif parameter.ndim == 1:
            parameter.data += torch.rand_like(parameter) - 0.5
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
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
