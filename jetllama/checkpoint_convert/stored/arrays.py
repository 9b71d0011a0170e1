"""The arrays of a stored checkpoint, in every format version: their names, and how to open one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import tensorstore

from jetllama.errors import ConfigError, first_line

PARTS = ("values", "scales", "offsets")  # In the order of a QuantizedArray's leaves.
ORDER = "order"  # An extra part, which only a tensor with permuted columns has.
_INDEX_CACHE = "cache_pool#index"
_INDEX_CACHE_BYTES = 64 << 20


def array_name(tensor: str, part: str) -> str:
    """The key of one part of a tensor. It has no dot, which Orbax would read as nesting."""
    return f"{tensor.replace('.', '_')}_{part}"


class OrbaxGroups:
    """The Orbax checkpoints in a data folder, read through TensorStore."""

    def __init__(self, location: str) -> None:
        self._location = location
        # Without this cache, a group's index is read again for each chunk. Chunks are not cached.
        self._context = tensorstore.Context(
            {_INDEX_CACHE: {"total_bytes_limit": _INDEX_CACHE_BYTES}}
        )

    def open(self, group: str, name: str, shape: tuple[int, ...]) -> Any:
        """Opens an array lazily. Reading a slice of it fetches only the chunks that it overlaps."""
        path = f"{self._location}/{group}/"
        base = quote(path, safe=":/") if "://" in path else {"driver": "file", "path": path}
        spec = {
            "driver": "zarr",
            "kvstore": {"driver": "ocdbt", "base": base, "cache_pool": _INDEX_CACHE},
            "path": f"{name}/",
            "fill_missing_data_reads": False,
            "recheck_cached_metadata": False,  # A data folder never changes.
            "recheck_cached_data": False,
        }
        return tensorstore.open(spec, read=True, shape=shape, context=self._context).result()

    @contextmanager
    def reading(self, tensor: str) -> Iterator[None]:
        """Turns a failure to read into a message that names the tensor."""
        try:
            yield
        except (ValueError, IndexError) as error:
            raise ConfigError(
                f"tensor {tensor} of {self._location} is missing or damaged "
                f"({first_line(error)[:120]}); copy or convert the checkpoint again"
            ) from error
