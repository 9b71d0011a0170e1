"""The architectures that can be served, by the `model_type` of their config.json."""

from typing import Any

from jetllama.errors import ConfigError
from jetllama.models.config import Family
from jetllama.models.families import (
    bert,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    idefics3,
    llama,
    llama4,
    mistral,
    mixtral,
    modernbert,
    olmo,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)

FAMILIES = {
    family.name: family
    for family in (
        llama.LLAMA,
        llama4.LLAMA4,
        llama4.LLAMA4_TEXT,
        mistral.MISTRAL,
        mistral.MINISTRAL,
        mistral.MINISTRAL3,
        mistral.MISTRAL3,
        mixtral.MIXTRAL,
        qwen2.QWEN2,
        qwen3.QWEN3,
        qwen3.QWEN3_MOE,
        qwen3_5.QWEN3_5,
        qwen3_5.QWEN3_5_TEXT,
        qwen3_5.QWEN3_5_MOE,
        qwen3_5.QWEN3_5_MOE_TEXT,
        gpt_oss.GPT_OSS,
        phi3.PHI3,
        olmo.OLMO2,
        olmo.OLMO3,
        smollm3.SMOLLM3,
        idefics3.IDEFICS3,
        gemma.GEMMA,
        gemma2.GEMMA2,
        gemma3.GEMMA3,
        gemma3.GEMMA3_TEXT,
        gemma4.GEMMA4,
        gemma4.GEMMA4_TEXT,
        granite.GRANITE,
        granite.GRANITE_MOE,
        granite.GRANITE_4_0,
        opt.OPT,
        gpt2.GPT2,
        gptj.GPTJ,
        gpt_neox.GPT_NEOX,
        bert.BERT,
        bert.ROBERTA,
        bert.XLM_ROBERTA,
        modernbert.MODERNBERT,
    )
}


# What no family has, and the keys of config.json that give it away.
_LACKING = {
    "multi-head latent attention (MLA)": ("kv_lora_rank",),
    "Mamba layers": ("mamba_d_state", "ssm_state_size", "state_size", "ssm_cfg"),
    "an encoder and a decoder": ("is_encoder_decoder",),
}


def find_family(name: str, raw: dict[str, Any] | None = None) -> Family:
    """With the model's `raw` config.json, a refusal can say what it has that is lacking here."""
    if name not in FAMILIES:
        parts = [each for each in (raw, (raw or {}).get("text_config")) if isinstance(each, dict)]
        given = {key for part in parts for key, value in part.items() if value}
        has = [f", which has {what}" for what, keys in _LACKING.items() if given.intersection(keys)]
        raise ConfigError(
            f"unsupported architecture: model_type={name[:60]}{''.join(has[:1])}; "
            "`jetllama list` names the families that can be served"
        )
    return FAMILIES[name]
