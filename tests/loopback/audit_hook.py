"""The guard for Python's sockets. Children load a copy of this file as `sitecustomize`."""

import os
import sys

HOSTS = "LOOPBACK_GUARD_HOSTS"  # Those allowed, between commas. Empty turns the guard off.
RECORD = "LOOPBACK_GUARD_RECORD"  # A file, which gets a line for each refusal.
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")


def _is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()


def refuse_outside(event: str, arguments: tuple) -> None:
    if event in _SENDS and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in _LOOKUPS:
        host = arguments[0]
    else:
        return
    allowed = os.environ.get(HOSTS)
    if not (allowed and host and isinstance(host, str | bytes)):  # Netlink's address is a number.
        return
    host = os.fsdecode(host).removeprefix("::ffff:").partition("%")[0]
    if host in allowed.split(",") or (event in _LOOKUPS and _is_address(host)):
        return  # Looking up an address asks nobody.
    with open(os.environ[RECORD], "a") as record:
        print(f"{event} {host}, by Python process {os.getpid()}", file=record)
    raise ConnectionRefusedError(f"tests may not contact {host}")


if __name__ == "sitecustomize":
    sys.addaudithook(refuse_outside)
