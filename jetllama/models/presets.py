"""The shapes of well-known models, by --model and --size."""

import re
from functools import partial
from typing import Any

from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.models.families import FAMILIES
from jetllama.models.families.llama import LLAMA
from jetllama.models.rope import Rope

_LLAMA_2, _LLAMA_3 = Rope(10_000.0), Rope(500_000.0)
_LLAMA_31, _LLAMA_32 = Rope(500_000.0, "llama3", 8.0), Rope(500_000.0, "llama3", 32.0)

_llama = partial(ModelConfig, family=LLAMA)


def _from_sizes(
    family: str, layers: int, embed: int, mlp: int, heads: int, kv_heads: int, **rest: Any
) -> ModelConfig:
    """Parses a config.json that has these sizes, the keys in `rest`, and otherwise defaults."""
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": embed,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    return FAMILIES[family].parse_config(sizes | rest)


_QWEN3 = {
    "vocab_size": 151936,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
_QWEN3_EXPERTS = {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GEMMA_3 = {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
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
    "gemma": {
        "2b": _from_sizes("gemma", 18, 2048, 16384, 8, 1, vocab_size=256000),
        "7b": _from_sizes("gemma", 28, 3072, 24576, 16, 16, vocab_size=256000),
    },
    "gemma-3": {"4b": _from_sizes("gemma3_text", 34, 2560, 10240, 8, 4, **_GEMMA_3)},
    "mixtral": {
        "8x7b": _from_sizes(
            "mixtral", 32, 4096, 14336, 32, 8, vocab_size=32000, max_position_embeddings=32768
        ),
    },
    "qwen3": {
        "32b": _from_sizes("qwen3", 64, 5120, 25600, 64, 8, **_QWEN3),
        "30b-a3b": _from_sizes("qwen3_moe", 48, 2048, 6144, 32, 4, **_QWEN3, **_QWEN3_EXPERTS),
    },
    "opt": {"6.7b": _from_sizes("opt", 32, 4096, 16384, 32, 32, ffn_dim=16384, vocab_size=50272)},
    "gpt-j": {"6b": FAMILIES["gptj"].parse_config(_GPT_J)},
}


def _matching_presets(model: str | None, size: str | None) -> dict[str, ModelConfig]:
    """The presets that match. A size with no model is taken as a size of Llama."""
    family = model and re.sub(r"^llama[-_ ]?", "llama-", model.strip().lower())
    if family and family not in PRESETS:
        raise ConfigError(
            f"{flag('model', model)} is not a preset; use one of {', '.join(PRESETS)}"
        )
    known = {
        (name, label): config
        for name, sizes in PRESETS.items()
        for label, config in sizes.items()
        if name == family or (not family and config.family is LLAMA)
    }
    found = {
        " ".join(key): known[key] for key in known if not size or key[1] == size.strip().lower()
    }
    if not found:
        sizes = ", ".join(dict.fromkeys(label for _, label in known))
        raise ConfigError(
            f"{flag('size', size)} is not a size of {family or 'Llama'}; use one of {sizes}"
        )
    return found


def find_preset(model: str | None, size: str | None) -> ModelConfig:
    found = _matching_presets(model, size)
    if len(found) > 1:
        raise ConfigError(
            f"give {flag('model')} and {flag('size')} to choose one of: {', '.join(found)}"
        )
    return next(iter(found.values()))


def check_preset(config: ModelConfig, model: str | None, size: str | None) -> None:
    """Checks the layers' shapes alone, since fine-tunes add tokens and extend the context."""

    def signature(each: ModelConfig) -> tuple[object, ...]:
        """The sizes to compare. KV heads are left out, since Meta's 16-way 405B repeats them."""
        sizes = each.layers, each.embed, each.mlp, each.heads, each.head_dim, each.vocab // 1000
        return each.family.build, *sizes

    found = _matching_presets(model, size)
    if (model or size) and signature(config) not in map(signature, found.values()):
        raise ConfigError(
            f"the checkpoint ({config.layers} layers, width {config.embed}, vocabulary "
            f"{config.vocab}) is not {' or '.join(found)}; correct {flag('model')} and "
            f"{flag('size')}, or drop them"
        )
