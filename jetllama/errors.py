"""The errors that users see. Each message is one line that names the cause and the fix.

A protocol picks its status by an error's class, so a new subclass is answered as its parent is.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

T = TypeVar("T")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_LONGEST_QUOTE = 300  # Characters of another library's message.
_in_a_command = False


def escaped(text: str, keep: str = "") -> str:
    """Writes control characters as Python does, but for those in `keep`."""
    return _CONTROL_CHARACTER.sub(
        lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text
    )


class JetllamaError(Exception):
    """The base of every error that jetllama raises on purpose."""

    code: ClassVar[str | None] = None  # A stable name, for programs to match instead of the text.

    @property
    def field(self) -> str | None:
        """The field of the request that is at fault, if one is."""
        return None

    def _message(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        """What it quotes from a file or a request cannot start a line or steer a terminal."""
        return escaped(self._message())


class ConfigError(JetllamaError, ValueError):
    """A flag, file or checkpoint cannot be used."""


def flag(name: str, value: object = None) -> str:
    """An engine option, for a message: a keyword in Python, and `--name` in a command."""
    if not _in_a_command:
        return name if value is None else f"{name}={value!r}"
    return f"--{name}" if value is None or value is True else f"--{name}={value}"


@contextmanager
def spelling_flags() -> Iterator[None]:
    """Has all of this process's messages spell options as flags. A command runs inside it."""
    global _in_a_command
    usual, _in_a_command = _in_a_command, True
    try:
        yield
    finally:
        _in_a_command = usual


@dataclass(frozen=True)
class Param:
    """A field of a request, as part of an error's message. Each API spells it in its own way."""

    name: str  # As the Python API spells it.


class RequestError(JetllamaError, ValueError):
    """One request is invalid. Others are unaffected."""

    def __init__(self, *parts: str | Param, field: str | None = None) -> None:
        """The message is the parts, with spaces between. `field` defaults to a leading `Param`."""
        super().__init__(*parts)
        self._field = field or (parts[0].name if parts and isinstance(parts[0], Param) else None)
        self.spelling: Mapping[str, str] = {}  # The caller's names for fields, where they differ.

    @property
    def field(self) -> str | None:
        return self._field and self.spelling.get(self._field, self._field)

    def _message(self) -> str:
        return " ".join(
            f"`{self.spelling.get(part.name, part.name)}`" if isinstance(part, Param) else str(part)
            for part in self.args
        )


@contextmanager
def spelling_params(spelling: Mapping[str, str]) -> Iterator[None]:
    """Makes an error that is raised inside name each field as the caller's API does."""
    try:
        yield
    except RequestError as error:
        error.spelling = spelling
        raise


class PromptTooLongError(RequestError):
    """The prompt has more tokens than the engine takes."""

    code = "context_length_exceeded"
    tokens: int  # Or fewer than it has, if it was too long to be worth counting.
    limit: int
    remedy: str

    @classmethod
    def of(cls, size: str, *, tokens: int, limit: int, remedy: str) -> Self:
        error = cls(f"the prompt has {size}, and the limit is {limit} tokens; {remedy}")
        error.tokens, error.limit, error.remedy = tokens, limit, remedy
        return error


class ImageError(RequestError):
    """An image cannot be read. Its message goes on from the words that name the image."""


class UnsupportedError(RequestError):
    """A request asks for something that this server does not do."""

    code = "unsupported_parameter"


class NotFoundError(RequestError):
    """A request names something that the server does not have."""


class UnknownModelError(NotFoundError):
    """A request names a model that is not served."""

    code = "model_not_found"


class AuthenticationError(RequestError):
    """A request lacks the server's API key."""

    code = "invalid_api_key"


class ForbiddenError(RequestError):
    """The caller may not do this."""

    code = "permission_denied"


class BodyTooLargeError(RequestError):
    """A request has more bytes than the server reads."""


class TooSlowError(RequestError):
    """A client took too long to send its request, or to read its reply."""


class OverloadedError(JetllamaError):
    """The queue is full. The same request may succeed later."""

    code = "rate_limit_exceeded"


class UnavailableError(JetllamaError):
    """The engine is shutting down or has stopped."""


class StepError(JetllamaError):
    """The model failed while it ran this request."""


def by_class(table: Mapping[type[JetllamaError], T], error: JetllamaError) -> T:
    """The entry for the error's class or its nearest parent. `table` must have `JetllamaError`."""
    return next(table[kind] for kind in type(error).__mro__ if kind in table)


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:_LONGEST_QUOTE] if lines else type(error).__name__
