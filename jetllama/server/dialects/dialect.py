"""The interface of a wire protocol: a body becomes a query, and deltas and errors become frames.

A dialect only translates. It touches no socket, thread or engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

from jetllama import errors
from jetllama.api.outputs import Completion, Delta
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server.dialects.bodies import AnyObject, Body
from jetllama.server.dialects.response_store import ResponseStore
from jetllama.tokenization.tokenizer import Tokenizer

Json = dict[str, Any]
Frames = TypeVar("Frames")

_HTTP_STATUSES = {
    errors.JetllamaError: 500,
    errors.RequestError: 400,
    errors.AuthenticationError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.TooSlowError: 408,
    errors.BodyTooLargeError: 413,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
}


def http_status(error: errors.JetllamaError) -> int:
    return errors.by_class(_HTTP_STATUSES, error)


@dataclass(frozen=True)
class ServedModel:
    """What a dialect knows of the model. Each tenant has its own."""

    name: str
    tokenizer: Tokenizer
    # The values of the sampling options that a request leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    responses: ResponseStore = field(default_factory=ResponseStore)
    has_adapters: bool = False
    other_names: Sequence[str] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.other_names

    def adapter(self, model: str | None) -> str | None:
        """Once adapters are on, any name but the base model's is an adapter's, or is refused."""
        return model if self.has_adapters and model not in self.names else None

    def name_in_reply(self, model: str | None) -> str:
        return self.adapter(model) or self.name


class Dialect(ABC, Generic[Frames]):
    """One call in one protocol. It is made from the call's body, and may keep state for its reply."""

    @abstractmethod
    def query(self) -> Query:
        """What the body asks for."""

    @abstractmethod
    def frames(self, deltas: Sequence[Delta], answers: Answers) -> Frames:
        """What a stream sends for a batch of deltas."""

    def spelling(self) -> Mapping[str, str]:
        """The names under which this call sent options, where they differ from Python's."""
        return {"lora": "model"}

    @staticmethod
    def api_key(headers: Mapping[str, str]) -> str:
        """The key that the caller sent, or an empty string. The headers' names are in lower case."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return key.strip() if scheme.lower() == "bearer" else ""


class HttpDialect(Dialect[str]):
    """A protocol whose reply is one JSON body, or a stream of server-sent events."""

    # The OpenAPI description gives these as its request, and as its reply when not streaming.
    request_type: ClassVar[type[Body]] = Body
    reply_type: ClassVar[type[Body]] = AnyObject
    streams: ClassVar[bool] = True  # Whether a body may ask for a stream.
    model: str | None = None  # The model that the body names.

    @abstractmethod
    def __init__(self, data: bytes, served: ServedModel) -> None:
        """Parses a body, or raises a `RequestError`."""

    @classmethod
    def read(cls, data: bytes, served: ServedModel) -> tuple[Self, Query]:
        """Parses a body. Its query asks for the adapter that it names as its model, if any."""
        dialect = cls(data, served)
        with errors.spelling_params(dialect.spelling()):
            return dialect, replace(dialect.query(), lora=served.adapter(dialect.model))

    @abstractmethod
    def whole(self, completions: Sequence[Completion], answers: Answers) -> Json:
        """The reply that is not streamed."""

    def keep_alive_frames(self) -> str:
        """What a stream sends after a long silence, so that neither client nor proxy gives up."""
        return ": keep-alive\n\n"

    @abstractmethod
    def last_frames(self, answers: Answers) -> str:
        """What ends a stream once every answer has finished."""

    @abstractmethod
    def error_frames(self, error: errors.JetllamaError) -> str:
        """What ends a stream that has begun, and then failed."""

    @staticmethod
    @abstractmethod
    def error_body(error: errors.JetllamaError) -> Json:
        """The body of a refusal, whose status is `http_status(error)`."""
