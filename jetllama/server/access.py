"""Who may call a server that has no API key: programs and its own page, but no other page.

A browser lets any web page send requests to loopback. It names that page in `Origin`, unless the
page has made its own name resolve to this server (DNS rebinding), and then that name is in `Host`.
"""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from jetllama.errors import ForbiddenError

_LOCAL_NAMES = ("localhost", "*.localhost")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_remote(host: str) -> bool:
    """Whether `host` is an IP address other than loopback."""
    address = _address(host)
    return address is not None and not address.is_loopback


def _hostname(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


@dataclass(frozen=True)
class AccessPolicy:
    origins: Sequence[str] = ()  # Other web pages that may call the server.
    hosts: Sequence[str] = ()  # The server's names, as patterns. IP addresses are always allowed.
    remote: bool = False  # Whether clients may be on other machines.

    def check(self, client: str, host: str | None, origin: str | None) -> None:
        """Refuses a request by its client's address, or its `Host` or `Origin` header."""
        if is_remote(client) and not self.remote:
            raise ForbiddenError(
                "this server has no API key, so it answers only its own machine; start it with "
                "a key, or with --allow_anonymous"
            )
        if host is not None and not self._is_allowed_host(_hostname(f"//{host}")):
            raise ForbiddenError(
                f"this server has no API key, and is not known as {host!r:.100}; add that name "
                "to --allowed_hosts"
            )
        if origin is not None and not self._is_allowed_origin(origin.lower(), (host or "").lower()):
            raise ForbiddenError(
                f"this server has no API key, and the page at {origin!r:.100} may not call it; "
                "add that origin to --cors_origins"
            )

    def _is_allowed_host(self, name: str) -> bool:
        patterns = (*_LOCAL_NAMES, *self.hosts)
        return bool(_address(name)) or any(fnmatchcase(name, each) for each in patterns)

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        is_same_origin = origin in (f"http://{host}", f"https://{host}")
        return is_same_origin or origin in self.origins or "*" in self.origins


LOCAL_ONLY = AccessPolicy()
