"""A checkpoint with a LoRA adapter added into its weights, as they are read."""

from copy import copy

import numpy as np

from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index
from jetllama.checkpoint_convert.readers.peft import PeftAdapter
from jetllama.errors import ConfigError, flag
from jetllama.quantization.array import Matrix


class MergedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, adapter: PeftAdapter) -> None:
        if base.scheme:
            raise ConfigError(
                f"an adapter cannot be merged into weights that are stored as {base.scheme}; give "
                f"the unquantized base, or serve the two with {flag('lora')}=NAME=PATH"
            )
        self.config = base.config
        self.dtype = base.dtype
        self.side_files = base.side_files
        self._base = base
        self._factors = adapter.read_factors(base.config, np.float32, max_rank=None)
        self._keeps_dtypes = False

    def in_stored_dtypes(self) -> "MergedCheckpoint":
        """A copy that rounds the merged weights from float32 to the dtypes that the base stores."""
        rounded = copy(self)
        rounded._keeps_dtypes = True
        return rounded

    def open_weights(self) -> None:
        self._base.open_weights()
        self.config = self._base.config
        self.dtype = self._base.dtype

    def read(self, name: str, index: Index) -> Matrix:
        part = self._base.read(name, index)
        if name not in self._factors:
            return part
        a, b = self._factors[name]
        rows, columns = index
        weight = np.asarray(part)
        merged = weight.astype(np.float32) + b[rows] @ a[:, columns]
        return merged.astype(weight.dtype) if self._keeps_dtypes else merged
