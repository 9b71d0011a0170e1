"""The outside is played by a listener of our own, on a loopback address that is not allowed."""

import os
import select
import socket
import subprocess
import sys

import pytest

from tests import loopback
from tests.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127/8, and the shim")
OUTSIDE = "127.0.0.2"
CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])))"
# With -S there is no `sitecustomize`, so only the shim stands between these calls and libc.
SHIM_ALONE = "-S"


@pytest.fixture
def outside():
    with socket.create_server((OUTSIDE, 0)) as listener:
        yield listener


def was_reached(listener):
    return bool(select.select([listener], [], [], 0)[0])


def python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, cwd=ROOT)


def assert_refused_once(start):
    (refusal,) = loopback.take_refusals()
    assert refusal.startswith(start)


def test_the_test_process_is_refused(outside):
    with pytest.raises(ConnectionRefusedError, match="tests may not contact"):
        socket.create_connection(outside.getsockname())
    assert_refused_once(f"socket.connect {OUTSIDE}")
    assert not was_reached(outside)


@pytest.mark.parametrize("env", [None, {}], ids=["inherited", "empty"])
@pytest.mark.parametrize(("flags", "call"), [([], "socket.connect"), ([SHIM_ALONE], "connect")])
def test_a_child_is_refused_whatever_its_environment(outside, env, flags, call):
    done = python(*flags, "-c", CONNECT, *outside.getsockname(), env=env)
    assert "ConnectionRefusedError" in done.stderr and not was_reached(outside)
    assert_refused_once(f"{call} {OUTSIDE}")


@pytest.mark.parametrize("flags", [[], [SHIM_ALONE]], ids=["hook", "shim"])
def test_loopback_is_let_through(flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        done = python(*flags, "-c", CONNECT, "localhost", listener.getsockname()[1])
        assert done.returncode == 0 and was_reached(listener)


@pytest.mark.parametrize(("flags", "prefix"), [([], "socket."), ([SHIM_ALONE], "")])
@pytest.mark.parametrize(("call", "data"), [("sendto", "b'x'"), ("sendmsg", "[b'x'], [], 0")])
def test_datagrams_are_refused(flags, prefix, call, data):
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((OUTSIDE, 0))
        sender = "socket.socket(type=socket.SOCK_DGRAM)"
        python(*flags, "-c", f"import socket; {sender}.{call}({data}, {listener.getsockname()})")
        assert not was_reached(listener)
    assert_refused_once(f"{prefix}{call} {OUTSIDE}")


@pytest.mark.parametrize(("flags", "prefix"), [([], "socket."), ([SHIM_ALONE], "")])
def test_a_name_that_is_not_allowed_is_not_looked_up(flags, prefix):
    env = {**os.environ, loopback.HOSTS: "127.0.0.1"}
    done = python(*flags, "-c", "import socket; socket.getaddrinfo('localhost', 0)", env=env)
    assert done.returncode == 1
    assert_refused_once(f"{prefix}getaddrinfo localhost")


def test_grpcs_native_client_is_refused(outside):
    script = "import grpc, sys; grpc.insecure_channel(sys.argv[1]).unary_unary('/a/b')(b'', 60)"
    done = python("-c", script, "{}:{}".format(*outside.getsockname()))
    assert "UNAVAILABLE" in done.stderr and not was_reached(outside)
    assert_refused_once(f"connect {OUTSIDE}, by native code")


def test_a_download_is_let_through(outside):
    done = python("-c", CONNECT, *outside.getsockname(), env=loopback.download_environment())
    assert done.returncode == 0 and was_reached(outside)


def test_a_swallowed_refusal_fails_that_test_and_no_other(outside, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "from tests import loopback\ndef pytest_configure(config): loopback.install(config)"
    )
    (tmp_path / "test_two.py").write_text(
        "import contextlib, socket\n"
        "def test_swallows():\n"
        f"    with contextlib.suppress(OSError): socket.create_connection({outside.getsockname()})\n"
        "def test_innocent(): assert socket.getaddrinfo('localhost', 0)\n"
    )
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", tmp_path, env=env)
    assert "1 failed, 1 passed" in done.stdout and "::test_swallows" in done.stdout, done.stdout
    assert f"socket.connect {OUTSIDE}" in done.stdout and not was_reached(outside)
