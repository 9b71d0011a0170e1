"""The page at `/`, and its files. main.js says how the scripts divide the work."""

from functools import cache
from pathlib import Path

from fastapi.responses import Response

from jetllama.errors import NotFoundError

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # The page may run its own scripts, and talk to this server alone.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@cache
def _files() -> dict[str, bytes]:
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}


async def asset(name: str) -> Response:
    if name not in _files():
        raise NotFoundError("the playground has no such file")
    return Response(_files()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])


async def page() -> Response:
    return await asset("index.html")
