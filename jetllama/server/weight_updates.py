"""Lets a marked key replace the weights, with a checkpoint from one folder."""

import asyncio
import logging

from jetllama.errors import ConfigError, ForbiddenError, Param, RequestError
from jetllama.runtime.client import EngineClient
from jetllama.server.allowed_folders import check_root, folder_under
from jetllama.server.tenants import Permission, Tenant, Tenants

logger = logging.getLogger(__name__)


def check_weights_dir(root: str | None, tenants: Tenants) -> None:
    check_root("weights_dir", root)
    if root and not tenants.any_has(Permission.WEIGHTS):
        raise ConfigError(
            "--weights_dir needs a key with the `weights` permission in --api_keys_file"
        )


async def update_weights(engine: EngineClient, root: str | None, tenant: Tenant, path: str) -> int:
    """Returns the new version, once every later request will get it."""
    if not root:
        raise ForbiddenError("weights can be updated only on a server with --weights_dir")
    tenant.require(Permission.WEIGHTS)
    if (folder := folder_under(root, path)) is None:
        raise RequestError(Param("path"), "is not a folder under the server's --weights_dir")
    try:
        version = await asyncio.wrap_future(engine.update_weights(folder))
    except ConfigError as error:
        raise RequestError(str(error)) from error
    logger.info("Version %d of the weights is from %r", version, folder)
    return version
