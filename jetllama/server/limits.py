"""How much of the server one client may use. docs/limits.md states each of these."""

import logging
import resource
import string
from contextlib import suppress
from dataclasses import replace

from jetllama.api.request import Request
from jetllama.errors import BodyTooLargeError, Param, RequestError

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
MAX_BODY_BYTES = 4 << 20
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
MAX_OPEN_IMAGE_BYTES = 1 << 30  # The large bodies and decoded images of one tenant's open calls.
MAX_DETOKENIZED = 1 << 17  # Tokens; or the longest sequence, if that is more.
MAX_REPLY_ENTRIES = 1 << 21  # A token is an entry, and so is each logprob.
MAX_UNREAD_ENTRIES = 1 << 22  # Summed over all streams.
MAX_BUFFERED_BYTES = 256 << 20  # All connections' unfinished requests and unread replies.
READ_TIMEOUT_FACTOR = 10  # A reader may pause for this many times `--client_timeout`.
KEEP_ALIVE_SECONDS = 15  # A stream that has been silent for this long says that it is alive.
PREPARING_THREADS = 4  # They parse, render and tokenize.
EXIT_SECONDS = 8  # A process that is still there this long after the drain is ended by force.
LONGEST_SILENCE_SECONDS = 20  # An engine that is silent for longer is reported as unhealthy.
_OWN_FILES = 128  # Weights, logs, libraries' pipes, and sockets that are just closing.
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()


def check_mostly_base64(body: bytes) -> None:
    """The room for images is no room for millions of JSON values, which would take gigabytes."""
    if len(body.translate(None, _BASE64)) > MAX_BODY_BYTES:
        raise BodyTooLargeError(f"apart from images, the body is over {MAX_BODY_BYTES} bytes")


def entries_per_token(alternatives: int | None) -> int:
    """A token is one entry. With logprobs, its own and each alternative's are one more each."""
    return 1 if alternatives is None else 2 + alternatives


def fit_reply(requests: list[Request], *, echo: bool) -> list[Request]:
    """Refuses a call whose reply could be too large. A single answer never is.

    If the call has set no `max_tokens`, its answers get what room there is instead.
    """
    params = requests[0].params
    answers = params.n * len(requests)
    if answers == 1:
        return requests
    repeats_prompt = echo or params.prompt_logprobs is not None
    prompts = sum(len(request.prompt) for request in requests) if repeats_prompt else 0
    echoed = params.n * prompts * entries_per_token(params.prompt_logprobs)
    per_token = entries_per_token(params.logprobs)
    room = (MAX_REPLY_ENTRIES - echoed) // (answers * per_token)
    if params.max_tokens is None and room > 0:
        requests = [replace(each, max_tokens=min(each.max_tokens, room)) for each in requests]
    entries = echoed + params.n * per_token * sum(request.max_tokens for request in requests)
    if entries > MAX_REPLY_ENTRIES:
        raise RequestError(
            f"the reply could have {entries} tokens and logprobs, and the limit is "
            f"{MAX_REPLY_ENTRIES}; send fewer prompts, or lower",
            Param("max_tokens"),
            "or",
            Param("n"),
            "or",
            Param("logprobs"),
        )
    return requests


def connections_per_port(wanted: int, ports: int) -> int:
    """Raises the limit on open files as far as is needed and allowed, and shares it out."""
    needed = wanted * ports + _OWN_FILES
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY or allowed >= needed:
        return wanted
    with suppress(ValueError, OSError):
        raised = needed if most == resource.RLIM_INFINITY else min(needed, most)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, most))
        allowed = raised
    share = max((allowed - _OWN_FILES) // ports, 1)
    if share < wanted:
        logger.warning(
            "Only %d files may be open (see `ulimit -n`), so each port takes %d connections",
            allowed,
            share,
        )
    return share
