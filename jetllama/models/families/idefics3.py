"""Idefics 3 and SmolVLM: a Llama behind SigLIP's tower, which reads an image as a grid of tiles."""

from typing import Any

import jax
from flax import struct
from PIL.Image import Resampling

from jetllama.errors import ConfigError
from jetllama.kernels.backend import Backend
from jetllama.models.config import Family, ModelConfig
from jetllama.models.config_json import check_supported, read_size
from jetllama.models.decoder import Decoder
from jetllama.models.families import llama, siglip
from jetllama.models.layers import Linear
from jetllama.models.tensors import Axis, SizedAxis
from jetllama.models.weights import Projection, Weights
from jetllama.vision import Vision

# A multimodal config leaves out whatever has its default.
_TEXT_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_TOWER_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
_DEFAULT_TILES_PER_EDGE = 4


class ConcatenatingConnector(struct.PyTreeNode):
    """Projects a token's patches side by side, which is known as a pixel shuffle."""

    projection: Linear

    def __call__(self, ops: Backend, patches: jax.Array) -> jax.Array:
        return self.projection(ops, patches.reshape(len(patches), -1))


def _build(config: ModelConfig, weights: Weights) -> Decoder:
    decoder = llama.build_decoder(config, weights, llama.llama_layer)
    if (vision := config.vision) is None:
        return decoder
    label = "model.connector.modality_projection.proj"
    projection = weights.linear(
        Projection("vision_projection", label, Axis.EMBED, is_small=True),
        inputs=SizedAxis(vision.merged_patches**2, vision.tower.embed),
    )
    connector = ConcatenatingConnector(projection)
    return decoder.replace(
        tower=siglip.build_tower(vision, weights, "model.vision_model", connector)
    )


def _parse_config(raw: dict[str, Any]) -> ModelConfig:
    text = _TEXT_DEFAULTS | raw["text_config"]
    text["tie_word_embeddings"] = raw.get("tie_word_embeddings")
    check_supported(text, model_type="llama", hidden_act="silu")
    return llama.parse_shape(text, IDEFICS3, llama.LlamaSettings.from_config(text))


def _parse_vision(raw: dict[str, Any], processor: dict[str, Any]) -> Vision:
    tower = siglip.parse_tower(_TOWER_DEFAULTS | raw["vision_config"])
    merged = read_size(raw, "scale_factor", default=2)
    tile_size = processor.get("max_image_size", {}).get("longest_edge", tower.tile_size)
    if tile_size != tower.tile_size or tower.patches_per_side % merged:
        raise ConfigError(
            f"unsupported architecture: tiles of {tile_size!r:.20} pixels, with a `scale_factor` of "
            f"{merged}, do not suit a vision tower that takes {tower.tile_size}"
        )
    size = processor.get("size", {"longest_edge": _DEFAULT_TILES_PER_EDGE * tile_size})
    return Vision(
        tower=tower,
        preprocessing=siglip.parse_preprocessing(
            processor,
            resample=processor.get("resample", Resampling.LANCZOS),
            longest_edge=size["longest_edge"] if processor.get("do_resize", True) else None,
            splits=processor.get("do_image_splitting", True),
        ),
        merged_patches=merged,
        placeholder=raw.get("image_token_id", 128257),
        prompt_format="idefics3",
    )


IDEFICS3 = Family(
    "idefics3",
    _parse_config,
    _build,
    llama.LlamaSettings,
    prefix_aliases=(("model.text_model.", "model."),),
    parse_vision=_parse_vision,
    vision_labels=r"model\.(vision_model|connector)\..*",
)
