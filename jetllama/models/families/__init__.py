"""The architectures that can be served, by the `model_type` of their config.json."""

from jetllama.errors import ConfigError
from jetllama.models.families.llama import LLAMA
from jetllama.models.family import Family

FAMILIES = {family.name: family for family in (LLAMA,)}


def find_family(name: str) -> Family:
    if name not in FAMILIES:
        raise ConfigError(
            f"unsupported architecture: model_type={name[:60]}; jetllama runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]
