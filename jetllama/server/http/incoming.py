"""What a route first does with a request: check its key, and read its body."""

import fastapi
from starlette.requests import ClientDisconnect

from jetllama.errors import BodyTooLargeError, RequestError
from jetllama.server.dialects.dialect import HttpDialect
from jetllama.server.dialects.openai.envelope import OpenAIDialect
from jetllama.server.http.middleware import call_of
from jetllama.server.limits import MAX_BODY_BYTES, check_mostly_base64
from jetllama.server.service import Service
from jetllama.server.tenants import Tenant


def authenticate(
    service: Service, request: fastapi.Request, kind: type[HttpDialect] = OpenAIDialect
) -> Tenant:
    """Checks the key, which `kind` knows where to find, and counts the call as open."""
    call = call_of(request.scope)
    call.tenant = service.tenants.authenticate(kind.api_key(request.headers))
    service.count_open_call(call)
    return call.tenant


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(f"the body is over the limit of {limit} bytes")


async def read_body(service: Service, request: fastapi.Request) -> bytes:
    """Reads a body, up to the limit."""
    _check_size(int(request.headers.get("content-length", 0)), service.max_body_bytes)
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            _check_size(len(data), service.max_body_bytes)
    except ClientDisconnect:
        call_of(request.scope).client_left = True
        raise RequestError("the body was cut short") from None
    body = bytes(data)
    if len(body) > MAX_BODY_BYTES:
        check_mostly_base64(body)
        service.count_image_bytes(call_of(request.scope), len(body))
    return body
