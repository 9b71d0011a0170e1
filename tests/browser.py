"""A real browser, which can reach only loopback."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.loopback import environment_without_ipv6

_CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_NO_NETWORK = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
needs_chromium = pytest.mark.skipif(not _CHROMIUM, reason="needs chromium")
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=_CHROMIUM, args=_NO_NETWORK, env=environment_without_ipv6()
        )
