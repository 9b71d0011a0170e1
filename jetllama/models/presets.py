"""The shapes of Meta's releases, by --model and --size."""

import re
from dataclasses import replace

from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.models.rope import Rope

_LLAMA_2, _LLAMA_3 = Rope(10_000.0), Rope(500_000.0)
_LLAMA_31, _LLAMA_32 = Rope(500_000.0, "llama3", 8.0), Rope(500_000.0, "llama3", 32.0)

# layers, embed, mlp, heads, kv_heads, head_dim, vocab, max_length, rope
PRESETS = {
    "llama-2": {
        "7b": ModelConfig(32, 4096, 11008, 32, 32, 128, 32000, 4096, _LLAMA_2),
        "13b": ModelConfig(40, 5120, 13824, 40, 40, 128, 32000, 4096, _LLAMA_2),
        "70b": ModelConfig(80, 8192, 28672, 64, 8, 128, 32000, 4096, _LLAMA_2),
    },
    "llama-3": {
        "8b": ModelConfig(32, 4096, 14336, 32, 8, 128, 128256, 8192, _LLAMA_3),
        "70b": ModelConfig(80, 8192, 28672, 64, 8, 128, 128256, 8192, _LLAMA_3),
    },
    "llama-3.1": {
        "8b": ModelConfig(32, 4096, 14336, 32, 8, 128, 128256, 131072, _LLAMA_31),
        "70b": ModelConfig(80, 8192, 28672, 64, 8, 128, 128256, 131072, _LLAMA_31),
        "405b": ModelConfig(126, 16384, 53248, 128, 8, 128, 128256, 131072, _LLAMA_31),
    },
    "llama-3.2": {
        "1b": ModelConfig(16, 2048, 8192, 32, 8, 64, 128256, 131072, _LLAMA_32, tied=True),
        "3b": ModelConfig(28, 3072, 8192, 24, 8, 128, 128256, 131072, _LLAMA_32, tied=True),
    },
    "llama-3.3": {
        "70b": ModelConfig(80, 8192, 28672, 64, 8, 128, 128256, 131072, _LLAMA_31),
    },
}


def _matching(model: str | None, size: str | None) -> dict[str, ModelConfig]:
    family = model and re.sub(r"^llama[-_ ]?", "llama-", model.strip().lower())
    if family and family not in PRESETS:
        raise ConfigError(f"--model={model} is not a preset; use one of {', '.join(PRESETS)}")
    known = {
        (name, label): config
        for name, sizes in PRESETS.items()
        for label, config in sizes.items()
        if not family or name == family
    }
    found = {
        " ".join(key): known[key] for key in known if not size or key[1] == size.strip().lower()
    }
    if not found:
        sizes = ", ".join(dict.fromkeys(label for _, label in known))
        raise ConfigError(f"--size={size} is not a size of {family or 'Llama'}; use one of {sizes}")
    return found


def find_preset(model: str | None, size: str | None) -> ModelConfig:
    found = _matching(model, size)
    if len(found) > 1:
        raise ConfigError(f"give --model and --size to choose one of: {', '.join(found)}")
    return next(iter(found.values()))


def check_preset(config: ModelConfig, model: str | None, size: str | None) -> None:
    """Fine-tunes add a few tokens and stretch the context, so only the layers' shapes must agree."""

    def outline(c: ModelConfig) -> ModelConfig:
        # Meta's 16-way 405B repeats its KV heads.
        return replace(c, kv_heads=1, vocab=c.vocab // 1000 + 1, max_length=1, rope=Rope(), tied=False,
                       norm_epsilon=0)  # fmt: skip

    found = _matching(model, size)
    if (model or size) and outline(config) not in map(outline, found.values()):
        raise ConfigError(
            f"the checkpoint ({config.layers} layers, width {config.embed}, vocabulary "
            f"{config.vocab}) is not {' or '.join(found)}; correct --model and --size, or drop them"
        )
