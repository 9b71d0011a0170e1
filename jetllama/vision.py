"""How a model reads images. It imports no JAX.

An image is cut into square *tiles* of one size. The vision tower turns each tile into rows of
embeddings, which take the places of a run of placeholder tokens in the prompt.
"""

from typing import Literal, NamedTuple

import numpy as np
import pydantic
from numpy.typing import NDArray

CHANNELS = 3
Pixels = NDArray[np.uint8]  # [height, width, CHANNELS]
Color = tuple[pydantic.FiniteFloat, pydantic.FiniteFloat, pydantic.FiniteFloat]


class TowerShape(pydantic.BaseModel, extra="forbid", frozen=True):
    """A vision transformer, which reads a tile as a grid of patches."""

    layers: pydantic.PositiveInt
    embed: pydantic.PositiveInt
    mlp: pydantic.PositiveInt
    heads: pydantic.PositiveInt
    tile_size: pydantic.PositiveInt  # These two are in pixels, along a side.
    patch_size: pydantic.PositiveInt
    activation: str
    norm_epsilon: pydantic.FiniteFloat

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size


class Preprocessing(pydantic.BaseModel, extra="forbid", frozen=True):
    """What the checkpoint's image processor does."""

    resample: int = pydantic.Field(ge=0, le=5)  # One of Pillow's filters.
    scale: Color  # The tower takes `byte * scale + offset`.
    offset: Color
    longest_edge: pydantic.PositiveInt | None = None  # If set, an image is first scaled to it.
    splits: bool = False  # Whether an image is a grid of tiles and an overview, or just one tile.


class Vision(pydantic.BaseModel, extra="forbid", frozen=True):
    """Stored checkpoints hold these fields by name."""

    tower: TowerShape
    preprocessing: Preprocessing
    merged_patches: pydantic.PositiveInt  # A square with this many on a side becomes one token.
    placeholder: pydantic.NonNegativeInt  # The id of the token that a tile's row replaces.
    prompt_format: Literal["idefics3", "gemma3"]
    attends_both_ways: bool = False  # Whether each of a tile's tokens sees all of the others.

    @property
    def tile_tokens(self) -> int:
        return (self.tower.patches_per_side // self.merged_patches) ** 2


class Tile(NamedTuple):
    """A tile in a prompt, whose placeholders are at the positions from `start` up to `end`."""

    start: int
    end: int
    digest: bytes  # Of the pixels.
    pixels: Pixels
