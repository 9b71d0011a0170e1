"""The interface of a wire protocol: a body becomes a query, and events and errors become frames.

A dialect only translates. It touches no socket, thread or engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from jetllama import errors
from jetllama.api.params import SamplingParams
from jetllama.api.request import Request
from jetllama.chat.conversation import Conversation
from jetllama.chat.events import Event
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import InputProcessor, naming_prompt
from jetllama.server.dialects.bodies import AnyObject, Body
from jetllama.server.dialects.response_store import ResponseStore
from jetllama.tokenization.tokenizer import Tokenizer

Json = dict[str, Any]
Frames = TypeVar("Frames")
Prompt = str | list[int] | Conversation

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
    # For the sampling options that a request leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    responses: ResponseStore = field(default_factory=ResponseStore)
    has_adapters: bool = False

    def adapter(self, model: str | None) -> str | None:
        """Once adapters are on, any name but the base model's is an adapter's, or is refused."""
        return model if self.has_adapters and model != self.name else None

    def name_in_reply(self, model: str | None) -> str:
        return self.adapter(model) or self.name


@dataclass(frozen=True, kw_only=True)
class Query:
    """What a call asks for, whichever protocol it came in."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    model: str | None = None
    lora: str | None = None  # The name of an adapter.
    stream: bool = False
    echo: bool = False  # Whether each answer repeats its prompt.
    bos: bool = True  # Whether a prompt of text gets one.

    def __post_init__(self) -> None:
        if self.stream and self.params.num_beams > 1:
            raise errors.RequestError(
                "`stream` cannot be used with `num_beams`: the best answer is known only at the end",
                field="stream",
            )

    @property
    def has_chat(self) -> bool:
        return any(isinstance(prompt, Conversation) for prompt in self.prompts)

    def requests(self, processor: InputProcessor, tenant: str = "") -> list[Request]:
        """A request for each prompt, tokenized and checked."""
        requests = []
        for index, prompt in enumerate(self.prompts):
            with naming_prompt(index, of=len(self.prompts)):
                if isinstance(prompt, Conversation):
                    requests.append(processor.chat(prompt, self.params))
                else:
                    requests.append(processor.request(prompt, self.params, bos=self.bos))
            requests[-1].lora = self.lora
            requests[-1].tenant = tenant
        return requests


class Dialect(ABC, Generic[Frames]):
    """One call in one protocol. It is made from the call's body, and may keep state for its reply."""

    @abstractmethod
    def query(self) -> Query:
        """What the body asks for."""

    @abstractmethod
    def frames(self, events: Sequence[Event], answers: Answers) -> Frames:
        """What a stream sends for a batch of events."""

    def field_names(self) -> Mapping[str, str]:
        """The names under which this call sent options, where they differ from `SamplingParams`'."""
        return {}

    @contextmanager
    def spelling_fields(self) -> Iterator[None]:
        """Makes an error that is raised inside name the field that the caller sent."""
        try:
            yield
        except errors.RequestError as error:
            error.rename_fields({"lora": "model", **self.field_names()})
            raise

    @staticmethod
    def api_key(headers: Mapping[str, str]) -> str:
        """The key that the caller sent, or an empty string. The headers' names are in lower case."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return key.strip() if scheme.lower() == "bearer" else ""


class HttpDialect(Dialect[str]):
    """A protocol whose reply is one JSON body, or a stream of server-sent events."""

    # For the OpenAPI description: what it takes, and what it gives when not streaming.
    request_type: ClassVar[type[Body]] = Body
    reply_type: ClassVar[type[Body]] = AnyObject

    @abstractmethod
    def __init__(self, data: bytes, served: ServedModel) -> None:
        """Parses a body, or raises a `RequestError`."""

    @abstractmethod
    def whole(self, events: Sequence[Event], answers: Answers) -> Json:
        """The reply that is not streamed. Each part of an answer comes as one event."""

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
