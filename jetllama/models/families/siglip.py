"""SigLIP's vision tower, which families that read images put in front of their decoders."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat

from jetllama.errors import ConfigError
from jetllama.models.config_json import check_supported, parse_activation, read_size
from jetllama.models.layers import UngatedFeedForward
from jetllama.models.tensors import SizedAxis, View
from jetllama.models.vision_tower import Connector, TowerLayer, VisionTower
from jetllama.models.weights import Projection, Weights
from jetllama.vision import CHANNELS, Color, Preprocessing, TowerShape, Vision

_small = partial(Projection, is_small=True)


def _build_layer(shape: TowerShape, weights: Weights) -> TowerLayer:
    embed, mlp = SizedAxis(shape.embed), SizedAxis(shape.mlp)
    linear = partial(weights.linear, inputs=embed, bias=True)
    norm = partial(weights.layer_norm, epsilon=shape.norm_epsilon, over=embed)
    return TowerLayer(
        norm("attention_norm", "layer_norm1"),
        linear(
            _small("query", "self_attn.q_proj", embed),
            _small("key", "self_attn.k_proj", embed),
            _small("value", "self_attn.v_proj", embed),
        ),
        linear(_small("output", "self_attn.out_proj", embed)),
        norm("mlp_norm", "layer_norm2"),
        UngatedFeedForward(
            linear(_small("up", "mlp.fc1", mlp)),
            linear(_small("down", "mlp.fc2", embed), inputs=mlp),
            shape.activation,
        ),
        shape.heads,
    )


def build_tower(vision: Vision, weights: Weights, label: str, connector: Connector) -> VisionTower:
    """`label` names the tower's module."""

    def under(name: str, module: str) -> Weights:
        return replace(weights, name_prefix=f"vision_{name}", label_prefix=f"{label}.{module}")

    shape, own = vision.tower, under("", "")
    embed, kernel = SizedAxis(shape.embed), (CHANNELS, shape.patch_size, shape.patch_size)
    patches = _small(
        "patches", "embeddings.patch_embedding", embed, View(shape.embed, kernel=kernel)
    )
    places = SizedAxis(shape.patches_per_side**2)
    return VisionTower(
        own.linear(patches, inputs=SizedAxis(CHANNELS * shape.patch_size**2), bias=True),
        own.parameter(
            Projection("positions", "embeddings.position_embedding.weight", places), columns=embed
        ),
        tuple(
            _build_layer(shape, under(f"{index}_", f"encoder.layers.{index}."))
            for index in range(shape.layers)
        ),
        own.layer_norm("norm", "post_layernorm", shape.norm_epsilon, over=embed),
        connector,
        vision,
    )


def parse_tower(raw: dict[str, Any]) -> TowerShape:
    """Reads `vision_config`."""
    check_supported(raw, num_channels=CHANNELS)
    shape = TowerShape(
        layers=read_size(raw, "num_hidden_layers", default=12),
        embed=read_size(raw, "hidden_size", default=768),
        mlp=read_size(raw, "intermediate_size", default=3072),
        heads=read_size(raw, "num_attention_heads", default=12),
        tile_size=read_size(raw, "image_size", default=224),
        patch_size=read_size(raw, "patch_size", default=16),
        activation=parse_activation(raw, "hidden_act", default="gelu_pytorch_tanh"),
        norm_epsilon=raw.get("layer_norm_eps", 1e-6),
    )
    if shape.embed % (2 * shape.heads) or not shape.patches_per_side:
        raise ConfigError("`vision_config` in config.json needs heads of an even size, and a patch")
    return shape


class _ColorSettings(BaseModel, allow_inf_nan=False):
    """What an image processor's settings say of colors, with the defaults of `transformers`."""

    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: Color | float = 0.5
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat = 0.5


def parse_preprocessing(processor: dict[str, Any], **own: Any) -> Preprocessing:
    """Reads the colors' scaling from an image processor's settings. `own` are the other fields."""
    settings = _ColorSettings.model_validate(processor)
    factor = settings.rescale_factor if settings.do_rescale else 1
    mean = np.broadcast_to(settings.image_mean if settings.do_normalize else 0, CHANNELS)
    deviation = np.broadcast_to(settings.image_std if settings.do_normalize else 1, CHANNELS)
    scale, offset = (factor / deviation).tolist(), (-mean / deviation).tolist()
    return Preprocessing(scale=scale, offset=offset, **own)
