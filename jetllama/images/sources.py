"""Gets an image's bytes from its URL. A local file is never read."""

import base64
import time
from collections.abc import Collection

import httpx

from jetllama.errors import ImageError, first_line, flag

MAX_IMAGE_BYTES = 32 << 20
FETCH_SECONDS = 20  # For all of a conversation's images together.


def check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageError(f"is over the limit of {MAX_IMAGE_BYTES} bytes")


def _from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError("has a data URL that does not begin as data:image/png;base64, does")
    try:
        return base64.urlsafe_b64decode(data)  # This takes the usual alphabet too.
    except ValueError as error:
        raise ImageError(f"is not valid base64 ({first_line(error)})") from None


def _fetch(url: httpx.URL, deadline: float) -> bytes:
    """A redirect is not followed, since it could lead to a host that is not allowed."""
    data = bytearray()
    headers = {"accept-encoding": "identity"}
    with httpx.stream("GET", url, headers=headers, timeout=_time_left(deadline)) as response:
        if response.status_code != httpx.codes.OK:
            raise ImageError(f"could not be fetched: its host answered {response.status_code}")
        for part in response.iter_raw():
            data += part
            check_bytes(len(data))
            _time_left(deadline)
    return bytes(data)


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise ImageError(f"could not be fetched within {FETCH_SECONDS} seconds")
    return left


def read_url(url: str, allowed_hosts: Collection[str], deadline: float) -> bytes:
    """`deadline` is by `time.monotonic`."""
    if url[:5].lower() == "data:":
        return _from_data_url(url)
    try:
        parsed = httpx.URL(url)
        if parsed.scheme not in ("http", "https"):
            raise ImageError(
                "must be a data URL, such as data:image/png;base64,...; no file is read"
            )
        if parsed.host not in map(str.lower, allowed_hosts):
            raise ImageError(
                f"is at {parsed.host!r:.100}; send it as a data URL, or have that host listed in "
                f"{flag('allowed_media_domains')}"
            )
        return _fetch(parsed, deadline)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise ImageError(f"could not be fetched: {first_line(error)}") from None
