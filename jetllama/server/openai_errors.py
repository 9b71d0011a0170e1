"""Errors, in OpenAI's shape."""

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from jetllama import errors
from jetllama.server.openai_replies import Json

_STATUSES = {
    errors.JetllamaError: 500,
    errors.RequestError: 400,
    errors.UnknownModelError: 404,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
}
_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: Exception) -> tuple[int, Json]:
    """The HTTP status and the body."""
    if isinstance(error, errors.JetllamaError):
        status, message = errors.by_class(_STATUSES, error), str(error)
        code, param = error.code, error.field
    else:
        assert isinstance(error, HTTPException)
        status, message = error.status_code, error.detail
        code, param = "invalid_api_key" if status == 401 else None, None
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def error_response(_: fastapi.Request, error: Exception) -> Response:
    status, body = error_body(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status in (429, 503) else None)
