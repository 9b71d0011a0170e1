"""The adapters that requests may name. They are all in the host's memory, ready for the device."""

import threading
import time
from collections.abc import Collection
from typing import Self

from jetllama.api.config import EngineConfig
from jetllama.checkpoint_convert.readers.peft import AdapterReader, PeftAdapter
from jetllama.errors import ConfigError, Param, UnknownModelError, flag
from jetllama.models.config import ModelConfig
from jetllama.runtime.client import AdapterInfo
from jetllama.step import Adapter
from jetllama.util.files import open_folder

MAX_ADAPTERS = 1024
MAX_NAME_LENGTH = 256
_NAMES_IN_A_MESSAGE = 10


class LoraRegistry:
    """Any thread may use it. A request keeps the adapter that it was given, whatever is unloaded."""

    def __init__(self, config: EngineConfig, model: ModelConfig, dtype: str) -> None:
        """Reads the adapters that the config names, and holds them as `dtype`."""
        self._config = config
        self._model = model
        self._dtype = dtype
        # This is replaced and never changed, so reading it needs no lock.
        self._adapters: dict[str, Adapter] = {}
        self._used_at: dict[str, float] = {}
        self._lock = threading.Lock()
        for name, path in config.adapter_paths().items():
            self.load(name, path)

    @classmethod
    def disabled(cls, model: ModelConfig) -> Self:
        """A registry that has no adapters, and refuses to load any."""
        return cls(EngineConfig(), model, dtype="float32")

    def load(self, name: str, source: str | AdapterReader, replaces: bool = False) -> None:
        """A string is a folder's location."""
        config = self._config
        if not config.lora_slots:
            raise ConfigError(
                f"adapters are off; start with {flag('lora')}, {flag('lora_dir')} or "
                f"{flag('max_loras')}"
            )
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise ConfigError(
                f"an adapter's name takes 1 to {MAX_NAME_LENGTH} printable characters"
            )
        with self._lock:
            if name in self._adapters and not replaces:
                raise ConfigError(f"the adapter {name!r} is already loaded; unload it first")
            if len(self._adapters.keys() | {name}) > MAX_ADAPTERS:
                raise ConfigError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit")
            reader = PeftAdapter(open_folder(source)) if isinstance(source, str) else source
            adapter = reader.read(name, self._model, self._dtype, config.max_lora_rank)
            self._used_at[name] = time.time()
            self._adapters = self._adapters | {name: adapter}

    def unload(self, name: str) -> None:
        with self._lock:
            self._find(name)
            self._adapters = {
                other: each for other, each in self._adapters.items() if other != name
            }
            del self._used_at[name]

    def _find(self, name: str) -> Adapter:
        adapters = self._adapters
        if name not in adapters:
            known = ", ".join(list(adapters)[:_NAMES_IN_A_MESSAGE]) or "none"
            more = ", and more" if len(adapters) > _NAMES_IN_A_MESSAGE else ""
            raise UnknownModelError(
                Param("lora"), f"{name!r:.80} is not served here; the adapters are: {known}{more}"
            )
        return adapters[name]

    def use(self, name: str) -> Adapter:
        """The adapter that a request names."""
        adapter = self._find(name)
        self._used_at[name] = time.time()
        return adapter

    def holds(self, adapter: Adapter) -> bool:
        return self._adapters.get(adapter.name) is adapter

    def describe(self, on_device: Collection[str]) -> list[AdapterInfo]:
        return [
            AdapterInfo(name, adapter.nbytes, name in on_device, self._used_at.get(name, 0.0))
            for name, adapter in self._adapters.items()
        ]
