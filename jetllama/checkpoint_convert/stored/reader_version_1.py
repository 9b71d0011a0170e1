"""Checkpoints in format version 1, which are all Llamas and have no checksums.

This file's reading of the format must never change. tests/released has samples of it.
"""

from typing import Any

import jax
import numpy as np

from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index, float_type
from jetllama.checkpoint_convert.stored.arrays import PARTS, OrbaxGroups, array_name
from jetllama.errors import ConfigError
from jetllama.models.config import ModelConfig
from jetllama.models.families.llama import LLAMA
from jetllama.models.rope import Rope
from jetllama.quantization.array import Matrix
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import INT8_PER_CHANNEL, SCHEMES, Scheme
from jetllama.util.files import Folder

_MODEL_FIELDS = (
    *("layers", "embed", "mlp", "heads", "kv_heads", "head_dim"),
    *("vocab", "max_length", "norm_epsilon", "tied"),
)
_ROPE_FIELDS = ("theta", "kind", "factor", "low", "high", "original_length")


class Version1Checkpoint(Checkpoint):
    def __init__(self, folder: Folder, manifest: dict[str, Any]) -> None:
        model = manifest["model"]
        self.config = ModelConfig(
            family=LLAMA,
            rope=Rope(**{name: model["rope"][name] for name in _ROPE_FIELDS}),
            **{name: model[name] for name in _MODEL_FIELDS},
        )
        self.scheme = manifest["scheme"]
        if self.scheme not in (None, *SCHEMES):
            raise ConfigError(f"{folder.location} is stored as {self.scheme}, which is no scheme")
        self.origin = manifest["converted_from"]
        self.side_files = folder.child(manifest["data"])
        self._groups = OrbaxGroups(self.side_files.location)
        self._group_of = {name: manifest["groups"][name] for name in self.config.tensors}

    def open_weights(self) -> None:
        if self.scheme is None:
            corner = self.read("embedding", (slice(0, 1), slice(0, 1)))
            self.dtype = float_type(np.asarray(corner).dtype) or self.dtype

    def _scheme_of(self, name: str) -> Scheme | None:
        if self.scheme is None or name.endswith("_norm"):
            return None
        return INT8_PER_CHANNEL if name in ("embedding", "head") else SCHEMES[self.scheme]

    def _open(self, name: str, part: str, shape: tuple[int, ...]) -> Any:
        return self._groups.open(self._group_of[name], array_name(name, part), shape)

    def read(self, name: str, index: Index) -> Matrix:
        shape, scheme = self.config.shape(name), self._scheme_of(name)
        with self._groups.reading(name):
            if scheme is None:
                return self._open(name, "values", shape)[index].read().result()
            leaves, structure = jax.tree.flatten(abstract_quantized(shape, scheme))
            unread = [self._open(name, part, leaf.shape) for part, leaf in zip(PARTS, leaves)]
            rows, columns = index
            wanted = jax.tree.unflatten(structure, unread)[rows, columns]
            return jax.tree.map(lambda array: array.read().result(), wanted)
