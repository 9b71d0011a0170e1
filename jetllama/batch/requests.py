"""Reads the input file, a line at a time."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jetllama.errors import BodyTooLargeError, ConfigError, Param, RequestError
from jetllama.server.dialects.bodies import Body
from jetllama.server.dialects.registry import HTTP_DIALECTS
from jetllama.server.limits import MAX_BODY_BYTES_WITH_IMAGES, check_mostly_base64
from jetllama.util.files import checked

ID_PREFIX = "batch_req_"
_MAX_LINE_BYTES = MAX_BODY_BYTES_WITH_IMAGES  # Lines are checked before the model is known.


class Envelope(Body):
    """What goes around a request's body."""

    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: dict[str, Any]


class Line(NamedTuple):
    number: int  # From 1, as an editor counts.
    data: bytes  # One that is too long is cut just past the limit.

    @property
    def id(self) -> str:
        """The id of its reply. It shows which line that answers, and that the line is unchanged."""
        return f"{ID_PREFIX}{self.number}_{hashlib.blake2b(self.data, digest_size=8).hexdigest()}"

    def envelope(self) -> Envelope:
        """Raises a `RequestError` that says what is wrong with the line."""
        if len(self.data) > _MAX_LINE_BYTES:
            raise BodyTooLargeError(f"the line is over the limit of {_MAX_LINE_BYTES} bytes")
        check_mostly_base64(self.data)
        envelope = Envelope.parse(self.data)
        if envelope.url not in HTTP_DIALECTS:
            raise RequestError(Param("url"), f"must be one of {', '.join(HTTP_DIALECTS)}")
        return envelope

    def custom_id(self) -> str | None:
        """Even of a line that is wrong in some other way."""
        try:
            custom_id = json.loads(self.data)["custom_id"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        return custom_id if isinstance(custom_id, str) else None


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank, as UTF-8. Bytes that are not text spoil only their own line."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"--input={path} must be a plain file, since it is read twice")
    with checked(path).open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while text := file.readline(_MAX_LINE_BYTES + 1):
                number += 1
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(_MAX_LINE_BYTES)
                if text.strip():
                    data = text.removesuffix("\n").encode(errors="surrogateescape")
                    yield Line(number, data)
        except UnicodeError as error:
            raise ConfigError(
                f"{path} is not {encoding} text throughout; save it as UTF-8"
            ) from error
