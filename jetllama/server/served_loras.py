"""What clients may do with LoRA adapters: list them, and load and unload those of one folder."""

import asyncio
import logging
from collections.abc import Sequence

from jetllama.api.config import EngineConfig
from jetllama.errors import ConfigError, Param, RequestError
from jetllama.runtime.client import AdapterInfo, EngineClient
from jetllama.server.allowed_folders import check_root, folder_under
from jetllama.server.tenants import Permission, Tenant

logger = logging.getLogger(__name__)


def check_adapter_flags(config: EngineConfig, base_names: Sequence[str]) -> None:
    for name in config.adapter_paths():
        if name in base_names:
            raise ConfigError(f"--lora gives an adapter the name of the base model, {name!r}")
    check_root("lora_dir", config.lora_dir)


class ServedLoras:
    """With adapters off there are none, and every change is refused."""

    def __init__(
        self,
        engine: EngineClient | None = None,
        config: EngineConfig | None = None,
        base_names: Sequence[str] = (),
    ) -> None:
        self._engine = engine if config and config.lora_slots else None
        self._root = config.lora_dir if config else None
        self._base_names = base_names

    @property
    def on(self) -> bool:
        return self._engine is not None

    async def describe(self, tenant: Tenant) -> list[AdapterInfo]:
        """When an adapter was last used tells of others' work, so not every tenant is told."""
        described = await asyncio.wrap_future(self._engine.list_adapters()) if self._engine else []
        if Permission.ADAPTERS in tenant.permissions:
            return described
        return [each._replace(on_device=False, used_at=0.0) for each in described]

    async def load(self, tenant: Tenant, name: str, path: str) -> None:
        engine, root = self._changeable(tenant)
        if name in self._base_names:
            raise RequestError(Param("lora"), "is the name of the base model; choose another")
        folder = folder_under(root, path)
        if folder is None:  # The same words whatever is there, so that they tell of no other file.
            raise RequestError(Param("lora_path"), "is not a folder under the server's --lora_dir")
        try:
            await asyncio.wrap_future(engine.change_adapter(name, folder))
        except ConfigError as error:
            raise RequestError(str(error)) from error
        logger.info("Loaded the adapter %r from %r", name, folder)

    async def unload(self, tenant: Tenant, name: str) -> None:
        engine, _ = self._changeable(tenant)
        await asyncio.wrap_future(engine.change_adapter(name, None))
        logger.info("Unloaded the adapter %r", name)

    def _changeable(self, tenant: Tenant) -> tuple[EngineClient, str]:
        tenant.require(Permission.ADAPTERS)
        if not (self._engine and self._root):
            raise RequestError(
                "adapters can be loaded and unloaded only on a server with --lora_dir"
            )
        return self._engine, self._root
