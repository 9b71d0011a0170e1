"""Each API key is a tenant. Tenants share the model, and nothing that one of them has sent."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from jetllama.errors import AuthenticationError, ConfigError, ForbiddenError
from jetllama.util.files import local_path
from jetllama.util.yaml_files import read_mapping

_NAME = re.compile(r"\w[\w.@-]{0,63}", re.ASCII)  # Nothing that could break a log line.


class Permission(StrEnum):
    ADAPTERS = "adapters"  # To load and unload LoRA adapters, and see which are in use.
    METRICS = "metrics"  # To see other tenants' names and figures.
    WEIGHTS = "weights"  # To replace the model's weights. Only a key that is marked so has it.


_OF_A_SOLE_USER = frozenset({Permission.ADAPTERS, Permission.METRICS})


class Tenant(NamedTuple):
    name: str  # For logs and metrics.
    permissions: frozenset[Permission] = frozenset()

    def require(self, permission: Permission) -> None:
        if permission not in self.permissions:
            raise ForbiddenError(
                f"this key lacks the `{permission}` permission, which --api_keys_file gives"
            )


ANONYMOUS = Tenant("", _OF_A_SOLE_USER)  # Every client of a server that has no key.
UNAUTHENTICATED = Tenant("")  # A caller that has shown no valid key.
NamedKey = tuple[str, Tenant]


def _digest(key: str) -> bytes:
    """The hash by which a key is looked up, so that a lookup's timing reveals nothing of keys."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _checked(key: str, whose: str) -> str:
    key = key.strip()  # A key that came from a file often ends in a newline.
    if not key:
        raise ConfigError(f"{whose} is empty; give one, or unset it to serve without")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"{whose} has a character that a header cannot carry; use plain ASCII")
    return key


def unnamed_keys(keys: Sequence[str]) -> list[NamedKey]:
    return [
        (_checked(key, "the API key"), Tenant(f"key-{number}"))
        for number, key in enumerate(keys, 1)
    ]


def _entry(number: int, name: str, entry: Any) -> NamedKey:
    """Parses an entry. Errors give its number, since an invalid name may really be a key."""
    fields = entry if isinstance(entry, dict) else {"key": entry}
    key = fields.get("key")
    permissions = fields.get("permissions") or []
    if not _NAME.fullmatch(name):
        raise ConfigError(f"the name of entry {number} must be up to 64 letters, digits and `._@-`")
    if not isinstance(key, str) or fields.keys() - {"key", "permissions"}:
        raise ConfigError(
            f"entry {number} must be `NAME: KEY`, or have a `key` and `permissions`; a key that "
            "starts with # needs quotes"
        )
    if not (
        isinstance(permissions, list) and all(each in list(Permission) for each in permissions)
    ):
        raise ConfigError(
            f"the `permissions` of entry {number} must be among [{', '.join(Permission)}]"
        )
    tenant = Tenant(name, frozenset(map(Permission, permissions)))
    return _checked(key, f"the key of entry {number}"), tenant


def read_keys_file(location: str) -> list[NamedKey]:
    try:
        entries = read_mapping(local_path(location), example="NAME: KEY")
        if not entries:
            raise ConfigError("it has no keys; add lines such as `NAME: KEY`")
        return [_entry(number, *each) for number, each in enumerate(entries.items(), 1)]
    except ConfigError as error:
        raise ConfigError(f"--api_keys_file={location}: {error}") from None


class Tenants:
    """A server's API keys. With none, everyone is `ANONYMOUS`. A sole key may do as much as they."""

    def __init__(self, keys: Iterable[NamedKey] = ()) -> None:
        self._by_digest: dict[bytes, Tenant] = {}
        names = set()
        for key, tenant in keys:
            if other := self._by_digest.get(_digest(key)):
                raise ConfigError(f"{other.name} and {tenant.name} have the same API key")
            if tenant.name in names:
                raise ConfigError(f"two API keys are named {tenant.name}; rename the file's")
            names.add(tenant.name)
            self._by_digest[_digest(key)] = tenant

    def __len__(self) -> int:
        return len(self._by_digest)

    def any_has(self, permission: Permission) -> bool:
        return any(permission in tenant.permissions for tenant in self._by_digest.values())

    def find(self, key: str) -> Tenant:
        if not self._by_digest:
            return ANONYMOUS
        tenant = self._by_digest.get(_digest(key), UNAUTHENTICATED)
        if tenant != UNAUTHENTICATED and len(self) == 1:
            return tenant._replace(permissions=tenant.permissions | _OF_A_SOLE_USER)
        return tenant

    def authenticate(self, key: str) -> Tenant:
        if (tenant := self.find(key)) != UNAUTHENTICATED:
            return tenant
        raise AuthenticationError(
            "the API key is missing or wrong; send `Authorization: Bearer KEY`"
        )
