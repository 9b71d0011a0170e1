"""What a server's two processes say to each other.

The engine's process, which the user started, schedules and runs the model. The frontend has the
sockets, parses, tokenizes and writes replies. So no client's work takes the GIL from the engine.
Messages are pickles, which is safe because nobody else has the socket pair.
"""

import asyncio
import pickle
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from jetllama.api.request import Request
from jetllama.errors import JetllamaError
from jetllama.runtime.client import Stats
from jetllama.runtime.input_processor import RequestLimits
from jetllama.server.network import Tls
from jetllama.server.settings import Settings
from jetllama.tokenization.tokenizer import Tokenizer

_LENGTH = struct.Struct("=Q")


# From the frontend. The engine answers all but a `Cancel` with a `Reply` that has the message's id.


class Submit(NamedTuple):
    id: int
    requests: Sequence[Request]


class ListAdapters(NamedTuple):
    id: int


class ChangeAdapter(NamedTuple):
    id: int
    name: str
    path: str | None  # None unloads it.


class UpdateWeights(NamedTuple):
    id: int
    path: str


class Cancel(NamedTuple):
    request_id: int


Question = Submit | ListAdapters | ChangeAdapter | UpdateWeights


# From the engine: one `Loaded`, and once it has warmed up, `EngineOutputs` for as long as it runs.


class Loaded(NamedTuple):
    settings: Settings
    tls: Tls | None
    logs: tuple[str, str]
    tokenizer: Tokenizer
    limits: RequestLimits
    stats: Stats


class Reply(NamedTuple):
    message_id: int
    error: JetllamaError | None
    result: Any = None


# A request's id and its `Output`. A `Delta` is spread into its fields, which pickle several times
# faster than a named tuple does.
RequestOutput = tuple[Any, ...]


class EngineOutputs(NamedTuple):
    items: list[Reply | RequestOutput]
    live: bool
    stop_signals: int  # How many signals have asked the server to stop.
    stats: Stats


def pack(message: Question | Cancel | Loaded | EngineOutputs) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def _exactly(source: BinaryIO, count: int) -> bytes:
    data = source.read(count)
    if len(data) < count:
        raise EOFError
    return data


def read(source: BinaryIO) -> Any:
    """The next message, or None once the other process has gone."""
    try:
        (length,) = _LENGTH.unpack(_exactly(source, _LENGTH.size))
        return pickle.loads(_exactly(source, length))
    except (EOFError, ConnectionError):
        return None


async def read_async(source: asyncio.StreamReader) -> Any:
    """The next message, or None once the other process has gone."""
    try:
        (length,) = _LENGTH.unpack(await source.readexactly(_LENGTH.size))
        return pickle.loads(await source.readexactly(length))
    except (EOFError, ConnectionError):
        return None
