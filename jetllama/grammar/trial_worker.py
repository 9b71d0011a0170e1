"""The process that tries grammars out. `trials.py` starts it, and says why.

Its stdin is a socket. That brings a vocabulary first, and then another socket for each trial.
"""

import os
import pickle
import resource
import signal
import socket
from contextlib import suppress

import psutil

from jetllama.errors import RequestError
from jetllama.grammar.compiler import Compiler
from jetllama.util.children import link_to_parent

TRIAL_SECONDS = 1.0  # Processor time, so that a busy machine gives the same result.
TRIAL_BYTES = 512 << 20
READY = b"r"
STARTED = b"s"
SURVIVED = b"!"


def _limit_this_process() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # A lower limit holds already, or the system has none.
        most = psutil.Process().memory_info().vms + TRIAL_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    signal.setitimer(signal.ITIMER_PROF, TRIAL_SECONDS)  # Its signal ends the process.


def _trial(compiler: Compiler, channel: socket.socket) -> None:
    spec = pickle.loads(channel.makefile("rb").read())
    channel.sendall(STARTED)
    _limit_this_process()
    with suppress(RequestError):  # The server will meet the same error, at no greater cost.
        compiler.compile(spec)
    channel.sendall(SURVIVED)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children leave no zombies.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The server may need us while it drains.
    control = link_to_parent()
    compiler = Compiler(pickle.load(control.makefile("rb")))
    control.sendall(READY)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:  # Until the server has gone.
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    _trial(compiler, channel)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
