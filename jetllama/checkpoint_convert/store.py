"""Reads our own checkpoints. docs/checkpoints.md describes the format; convert.py writes it."""

from typing import Any
from urllib.parse import quote

import jax
import tensorstore

from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index, interpreting, tensor_scheme
from jetllama.errors import ConfigError, first_line
from jetllama.files import Folder
from jetllama.models.config import ModelConfig
from jetllama.models.rope import Rope
from jetllama.quantization.array import Matrix, QuantizedArray
from jetllama.quantization.rounding import abstract_quantized
from jetllama.quantization.schemes import SCHEMES

MANIFEST = "jetllama.json"
FORMAT_VERSION = 1
PARTS = ("values", "scales", "offsets")
_INDEX_CACHE = "cache_pool#index"


def array_name(name: str, part: str) -> str:
    """Orbax reads a dot as nesting."""
    return f"{name.replace('.', '_')}_{part}"


class StoredCheckpoint(Checkpoint):
    side_files: Folder

    def __init__(self, folder: Folder) -> None:
        manifest = folder.json(MANIFEST)
        with interpreting(f"{folder.location}/{MANIFEST}"):
            if manifest["format_version"] > FORMAT_VERSION:
                raise ConfigError(
                    f"{folder.location} has format version {manifest['format_version']}, and this "
                    f"release reads up to {FORMAT_VERSION}; upgrade jetllama"
                )
            model = manifest["model"]
            self.config = ModelConfig(**{**model, "rope": Rope(**model["rope"])})
            self.scheme, self.origin = manifest["scheme"], manifest["converted_from"]
            if self.scheme not in (None, *SCHEMES):
                raise ConfigError(f"{folder.location} is stored as {self.scheme}; upgrade jetllama")
            self.side_files = folder.child(manifest["data"])
            self._groups = {name: manifest["groups"][name] for name in self.config.tensor_names()}
        # Without a cache of its index, each chunk costs a group's index again. Chunks are not kept.
        self._context = tensorstore.Context({_INDEX_CACHE: {"total_bytes_limit": 64 << 20}})

    def _array(self, name: str, part: str, shape: tuple[int, ...]) -> Any:
        """Lazy: slicing it reads nothing, and reading a slice fetches only the chunks under it."""
        group = f"{self.side_files.location}/{self._groups[name]}/"
        base = quote(group, safe=":/") if "://" in group else {"driver": "file", "path": group}
        spec = {
            "driver": "zarr",
            "kvstore": {"driver": "ocdbt", "base": base, "cache_pool": _INDEX_CACHE},
            "path": f"{array_name(name, part)}/",
            "fill_missing_data_reads": False,
            "recheck_cached_metadata": False,  # A data folder never changes.
            "recheck_cached_data": False,
        }
        return tensorstore.open(spec, read=True, shape=shape, context=self._context).result()

    def read(self, name: str, index: Index) -> Matrix:
        shape, scheme = self.config.shape(name), tensor_scheme(name, self.scheme)
        try:
            if scheme is None:
                return self._array(name, "values", shape)[index].read().result()
            shapes = jax.tree.leaves(abstract_quantized(shape, scheme))
            values, scales, *offsets = (
                self._array(name, p, s.shape) for p, s in zip(PARTS, shapes)
            )
            lazy = QuantizedArray(values, scales, offsets[0] if offsets else None, scheme, shape[1])
            return jax.tree.map(lambda array: array.read().result(), lazy[index[0], index[1]])
        except (ValueError, IndexError) as error:
            raise ConfigError(
                f"tensor {name} of {self.side_files.location} is missing or damaged "
                f"({first_line(error)[:120]}); copy or convert the checkpoint again"
            ) from error
