"""Progress bars, on stderr."""

import logging
from collections.abc import Collection, Generator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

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
