"""Errors, in OpenAI's shape."""

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from jetllama import errors
from jetllama.server.openai_replies import Json


class UnknownModelError(errors.RequestError):
    def __init__(self, name: str | None, served: str) -> None:
        super().__init__(f"`model` {name!r:.80} is not served here; use {served!r}")


_STATUS_AND_CODE: dict[type, tuple[int, str | None]] = {
    errors.RequestError: (400, None),
    errors.UnsupportedError: (400, "unsupported_parameter"),
    errors.PromptTooLongError: (400, "context_length_exceeded"),
    UnknownModelError: (404, "model_not_found"),
    errors.OverloadedError: (429, "rate_limit_exceeded"),
    errors.UnavailableError: (503, None),
}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: Exception) -> tuple[int, Json]:
    """The HTTP status and the body. A message that starts with a `field` is about that field."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        code = "invalid_api_key" if status == 401 else None
    else:
        (status, code), message = _STATUS_AND_CODE.get(type(error), (500, None)), str(error)
    kind = _TYPES.get(status, "invalid_request_error")
    param = message.split("`")[1] if message.startswith("`") else None
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def error_response(_: fastapi.Request, error: Exception) -> Response:
    status, body = error_body(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status in (429, 503) else None)
