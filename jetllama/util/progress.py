"""Progress bars, on stderr."""

import logging
import threading
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")
logger = logging.getLogger(__name__)


def track(items: Collection[T], description: str) -> Generator[T, None, None]:
    """Yields `items` under a bar; with no terminal to draw on, logs one line instead."""
    console = Console(stderr=True)
    if not console.is_terminal:
        logger.info("%s (%d steps)", description, len(items))
        yield from items
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, description=description)


@contextmanager
def progress_bar(
    description: str, total: int, *, done: int = 0, wanted: bool = True
) -> Iterator[Callable[[], None]]:
    """Gives a function to call as each item ends. The bar is drawn only on a terminal.

    Only the main thread draws, since two bars at once would garble each other.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (wanted and on_main_thread and (console := Console(stderr=True)).is_terminal):
        yield lambda: None
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total, completed=done))
