"""The shapes of well-known models, by --model and --size."""

from functools import partial
from typing import Any

from jetllama.models.config import ModelConfig
from jetllama.models.families import FAMILIES
from jetllama.models.families.llama import LLAMA
from jetllama.models.rope import Rope

_SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)


def _from_sizes(family: str, *sizes: int, **rest: Any) -> ModelConfig:
    """Parses a config.json that has these `_SIZE_KEYS`, the keys in `rest`, and otherwise defaults."""
    return FAMILIES[family].parse_config(dict(zip(_SIZE_KEYS, sizes, strict=True)) | rest)


def _multimodal(family: str, *sizes: int, **rest: Any) -> ModelConfig:
    """Like `_from_sizes`, for a family whose config.json has those keys in its `text_config`."""
    text = dict(zip(_SIZE_KEYS, sizes, strict=True)) | rest
    return FAMILIES[family].parse_config({"text_config": text})


_LLAMA_2, _LLAMA_3 = Rope(10_000.0), Rope(500_000.0)
_LLAMA_31, _LLAMA_32 = Rope(500_000.0, "llama3", 8.0), Rope(500_000.0, "llama3", 32.0)
_llama = partial(ModelConfig, family=LLAMA)

_llama_4 = partial(_multimodal, "llama4", 48, 5120, 8192, 40, 8, vocab_size=202048)
_SCOUT_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 8192,
}

_GEMMA_3 = {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_gemma_4 = partial(_multimodal, "gemma4", vocab_size=262144, final_logit_softcapping=30.0)
_GEMMA_4_E2B = {
    "layer_types": 7 * [*4 * ["sliding_attention"], "full_attention"],
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
_large_gemma_4 = partial(
    _gemma_4,
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    max_position_embeddings=262144,
    sliding_window=1024,
)
_GEMMA_4_A4B = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "num_global_key_value_heads": 2,
}

_MISTRAL = {"vocab_size": 131072, "head_dim": 128, "rms_norm_eps": 1e-5}
_MINISTRAL = _MISTRAL | {
    "layer_types": 9 * ["full_attention", *3 * ["sliding_attention"]],
    "max_position_embeddings": 32768,
    "rope_theta": 1e8,
    "sliding_window": 32768,
}
_MINISTRAL_3 = _MISTRAL | {
    "model_type": "ministral3",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "attention_factor": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
_MISTRAL_3 = _MISTRAL | {"rope_theta": 1e9, "sliding_window": None}

_QWEN3 = {
    "vocab_size": 151936,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
_QWEN3_EXPERTS = {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_qwen3_5 = partial(_multimodal, vocab_size=248320, rope_theta=1e7, max_position_embeddings=262144)

_PHI_4 = {"vocab_size": 100352, "rope_theta": 2.5e5, "max_position_embeddings": 16384}
# fmt: off
_PHI_4_MINI_LONG_FACTORS = [
    1.0, 1.118320672, 1.250641126, 1.398617824, 1.564103225, 1.74916897, 1.956131817, 2.187582649,
    2.446418898, 2.735880826, 3.059592084, 3.421605075, 3.826451687, 4.279200023, 4.785517845,
    5.351743533, 5.984965424, 6.693110555, 7.485043894, 8.370679318, 9.36110372, 10.4687158,
    11.70738129, 13.09260651, 14.64173252, 16.37415215, 18.31155283, 20.47818807, 22.90118105,
    25.61086418, 28.64115884, 32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7, 32.71,
    32.93, 32.97, 33.28, 33.49, 33.5, 44.16, 47.77,
]
# fmt: on
_PHI_4_MINI = {
    "vocab_size": 200064,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "rope_type": "longrope",
        "short_factor": 48 * [1.0],
        "long_factor": _PHI_4_MINI_LONG_FACTORS,
    },
    "tie_word_embeddings": True,
}

_olmo = partial(_from_sizes, rms_norm_eps=1e-6, rope_theta=5e5)
_OLMO_2 = {"vocab_size": 100352, "max_position_embeddings": 4096}
_OLMO_3 = {
    "vocab_size": 100278,
    "max_position_embeddings": 65536,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
}

_gpt_oss = partial(_from_sizes, "gpt_oss", vocab_size=201088)
_GPT_2 = {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257}
_GPT_J = {"n_layer": 28, "n_embd": 4096, "n_head": 16, "vocab_size": 50400}

# `_llama` takes layers, embed, mlp, heads, kv_heads, head_dim, vocab, max_length and rope.
PRESETS = {
    "llama-2": {
        "7b": _llama(32, 4096, 11008, 32, 32, 128, 32000, 4096, _LLAMA_2),
        "13b": _llama(40, 5120, 13824, 40, 40, 128, 32000, 4096, _LLAMA_2),
        "70b": _llama(80, 8192, 28672, 64, 8, 128, 32000, 4096, _LLAMA_2),
    },
    "llama-3": {
        "8b": _llama(32, 4096, 14336, 32, 8, 128, 128256, 8192, _LLAMA_3),
        "70b": _llama(80, 8192, 28672, 64, 8, 128, 128256, 8192, _LLAMA_3),
    },
    "llama-3.1": {
        "8b": _llama(32, 4096, 14336, 32, 8, 128, 128256, 131072, _LLAMA_31),
        "70b": _llama(80, 8192, 28672, 64, 8, 128, 128256, 131072, _LLAMA_31),
        "405b": _llama(126, 16384, 53248, 128, 8, 128, 128256, 131072, _LLAMA_31),
    },
    "llama-3.2": {
        "1b": _llama(16, 2048, 8192, 32, 8, 64, 128256, 131072, _LLAMA_32, tied=True),
        "3b": _llama(28, 3072, 8192, 24, 8, 128, 128256, 131072, _LLAMA_32, tied=True),
    },
    "llama-3.3": {
        "70b": _llama(80, 8192, 28672, 64, 8, 128, 128256, 131072, _LLAMA_31),
    },
    "llama-4": {
        "scout": _llama_4(max_position_embeddings=10 << 20, rope_scaling=_SCOUT_ROPE),
        "maverick": _llama_4(
            max_position_embeddings=1 << 20,
            num_local_experts=128,
            interleave_moe_layer_step=2,
            use_qk_norm=False,
        ),
    },
    "gemma": {
        "2b": _from_sizes("gemma", 18, 2048, 16384, 8, 1, vocab_size=256000),
        "7b": _from_sizes("gemma", 28, 3072, 24576, 16, 16, vocab_size=256000),
    },
    "gemma-3": {"4b": _from_sizes("gemma3_text", 34, 2560, 10240, 8, 4, **_GEMMA_3)},
    "gemma-4": {
        "e2b": _gemma_4(35, 1536, 6144, 8, 1, **_GEMMA_4_E2B),
        "e4b": _gemma_4(42, 2560, 10240, 8, 2, num_kv_shared_layers=18),
        "26b-a4b": _large_gemma_4(30, 2816, 2112, 16, 8, **_GEMMA_4_A4B),
        "31b": _large_gemma_4(60, 5376, 21504, 32, 16, num_global_key_value_heads=4),
    },
    "ministral": {"8b": _from_sizes("mistral", 36, 4096, 12288, 32, 8, **_MINISTRAL)},
    "ministral-3": {"8b": _multimodal("mistral3", 34, 4096, 14336, 32, 8, **_MINISTRAL_3)},
    "mistral-3": {"24b": _multimodal("mistral3", 40, 5120, 32768, 32, 8, **_MISTRAL_3)},
    "mixtral": {
        "8x7b": _from_sizes(
            "mixtral", 32, 4096, 14336, 32, 8, vocab_size=32000, max_position_embeddings=32768
        ),
    },
    "qwen3": {
        "32b": _from_sizes("qwen3", 64, 5120, 25600, 64, 8, **_QWEN3),
        "30b-a3b": _from_sizes("qwen3_moe", 48, 2048, 6144, 32, 4, **_QWEN3, **_QWEN3_EXPERTS),
    },
    "qwen3.5": {
        "0.8b": _qwen3_5(
            "qwen3_5", 24, 1024, 3584, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True
        ),
        "9b": _qwen3_5("qwen3_5", 32, 4096, 12288, 16, 4),
        "35b-a3b": _qwen3_5("qwen3_5_moe", 40, 2048, 512, 16, 2),
    },
    "phi-4": {
        "mini": _from_sizes("phi3", 32, 3072, 8192, 24, 8, **_PHI_4_MINI),
        "14b": _from_sizes("phi3", 40, 5120, 17920, 40, 10, **_PHI_4),
    },
    "olmo-2": {"7b": _olmo("olmo2", 32, 4096, 11008, 32, 32, **_OLMO_2)},
    "olmo-3": {"7b": _olmo("olmo3", 32, 4096, 11008, 32, 32, **_OLMO_3)},
    "gpt-oss": {
        "20b": _gpt_oss(24, 2880, 2880, 64, 8, num_local_experts=32),
        "120b": _gpt_oss(36, 2880, 2880, 64, 8, num_local_experts=128),
    },
    "opt": {"6.7b": _from_sizes("opt", 32, 4096, 16384, 32, 32, ffn_dim=16384, vocab_size=50272)},
    "gpt-2": {"124m": FAMILIES["gpt2"].parse_config(_GPT_2)},
    "gpt-j": {"6b": FAMILIES["gptj"].parse_config(_GPT_J)},
}
