"""Resizes an image and cuts it into tiles, to the pixel as the model's own processor does."""

from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from jetllama.util.arrays import round_up
from jetllama.vision import Pixels, Vision

Size = tuple[int, int]  # Width and height.
_LONGEST_EDGE = 4096


class Grid(NamedTuple):
    """The tiles that come before the one that shows the whole image. There may be none."""

    rows: int = 0
    columns: int = 0

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1


def _with_longest_edge(size: Size, edge: int, multiple: int) -> Size:
    """Keeps the proportions, but for rounding the shorter edge up to a multiple."""
    width, height = size
    ratio = width / height
    shorter = int(edge / ratio) if width >= height else int(edge * ratio)
    shorter = max(round_up(shorter, multiple), 1)
    return (edge, shorter) if width >= height else (shorter, edge)


def _sizes(size: Size, vision: Vision) -> list[Size]:
    """The sizes that an image is given in turn, from its own to that in which it is cut."""
    settings, tile = vision.preprocessing, vision.tower.tile_size
    sizes = [size]
    if settings.longest_edge:
        sizes.append(_with_longest_edge(size, min(settings.longest_edge, _LONGEST_EDGE), 2))
    if settings.splits:
        width, height = _with_longest_edge(sizes[-1], round_up(max(sizes[-1]), tile), tile)
        sizes.append((max(width, tile), max(height, tile)))
    return sizes


def grid_for(size: Size, vision: Vision) -> Grid:
    (width, height), tile = _sizes(size, vision)[-1], vision.tower.tile_size
    has_grid = vision.preprocessing.splits and max(width, height) > tile
    return Grid(height // tile, width // tile) if has_grid else Grid()


def cut(image: Image.Image, vision: Vision) -> list[Pixels]:
    """The tiles of `grid_for`, row by row, and then the whole image as one."""
    grid, tile = grid_for(image.size, vision), vision.tower.tile_size
    resample = vision.preprocessing.resample
    for size in _sizes(image.size, vision)[1:]:
        image = image.resize(size, resample)
    corners = product(range(0, grid.rows * tile, tile), range(0, grid.columns * tile, tile))
    parts = [image.crop((left, top, left + tile, top + tile)) for top, left in corners]
    return [np.asarray(part) for part in (*parts, image.resize((tile, tile), resample))]
