"""What SIGTERM does to a command.

libtpu installs a handler that answers SIGTERM with a native stack trace, and Python's own handlers
wait for the main thread, which may be deep in a compile. So every thread blocks the signal, and
one thread waits for it.
"""

import faulthandler
import os
import signal
import termios
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_SHOW_CURSOR = b"\x1b[?25h"  # A progress bar hides it.
_STDIN, _STDERR = 0, 2
_MAX_WAIT_SECONDS = 1e6
_deadlines: list[float] = []
_actions: list[Callable[[], None]] = []  # The last action handles the signal.


def _quiet_exit() -> Callable[[], None]:
    """An action that leaves the terminal as it is now, and exits as if killed."""
    modes = termios.tcgetattr(_STDIN) if os.isatty(_STDIN) else None

    def leave() -> None:
        with suppress(OSError, termios.error):
            if modes and os.tcgetpgrp(_STDIN) == os.getpgrp():
                termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
            if os.isatty(_STDERR):
                os.write(_STDERR, _SHOW_CURSOR)
        os._exit(128 + signal.SIGTERM)

    return leave


def _wait_for_sigterm() -> None:
    while True:
        signal.sigwait({signal.SIGTERM})
        _actions[-1]()


def _watch_wakeup_pipe(reading_end: int) -> None:
    """Handles a SIGTERM that reached another thread, where Python writes it to this pipe."""
    while True:
        if os.read(reading_end, 1)[0] == signal.SIGTERM:
            _actions[-1]()


def install_sigterm_handler() -> None:
    """Makes SIGTERM a quiet exit. Call it on the main thread, before other threads start."""
    if _actions:
        return
    _actions.append(_quiet_exit())
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=_wait_for_sigterm, name="jetllama-sigterm", daemon=True).start()
    # A thread that had started already does not block the signal, and may be given it.
    reading_end, writing_end = os.pipe()
    os.set_blocking(writing_end, False)
    signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_watch_wakeup_pipe, args=[reading_end], daemon=True).start()


def on_sigterm(action: Callable[[], None]) -> None:
    """Replaces the quiet exit. The action may be called on any thread."""
    install_sigterm_handler()
    _actions.append(action)


def exit_within(seconds: float) -> None:
    """Ends the process with status 1 after this long, even if a thread never gives up the GIL.

    A later call can bring that forward, but cannot put it off.
    """
    now = time.monotonic()
    _deadlines.append(now + min(seconds, _MAX_WAIT_SECONDS))
    left = max(min(_deadlines) - now, 0.01)
    # faulthandler writes each thread's stack first, which could block on stderr.
    faulthandler.dump_traceback_later(left, exit=True, file=os.open(os.devnull, os.O_WRONLY))
