"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import check_supported, layers_with_rope, parse_windows
from jetllama.models.decoder import Decoder
from jetllama.models.families import llama
from jetllama.models.rope import NO_ROPE
from jetllama.models.weights import Weights

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


class SmolLM3Settings(llama.LlamaSettings):
    has_rope: tuple[bool, ...]  # Whether each layer applies RoPE.


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    ropes = tuple(config.rope if each else NO_ROPE for each in config.settings.has_rope)
    return llama.build_decoder(config, weights, llama.llama_layer).replace(layer_ropes=ropes)


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, hidden_act="silu")
    has_rope = layers_with_rope(raw)
    config = llama.parse_shape(raw, SMOLLM3, SmolLM3Settings.from_config(raw, has_rope=has_rope))
    if not raw.get("use_sliding_window"):
        return config
    return replace(config, windows=parse_windows(raw, [not each for each in has_rope]))


SMOLLM3 = Family("smollm3", _parse_config, _build, SmolLM3Settings)
