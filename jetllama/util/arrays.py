"""Sizes and padding, for NumPy and JAX arrays alike."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

HostArray: TypeAlias = NDArray[Any]
# A pytree leaf that may be a NumPy array, a JAX array or only the shape of one.
Leaf: TypeAlias = Any
AnyArray = TypeVar("AnyArray", bound=Any)  # A NumPy or JAX array.
Size = TypeVar("Size", bound=Any)  # An integer, or an array of them.


def ceil_div(size: Size, unit: int) -> Size:
    count: Size = -(-size // unit)
    return count


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def pad_to(array: AnyArray, *shape: int) -> AnyArray:
    """Appends zeros along the leading axes, up to `shape`."""
    widths = [(0, want - have) for want, have in zip(shape, array.shape)]
    if not any(after for _, after in widths):
        return array
    widths += [(0, 0)] * (array.ndim - len(shape))
    padded: AnyArray = array.__array_namespace__().pad(array, widths)
    return padded


def concatenate(parts: Sequence[AnyArray]) -> AnyArray:
    """Joins arrays where they are, on the host or on a device."""
    on_device = (part for part in parts if not isinstance(part, np.ndarray))
    joined: AnyArray = next(on_device, parts[0]).__array_namespace__().concatenate(parts)
    return joined
