"""Starts the server's child processes. Each talks to its parent on stdin, and exits with it."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

_PR_SET_PDEATHSIG = 1


def start_child(
    module: str, *, sockets: Sequence[socket.socket] = (), quiet: bool = False
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Runs a module with the sockets' descriptors as arguments. Also returns its stdin socket."""
    descriptors = [each.fileno() for each in sockets]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # So it runs the same code.
        "OMP_NUM_THREADS": "1",  # NumPy needs no threads there.
    }
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, descriptors)],
            stdin=theirs.fileno(),
            stderr=subprocess.DEVNULL if quiet else None,
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the parent.
        )
    return process, ours


def link_to_parent() -> socket.socket:
    """The socket to the parent. On Linux the parent's exit kills this process, even if hung."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return socket.socket(fileno=0)
