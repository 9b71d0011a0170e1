"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import (
    all_but_every,
    check_supported,
    parse_windows,
    read_flags,
    read_size,
)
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
    layers = read_size(raw, "num_hidden_layers")
    every = read_size(raw, "no_rope_layer_interval", default=4)
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    has_rope = read_flags(raw, "no_rope_layers", all_but_every(every, layers))
    config = llama.parse_shape(raw, SMOLLM3, SmolLM3Settings.from_config(raw, has_rope=has_rope))
    if not raw.get("use_sliding_window"):
        return config
    return replace(config, windows=parse_windows(raw, [not each for each in has_rope]))


SMOLLM3 = Family("smollm3", _parse_config, _build, SmolLM3Settings)
