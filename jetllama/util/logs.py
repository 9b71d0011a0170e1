"""Log lines, on stderr: plain text, or one JSON object to a line."""

import json
import logging
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

_MOST_WAITING = 10_000  # Lines. Later ones are dropped.


class _JsonFormatter(logging.Formatter):
    """A record's `extra={"fields": ...}` become keys of the object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
            **getattr(record, "fields", {}),
        }
        return json.dumps(entry)


def configure(level: str, form: str) -> None:
    """Other libraries stay at `warning` or above, since their debug lines may quote a request."""
    number = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if form == "json" else logging.Formatter())
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("jetllama").setLevel(number)
    logging.captureWarnings(form == "json")


def current() -> tuple[str, str]:
    """What to give `configure` in a child process, so that it logs as this one does."""
    level = logging.getLogger("jetllama").getEffectiveLevel()
    is_json = any(isinstance(each.formatter, _JsonFormatter) for each in logging.root.handlers)
    return logging.getLevelName(level), "json" if is_json else "text"


class _DroppingHandler(QueueHandler):
    def __init__(self, lines: "queue.Queue[logging.LogRecord]") -> None:
        super().__init__(lines)
        self._lines = lines

    def enqueue(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MOST_WAITING:
            self._lines.put_nowait(record)


@contextmanager
def in_background() -> Iterator[None]:
    """Writes lines on a thread of their own, so that an unread stderr stalls no request."""
    root = logging.getLogger()
    handlers = root.handlers
    lines: queue.Queue[logging.LogRecord] = queue.Queue()
    writer = QueueListener(lines, *handlers, respect_handler_level=True)
    writer.start()
    root.handlers = [_DroppingHandler(lines)]
    try:
        yield
    finally:
        root.handlers = handlers
        writer.stop()
