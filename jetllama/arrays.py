"""Sizes and padding, for NumPy and JAX arrays alike."""

from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any  # A NumPy array on the host, or a JAX array or tracer.
Size = TypeVar("Size", bound=Any)  # An integer, or an array of them.


def ceil_div(size: Size, unit: int) -> Size:
    count: Size = -(-size // unit)
    return count


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def pad_to(array: Array, *shape: int) -> Array:
    """Appends zeros along the leading axes, up to `shape`."""
    widths = [(0, want - have) for want, have in zip(shape, array.shape)]
    if not any(after for _, after in widths):
        return array
    return array.__array_namespace__().pad(array, widths + [(0, 0)] * (array.ndim - len(shape)))
