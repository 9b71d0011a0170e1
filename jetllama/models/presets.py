"""Finds the preset that --model and --size name, and checks a checkpoint against it."""

import re

from jetllama.errors import ConfigError, flag
from jetllama.models.config import ModelConfig
from jetllama.models.families.llama import LLAMA
from jetllama.models.preset_configs import PRESETS
from jetllama.models.tensors import Axis

__all__ = ["PRESETS", "check_preset", "find_preset"]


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
        return each.family.build, each.size(Axis.EXPERTS), *sizes

    found = _matching_presets(model, size)
    if (model or size) and signature(config) not in map(signature, found.values()):
        raise ConfigError(
            f"the checkpoint ({config.layers} layers, width {config.embed}, vocabulary "
            f"{config.vocab}) is not {' or '.join(found)}; correct {flag('model')} and "
            f"{flag('size')}, or drop them"
        )
