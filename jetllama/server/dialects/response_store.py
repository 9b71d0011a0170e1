"""The responses that a client may fetch, or take up again. They live in memory alone.

Each is kept as pieces of JSON. A chain of responses repeats its history, and an agent sends the
same tools each time, so a piece is kept and charged once however many responses have it.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache

from jetllama.errors import NotFoundError

MAX_STORED = 10_000
MAX_STORED_BYTES = 256 << 20
_MOST_SHARES = 16  # A smaller share would not hold a long conversation.
_REFERENCE_BYTES = 8
_REPEATED_FIELDS = ("tools", "instructions", "text")
Json = dict[str, Any]


class _Record(NamedTuple):
    response: bytes  # The response without its output and its repeated fields.
    repeated: tuple[bytes, ...]
    # These include the inputs and outputs of all earlier responses in its chain.
    inputs: tuple[bytes, ...]
    outputs: tuple[bytes, ...]
    output_ids: tuple[str, ...]

    def pieces(self) -> Iterator[bytes]:
        yield from (self.response, *self.repeated, *self.inputs, *self.outputs)


def _encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class _Records(LRUCache[str, _Record]):
    """Tells `on_removal` of each record that leaves it, whether it is evicted or deleted."""

    def __init__(self, most: int, on_removal: Callable[[_Record], None]) -> None:
        super().__init__(most)
        self._on_removal = on_removal

    def __delitem__(self, response_id: str) -> None:
        self._on_removal(self[response_id])
        super().__delitem__(response_id)


class ResponseStore:
    """When it is full, the least recently used responses go first."""

    def __init__(self, tenants: int = 1) -> None:
        """Each of that many tenants has a store, with its share of the room."""
        self._shares = min(max(tenants, 1), _MOST_SHARES)
        self._records = _Records(MAX_STORED // self._shares, self._release)
        self._owners: dict[str, str] = {}  # The response of each output item, by their ids.
        self._pieces: dict[bytes, bytes] = {}  # The one copy of each piece.
        self._uses: Counter[bytes] = Counter()
        self.size = 0  # In bytes.
        self._lock = threading.Lock()

    def put(self, response: Json, inputs: Sequence[Json]) -> None:
        apart = ("output", *_REPEATED_FIELDS)
        own = _encoded({name: value for name, value in response.items() if name not in apart})
        repeated = [response[name] for name in _REPEATED_FIELDS]
        groups = [list(map(_encoded, each)) for each in (repeated, inputs, response["output"])]
        output_ids = tuple(item["id"] for item in response["output"])
        with self._lock:
            held_repeated, held_inputs, held_outputs = (tuple(map(self._hold, g)) for g in groups)
            self._records[response["id"]] = _Record(
                self._hold(own), held_repeated, held_inputs, held_outputs, output_ids
            )
            self._owners |= dict.fromkeys(output_ids, response["id"])
            while self.size * self._shares > MAX_STORED_BYTES:
                self._records.popitem()

    def response(self, response_id: str) -> Json:
        record = self._use(response_id)
        repeated = dict(zip(_REPEATED_FIELDS, map(json.loads, record.repeated)))
        output = list(map(json.loads, record.outputs))
        return {**json.loads(record.response), **repeated, "output": output}

    def conversation(self, response_id: str) -> list[Json]:
        """Every item so far, with the response's own output."""
        record = self._use(response_id)
        return list(map(json.loads, (*record.inputs, *record.outputs)))

    def item(self, item_id: str) -> Json:
        """An output item of any stored response."""
        record = self._use(self._owners.get(item_id, ""))
        item: Json = json.loads(record.outputs[record.output_ids.index(item_id)])
        return item

    def delete(self, response_id: str) -> None:
        """Later responses in its chain keep their whole conversations."""
        with self._lock:
            self._check(response_id)
            del self._records[response_id]

    def _check(self, response_id: str) -> None:
        if response_id not in self._records:
            raise NotFoundError("this server has no response with that id, or has it no longer")

    def _use(self, response_id: str) -> _Record:
        with self._lock:
            self._check(response_id)
            return self._records[response_id]

    def _hold(self, piece: bytes) -> bytes:
        self.size += _REFERENCE_BYTES + (0 if piece in self._pieces else len(piece))
        piece = self._pieces.setdefault(piece, piece)
        self._uses[piece] += 1
        return piece

    def _release(self, record: _Record) -> None:
        for item_id in record.output_ids:
            del self._owners[item_id]
        for piece in record.pieces():
            self.size -= _REFERENCE_BYTES
            self._uses[piece] -= 1
            if not self._uses[piece]:
                del self._uses[piece], self._pieces[piece]
                self.size -= len(piece)
