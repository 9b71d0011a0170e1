"""Orders a TPU slice's devices so that each is wired to the next, and the last to the first.

JAX's `mesh_utils` does this for 2x2 and 4x4 chips. For 2x4, 4x8 and the slices of v4 and v5p it
leaves steps of several links, and it fails on a set of devices that is not a box.
"""

import math
from collections.abc import Sequence
from typing import Any

Coordinates = tuple[int, ...]


def _snake(axes: Sequence[Sequence[int]]) -> list[Coordinates]:
    """A path through every point of a box, which turns back at the end of each line."""
    if not axes:
        return [()]
    line = _snake(axes[1:])
    return [
        (first, *rest)
        for number, first in enumerate(axes[0])
        for rest in (reversed(line) if number % 2 else line)
    ]


def _tour(axes: list[list[int]]) -> list[Coordinates]:
    """A closed path through every point of a box, or an open one if the box has no closed one.

    One axis of even length gives the rows, and a snake through the others gives the columns. The
    path winds down the rows, leaving out the first column, and comes home along that column.
    """
    even = next((axis for axis, values in enumerate(axes) if len(values) % 2 == 0), None)
    if even is None:
        return _snake(axes)
    rows = axes[even]
    columns = _snake(axes[:even] + axes[even + 1 :])
    outward = _snake([rows, range(1, len(columns))])
    homeward = [(row, 0) for row in reversed(rows)]
    path = [homeward[-1], *outward, *homeward[:-1]] if outward else homeward[::-1]
    return [(*columns[column][:even], row, *columns[column][even:]) for row, column in path]


def ring_order(devices: Sequence[Any]) -> list[Any]:
    """The devices in ring order. Non-TPUs, and chips that do not fill a box, keep their order.

    Only coordinates decide, so every host finds the same order.
    """
    if devices[0].platform != "tpu":
        return list(devices)
    chips = {tuple(device.coords) for device in devices}
    axes = [list(range(min(values), max(values) + 1)) for values in zip(*chips)]
    if math.prod(map(len, axes)) != len(chips):
        return list(devices)
    ring_index = {chip: number for number, chip in enumerate(_tour(axes))}
    return sorted(
        devices, key=lambda device: (ring_index[tuple(device.coords)], device.core_on_chip)
    )
