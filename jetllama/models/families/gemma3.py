"""Gemma 3: Gemma 2, with QK norms, and a sliding window in five layers of six.

The layers with a window have their own RoPE. The larger models read an image as one tile, through
SigLIP's tower.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from PIL.Image import Resampling

from jetllama.kernels.backend import Backend
from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import (
    all_but_every,
    check_supported,
    parse_activation,
    parse_rope,
    parse_windows,
    read_size,
)
from jetllama.models.decoder import Decoder, Layer
from jetllama.models.families import gemma, gemma2, llama, siglip
from jetllama.models.layers import Linear, RMSNorm
from jetllama.models.rope import Rope
from jetllama.models.tensors import Axis, SizedAxis, View
from jetllama.models.vision_tower import VisionTower
from jetllama.models.weights import Projection, Weights
from jetllama.vision import Vision

# A multimodal config leaves out whatever has its default.
_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_VISION_ALIASES = (  # The last that matches a label counts.
    ("model.multi_modal_projector.", "multi_modal_projector."),
    ("model.vision_tower.", "vision_tower."),
    ("vision_tower.vision_model.", "vision_tower."),
    ("model.vision_tower.vision_model.", "vision_tower."),
)


class Gemma3Settings(gemma2.Gemma2Settings):
    local_rope: Rope = Rope()


def _layer(config: ModelConfig, weights: Weights, index: int) -> Layer:
    layer = gemma2.build_layer(config, weights, index)
    norm = partial(gemma.build_norm, config, weights, over=Axis.HEAD_DIM)
    norms = norm("query_norm", "self_attn.q_norm"), norm("key_norm", "self_attn.k_norm")
    return layer.replace(attention=layer.attention.replace(qk_norms=norms))


class AveragingConnector(struct.PyTreeNode):
    norm: RMSNorm
    projection: Linear

    def __call__(self, ops: Backend, patches: jax.Array) -> jax.Array:
        means = patches.mean(axis=1, dtype=jnp.float32).astype(patches.dtype)
        return self.projection(ops, self.norm(ops, means))


def _build_tower(config: ModelConfig, vision: Vision, weights: Weights) -> VisionTower:
    width, module = SizedAxis(vision.tower.embed), "multi_modal_projector"
    norm = weights.rms_norm(
        "vision_projection_norm", f"{module}.mm_soft_emb_norm", vision.tower.norm_epsilon, width
    )
    projection = Projection(
        "vision_projection",
        f"{module}.mm_input_projection_weight",
        Axis.EMBED,
        View(config.embed, transposed=True),
        suffix="",
        is_small=True,
    )
    connector = AveragingConnector(
        norm.replace(add_unit_offset=True), weights.linear(projection, inputs=width)
    )
    return siglip.build_tower(vision, weights, "vision_tower", connector)


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    ropes = tuple(config.settings.local_rope if each else config.rope for each in config.windows)
    decoder = gemma2.build_decoder(config, weights, _layer)
    tower = _build_tower(config, config.vision, weights) if config.vision else None
    return decoder.replace(layer_ropes=ropes, tower=tower)


def _parse_text(raw: dict[str, Any]) -> ModelConfig:
    raw = _DEFAULTS | raw
    check_supported(raw, use_bidirectional_attention=False)
    by_layer_type = raw.get("rope_parameters") or {}
    local = {
        "rope_theta": raw["rope_local_base_freq"],
        "rope_parameters": by_layer_type.get("sliding_attention"),
    }
    settings = Gemma3Settings.from_config(
        raw,
        activation=parse_activation(raw, "hidden_activation", default="gelu_pytorch_tanh"),
        local_rope=parse_rope(local),
    )
    raw |= {"rope_parameters": by_layer_type.get("full_attention")}
    config = llama.parse_shape(raw, GEMMA3_TEXT, settings)
    every = read_size(raw, "sliding_window_pattern", default=6)
    return replace(
        config,
        windows=parse_windows(raw, all_but_every(every, config.layers)),
        max_length=read_size(raw, "max_position_embeddings"),  # It already includes RoPE's scaling.
    )


def _parse_multimodal(raw: dict[str, Any]) -> ModelConfig:
    return replace(_parse_text(raw["text_config"]), family=GEMMA3)


def _parse_vision(raw: dict[str, Any], processor: dict[str, Any]) -> Vision:
    tower = siglip.parse_tower(raw.get("vision_config") or {})
    tokens_per_side = math.isqrt(read_size(raw, "mm_tokens_per_image", default=256))
    resample = processor.get("resample", Resampling.BILINEAR)
    return Vision(
        tower=tower,
        preprocessing=siglip.parse_preprocessing(processor, resample=resample),
        merged_patches=max(tower.patches_per_side // tokens_per_side, 1),
        placeholder=raw.get("image_token_index", 262144),
        prompt_format="gemma3",
        attends_both_ways=True,
    )


GEMMA3_TEXT = Family("gemma3_text", _parse_text, _build, Gemma3Settings, overflows_float16=True)
GEMMA3 = Family(
    "gemma3",
    _parse_multimodal,
    _build,
    Gemma3Settings,
    prefix_aliases=llama.MULTIMODAL_ALIASES + _VISION_ALIASES,
    ignored_labels=r"(model\.)?vision_tower\.(vision_model\.)?head\..*",  # SigLIP's own pooling.
    parse_vision=_parse_vision,
    vision_labels=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
    overflows_float16=True,
)
