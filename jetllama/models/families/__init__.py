"""The architectures that can be served, by the `model_type` of their config.json."""

from jetllama.errors import ConfigError
from jetllama.models.config import Family
from jetllama.models.families import (
    gemma,
    gemma2,
    gemma3,
    gpt_neox,
    gptj,
    granite,
    llama,
    mistral,
    mixtral,
    opt,
    qwen2,
    qwen3,
    smollm3,
)

FAMILIES = {
    family.name: family
    for family in (
        llama.LLAMA,
        mistral.MISTRAL,
        mixtral.MIXTRAL,
        qwen2.QWEN2,
        qwen3.QWEN3,
        qwen3.QWEN3_MOE,
        smollm3.SMOLLM3,
        gemma.GEMMA,
        gemma2.GEMMA2,
        gemma3.GEMMA3,
        gemma3.GEMMA3_TEXT,
        granite.GRANITE,
        granite.GRANITE_MOE,
        granite.GRANITE_4_0,
        opt.OPT,
        gptj.GPTJ,
        gpt_neox.GPT_NEOX,
    )
}


def find_family(name: str) -> Family:
    if name not in FAMILIES:
        raise ConfigError(
            f"unsupported architecture: model_type={name[:60]}; jetllama runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]
