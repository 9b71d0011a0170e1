"""Reads the user's lines: with editing, history and completion at a terminal, and plainly from a pipe."""

import re
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from jetllama.cli.terminal.printing import note
from jetllama.cli.terminal.session import COMMANDS, KEYS, Session
from jetllama.errors import JetllamaError
from jetllama.util.files import cache_folder


def _history() -> History:
    """Only its owner may read the file."""
    path = cache_folder() / "chat_history"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _line_reader() -> Callable[[], str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return input
    bindings = KeyBindings()
    bindings.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    note(f"{KEYS} /help lists the commands.")
    prompts: PromptSession[str] = PromptSession(
        "> ",
        prompt_continuation="  ",
        history=_history(),
        key_bindings=bindings,
        completer=WordCompleter(list(COMMANDS), pattern=re.compile(r"\S+")),
        complete_while_typing=False,
    )
    return prompts.prompt


def converse(session: Session) -> None:
    """Takes each line until the input ends."""
    read_line = _line_reader()
    while True:
        try:
            session.take(read_line())
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        except (JetllamaError, UnicodeError) as error:
            note(f"error: {error}")
