"""Log lines, on stderr: plain text, or one JSON object to a line."""

import json
import logging
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener

_MAX_QUEUED_LINES = 10_000  # Later lines are dropped.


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


def configure(level: str, log_format: str) -> None:
    """Sets up logging. Other libraries stay at `warning` or above, since they may log requests."""
    number = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else logging.Formatter())
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("jetllama").setLevel(number)
    logging.captureWarnings(log_format == "json")


def current() -> tuple[str, str]:
    """The arguments for `configure` that make a child process log as this one does."""
    level = logging.getLogger("jetllama").getEffectiveLevel()
    is_json = any(isinstance(each.formatter, _JsonFormatter) for each in logging.root.handlers)
    return logging.getLevelName(level), "json" if is_json else "text"


class _DroppingHandler(QueueHandler):
    def __init__(self, lines: "queue.Queue[logging.LogRecord]") -> None:
        super().__init__(lines)
        self._lines = lines

    def enqueue(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MAX_QUEUED_LINES:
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
