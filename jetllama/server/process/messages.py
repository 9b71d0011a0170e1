"""What a server's two processes say to each other.

The engine's process, which the user started, schedules and runs the model. The frontend has the
sockets, parses, tokenizes and writes replies. So no client's work takes the GIL from the engine.
Messages are pickles, which is safe because nobody else has the socket pair.
"""

import asyncio
import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

from jetllama.api.params import SamplingParams
from jetllama.api.request import Logprob
from jetllama.errors import JetllamaError
from jetllama.grammar.spec import GrammarSpec
from jetllama.runtime.client import Stats
from jetllama.runtime.input_processor import RequestLimits
from jetllama.server.config import Settings
from jetllama.server.network import Tls
from jetllama.tokenization.framing import AnswerFormat
from jetllama.tokenization.tokenizer import Tokenizer

_LENGTH = struct.Struct("=Q")


# From the frontend. A request is known by a key, which is a number that the frontend gives it.


class Wanted(NamedTuple):
    key: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    is_chat: bool
    grammar: GrammarSpec | None
    framing: AnswerFormat | None
    lora: str | None
    tenant: str


class Submit(NamedTuple):
    requests: list[Wanted]


class Cancel(NamedTuple):
    key: int


class ListAdapters(NamedTuple):
    key: int


class ChangeAdapter(NamedTuple):
    key: int
    name: str
    path: str | None  # None unloads it.


# From the engine: one `Loaded`, and once it has warmed up, `News` for as long as it runs.


class Loaded(NamedTuple):
    settings: Settings
    tls: Tls | None
    logs: tuple[str, str]
    tokenizer: Tokenizer
    limits: RequestLimits
    stats: Stats


class Verdict(NamedTuple):
    """The answer to a `Submit`, or to a message about adapters."""

    key: int  # Of the message, or of its first request.
    refusal: JetllamaError | None
    result: Any = None


class Started(NamedTuple):
    """What the scheduler has set on a request. It comes before the first delta."""

    key: int
    started_at: float | None
    cached_tokens: int
    prompt_logprobs: list[Logprob]


class Failed(NamedTuple):
    key: int
    error: JetllamaError


# A key, and then a delta's fields. A plain tuple pickles several times faster than a named one.
KeyedDelta = tuple[Any, ...]
Item = Verdict | Started | Failed | KeyedDelta


class News(NamedTuple):
    items: list[Item]
    live: bool
    stops: int  # How many signals have asked the server to stop.
    stats: Stats


def pack(message: Submit | Cancel | ListAdapters | ChangeAdapter | Loaded | News) -> bytes:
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
