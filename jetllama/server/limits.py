"""How much of the server one client may use. docs/limits.md states each of these."""

import logging
import resource
from collections.abc import Sequence
from contextlib import suppress

from jetllama.api.request import Request
from jetllama.errors import RequestError

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 << 10
MAX_BODY_BYTES = 4 << 20
MAX_DETOKENIZED = 1 << 17  # Tokens; or the longest sequence, if that is more.
MAX_REPLY_ENTRIES = 1 << 21  # A token is an entry, and so is each logprob.
MAX_UNREAD_ENTRIES = 1 << 22  # Over all streams.
MAX_BUFFERED_BYTES = 256 << 20  # Of unfinished requests and unread replies, over all connections.
READ_PATIENCE = 10  # A reader may pause for this many times `--client_timeout`.
KEEP_ALIVE_SECONDS = 15  # A stream that has been silent for this long says that it is alive.
PREPARING_THREADS = 4  # That parse, render and tokenize.
GRAMMAR_THREADS = 2  # Apart from all others, so that slow schemas delay only each other.
EXIT_SECONDS = 8  # After the drain. A process that is still there then is ended by force.
LONGEST_SILENCE_SECONDS = (
    20  # Past this, the engine is reported as unhealthy until it speaks again.
)
_OWN_FILES = 128  # Weights, logs, libraries' pipes, and sockets that are just closing.


def entries_per_token(alternatives: int | None) -> int:
    """The token itself, and with logprobs its own and each alternative's."""
    return 1 if alternatives is None else 2 + alternatives


def fit_reply(requests: Sequence[Request], *, echo: bool) -> None:
    """Refuses a call whose reply could be too large. A single answer never is.

    If the call has set no `max_tokens`, its answers get what room there is instead.
    """
    params = requests[0].params
    answers = params.n * len(requests)
    if answers == 1:
        return
    repeats_prompt = echo or params.prompt_logprobs is not None
    prompts = sum(len(request.prompt) for request in requests) if repeats_prompt else 0
    echoed = params.n * prompts * entries_per_token(params.prompt_logprobs)
    per_token = entries_per_token(params.logprobs)
    room = (MAX_REPLY_ENTRIES - echoed) // (answers * per_token)
    if params.max_tokens is None and room > 0:
        for request in requests:
            request.max_tokens = min(request.max_tokens, room)
    entries = echoed + params.n * per_token * sum(request.max_tokens for request in requests)
    if entries > MAX_REPLY_ENTRIES:
        raise RequestError(
            f"the reply could have {entries} tokens and logprobs, and the limit is "
            f"{MAX_REPLY_ENTRIES}; send fewer prompts, or lower `n`, `max_tokens` or `logprobs`"
        )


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
