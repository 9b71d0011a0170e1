"""A checkpoint that refuses, as it is read, any tensor that is not finite."""

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index
from jetllama.errors import ConfigError
from jetllama.quantization.array import Matrix
from jetllama.quantization.schemes import Formats
from jetllama.util.arrays import HostArray, Leaf


def _extremes(array: HostArray) -> HostArray:
    """The largest positive and negative floats, by their bits. NumPy is slow to test bfloat16."""
    size = array.dtype.itemsize
    largest = [array.view(f"{kind}{size}").max(keepdims=True).view(array.dtype) for kind in "iu"]
    return np.concatenate(largest)


def _is_finite(leaf: Leaf, dtype: np.dtype) -> bool:
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return True
    if isinstance(leaf, jax.Array):
        return bool(jnp.isfinite(leaf.astype(dtype)).all())
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(_extremes(leaf).astype(np.float32).astype(dtype)).all())


class FiniteCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, dtype: np.dtype) -> None:
        """Values must stay finite in `dtype`."""
        self.config = base.config
        self.scheme = base.scheme
        self._base = base
        self._dtype = dtype

    def stored_formats(self) -> Formats:
        return self._base.stored_formats()

    def column_order(self, name: str) -> HostArray:
        return self._base.column_order(name)

    def read(self, name: str, index: Index) -> Matrix:
        part = self._base.read(name, index)
        if not all(_is_finite(leaf, self._dtype) for leaf in jax.tree.leaves(part)):
            label = self.config.tensors[name].label
            raise ConfigError(f"tensor {label} holds values that are not finite in {self._dtype}")
        return part
