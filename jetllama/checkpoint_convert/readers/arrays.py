"""A trainer's JAX or NumPy arrays, by their Hugging Face names, read as a checkpoint or an adapter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.checkpoint_convert.checkpoint import (
    Checkpoint,
    Index,
    float_type,
    most_common_float_type,
)
from jetllama.checkpoint_convert.readers.tensor_files import (
    FileTensor,
    are_equal,
    index_by_label,
    read_view,
    tensors_as_stored,
)
from jetllama.checkpoint_convert.readers.unread import ROPE_BUFFERS
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.quantization.array import Matrix
from jetllama.util.arrays import Leaf

NamedArrays = Mapping[str, Any]


class _HostView(FileTensor):
    """Reads with no copy where it can, so what it gives must be copied before it is kept."""

    def read(self, index: Index) -> Leaf:
        return np.asarray(self.source)[index]


class _Copied(FileTensor):
    """Reads a copy. That of a JAX array stays on its devices."""

    def read(self, index: Index) -> Leaf:
        part = self.source[index]
        return jnp.copy(part) if isinstance(part, jax.Array) else np.array(part)


def list_arrays(arrays: NamedArrays, copied: bool = False) -> list[FileTensor]:
    for label, array in arrays.items():
        if not (isinstance(label, str) and isinstance(array, jax.Array | np.ndarray)):
            raise ConfigError(
                f"{label!r:.120} is a {type(array).__name__}; give a flat dict of JAX or NumPy arrays"
            )
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ConfigError(f"tensor {label} has been donated or deleted")
        if not float_type(array.dtype):
            raise ConfigError(
                f"tensor {label} is {array.dtype}; give floats, which are not quantized"
            )
    kind = _Copied if copied else _HostView
    return [kind(label, each.shape, each.dtype.name, each) for label, each in arrays.items()]


class ArrayCheckpoint(Checkpoint):
    """Takes exactly the tensors that the model has."""

    def __init__(self, config: ModelConfig, arrays: NamedArrays, copied: bool = True) -> None:
        """Unless they are `copied`, slices may be views of the caller's arrays."""
        self.config = config
        self._stored = stored = index_by_label(config, list_arrays(arrays, copied))
        self._tensors = tensors_as_stored(config, stored)
        if config.tied and not config.pooling:
            self._drop_tied_head()
        for name, tensor in self._tensors.items():
            if tensor.label not in stored:
                raise ConfigError(f"the new weights have no tensor {tensor.label}")
            self.check_shape(name, tensor.label, stored[tensor.label].shape, tensor.view)
        for label in sorted(stored.keys() - {tensor.label for tensor in self._tensors.values()}):
            if not label.endswith(ROPE_BUFFERS):
                raise ConfigError(f"the new weights have {label:.120}, which the model does not")
        self.dtype = most_common_float_type((each.dtype, each.shape) for each in stored.values())

    def _drop_tied_head(self) -> None:
        """A state dict names a tied matrix twice."""
        untied = replace(self.config, tied=False)
        embedding, head = untied.tensors["embedding"].label, untied.tensors["head"].label
        if given := self._stored.pop(head, None):
            other = self._stored.setdefault(embedding, given)
            if other.source is not given.source and not are_equal(other, given):
                raise ConfigError(f"{head} differs from {embedding}, and this model ties the two")

    def read(self, name: str, index: Index) -> Matrix:
        tensor = self._tensors[name]
        return read_view(self._stored[tensor.label], tensor.view, index)
