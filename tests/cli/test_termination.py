"""SIGTERM to a command that is not a server, and the REPL's help."""

import signal
import subprocess
import sys

import pytest

from tests.processes import SMALL, jetllama

pytestmark = pytest.mark.slow
# As libtpu does, the command installs a native handler that prints a stack, and then computes.
BUSY = """
import faulthandler, hashlib, signal
from jetllama.cli import main
def busy(*_):
    import numpy
    faulthandler.register(signal.SIGTERM)
    print("BUSY", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
main._run = busy
main.main(["plan"])
"""


def test_sigterm_is_quiet_under_a_native_handler_and_in_a_long_native_call():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BUSY], **pipes) as process:
        try:
            assert process.stdout.readline() == "BUSY\n"
            process.terminate()
            assert process.communicate(timeout=30) == ("", "")
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM


def test_help_is_not_sent_to_the_model(tiny):
    done = jetllama("chat", tiny, *SMALL, input="/help\n")
    assert (done.returncode, done.stdout) == (0, "") and "/reset" in done.stderr
