"""The conversations that `previous_response_id` can take up again. They live in memory alone."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from jetllama.chat.conversation import Message

MAX_STORED = 10_000
MAX_STORED_BYTES = 256 << 20


class History(NamedTuple):
    messages: tuple[Message, ...] = ()
    size: int = 0  # About, in bytes. Turns that several responses share count for each.


class ResponseStore:
    """When it is full, the least recently used go first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, History] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, response_id: str) -> History | None:
        with self._lock:
            if response_id in self._stored:
                self._stored.move_to_end(response_id)
            return self._stored.get(response_id)

    def put(self, response_id: str, stored: History) -> None:
        with self._lock:
            self._stored[response_id] = stored
            self._size += stored.size
            while len(self._stored) > MAX_STORED or self._size > MAX_STORED_BYTES:
                self._size -= self._stored.popitem(last=False)[1].size
