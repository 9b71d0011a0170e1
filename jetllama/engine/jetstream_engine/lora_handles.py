"""LoRA adapters, as JetStream's adapter store asks for them.

The store copies an adapter's parameters for every slot at every insert, and needs all adapters to
have the same shapes. So the store is given only an integer handle, by which we find the real
parameters.
"""

import threading
from functools import lru_cache
from typing import Any

import numpy as np

from jetllama.checkpoint_convert.readers.peft import PeftAdapter
from jetllama.engine.layout import Layout
from jetllama.errors import ConfigError
from jetllama.step import Adapter
from jetllama.util.files import open_folder

_CACHED_PER_SLOT = 2  # Adapters cached in host memory. JetStream does not report unloads.


class LoraHandles:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._issued: list[tuple[str, bytes]] = []  # Each handle's path and digest.
        self._lock = threading.Lock()
        self._read_cached = lru_cache(_CACHED_PER_SLOT * layout.sequences)(self._read_unchanged)

    def issue(self, path: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and config that stand for the adapter at `path`."""
        peft = PeftAdapter(open_folder(path))
        key = (path, self._read(peft).digest)
        with self._lock:
            if key not in self._issued:
                self._issued.append(key)
            handle = self._issued.index(key)
        self._read_cached(*key)
        return {"handle": np.array([handle], np.int32)}, peft.settings.model_dump()

    def find(self, parameters: dict[str, Any]) -> Adapter:
        return self._read_cached(*self._issued[int(parameters["handle"][0])])

    def _read(self, peft: PeftAdapter) -> Adapter:
        layout = self._layout
        name = peft.folder.location
        return peft.read(name, layout.model, layout.backend.dtype, layout.max_lora_rank)

    def _read_unchanged(self, path: str, digest: bytes) -> Adapter:
        adapter = self._read(PeftAdapter(open_folder(path)))
        if adapter.digest != digest:
            raise ConfigError(f"the adapter {path} has changed since it was loaded; load it again")
        return adapter
