"""Fails any test that reaches beyond this machine, from its own process or from a child.

An attempt is refused, and is also recorded in a file, so that a test fails even if it swallows the
error. Two hooks share one list of allowed hosts, and children inherit both from the environment:

- `audit_hook.py` sees Python's sockets, on any system.
- `shim.c` is preloaded on Linux, and sees native code too: libtpu, gRPC, TensorStore and Ray.
  It cannot join a process that has started, so it covers the test process only under xdist.

Neither sees static binaries, raw system calls, reverse lookups, a proxy on loopback, or a
grandchild whose parent clears its environment. They catch mistakes, and are not a sandbox.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.loopback import audit_hook
from tests.loopback.audit_hook import HOSTS, RECORD

HERE = Path(__file__).parent
_SHIM_NAME = "loopback_shim.so"


def local_hosts() -> list[str]:
    """This machine's names and addresses.

    The rest of 127/8 is left out: a DNS forwarder may live there, and the guard's own tests use it
    to stand for the outside. Debian gives the machine's name to 127.0.1.1.
    """
    hosts = ["localhost", socket.gethostname(), "127.0.0.1", "127.0.1.1", "0.0.0.0", "::1", "::"]
    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                hosts.append(each.address.partition("%")[0])
    return hosts


def download_environment() -> dict[str, str]:
    """The one exception: a child with this environment may reach anything, to download a model."""
    return {**os.environ, HOSTS: ""}


def environment_without_ipv6() -> dict[str, str]:
    """For Chromium, which no flag keeps from probing an outside IPv6 address."""
    return {**os.environ, "LOOPBACK_GUARD_NO_IPV6": "1"}


def take_refusals() -> list[str]:
    """What has been refused since the last call."""
    record = Path(os.environ[RECORD])
    if not record.exists():
        return []
    taken = record.replace(record.with_suffix(".taken"))
    return list(dict.fromkeys(taken.read_text().splitlines()))


def _prepend(variable: str, value: object) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(value), os.environ.get(variable)]))


def _preload_shim(folder: Path) -> None:
    """Compiled once, by the first process; xdist's workers find it in their environment."""
    if sys.platform != "linux" or _SHIM_NAME in os.environ.get("LD_PRELOAD", ""):
        return
    shim = folder / _SHIM_NAME
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "shim.c", "-o", shim, "-ldl"], check=True)
    _prepend("LD_PRELOAD", shim)
    _prepend("ASAN_OPTIONS", "verify_asan_link_order=0")  # It wants to be the first library.


def _guard_explicit_environments(hook_folder: Path) -> None:
    """Adds the guard to any `env` that this process gives a child."""
    names = (HOSTS, RECORD, "LD_PRELOAD", "ASAN_OPTIONS")
    guard = {name: os.environ[name] for name in names if name in os.environ}
    guard["PYTHONPATH"] = str(hook_folder)
    start = subprocess.Popen.__init__

    def start_guarded(self, *arguments, env=None, **options):
        start(self, *arguments, env=None if env is None else {**guard, **env}, **options)

    subprocess.Popen.__init__ = start_guarded


class _FailOnRefusal:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        """Runs after each test's setup, call and teardown."""
        report = yield
        if refused := take_refusals():
            message = "\n  ".join(["Tests may not reach beyond loopback. Refused:", *refused])
            if report.failed:
                report.sections.append(("loopback guard", message))
            else:
                report.outcome = "failed"
                report.longrepr = message
                vars(report).pop("wasxfail", None)
        return report


def install(config: pytest.Config) -> None:
    """Guards this process and all that it starts. Each xdist worker keeps a record of its own."""
    folder = Path(tempfile.mkdtemp(prefix="loopback-guard-"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    os.environ[HOSTS] = ",".join(local_hosts())
    os.environ[RECORD] = str(folder / "refused")
    shutil.copy(audit_hook.__file__, folder / "sitecustomize.py")
    _prepend("PYTHONPATH", folder)
    _preload_shim(folder)
    _guard_explicit_environments(folder)
    sys.addaudithook(audit_hook.refuse_outside)
    config.pluginmanager.register(_FailOnRefusal())
