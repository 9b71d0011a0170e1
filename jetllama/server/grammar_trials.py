"""Keeps costly grammars out of the server's process.

A compile cannot be interrupted, and a short regex can take gigabytes. So each new grammar is first
compiled in a child process that has limits, and the server compiles only those that survive.
"""

import asyncio
import hashlib
import json
import pickle
import socket
import subprocess
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

from jetllama.errors import JetllamaError, OverloadedError, RequestError
from jetllama.scheduler.grammar import Vocabulary, subschemas
from jetllama.scheduler.grammar_spec import GrammarSpec
from jetllama.server.children import start_child
from jetllama.server.grammar_worker import READY, STARTED, SURVIVED, TRIAL_BYTES, TRIAL_SECONDS
from jetllama.tokenization.tokenizer import Tokenizer

# The work to follow a run of optional parts grows with its square. If the run comes in mid-answer,
# no trial meets it, and the engine's own thread would.
MAX_REGEX_OPERATORS = 4096
MAX_WAIT_SECONDS = 30
_TRIALS_AT_ONCE = 2
_VERDICTS_KEPT = 4096


def _operators(spec: GrammarSpec) -> int:
    """The most groups and repetitions in any one of the grammar's regexes."""
    regexes = [spec.regex]
    schemas = filter(None, [spec.schema, *(tool.schema for tool in spec.tools if tool.enforced)])
    for node in subschemas(list(map(json.loads, schemas))):
        patterns = node.get("patternProperties")
        regexes += [node.get("pattern"), *(patterns if isinstance(patterns, dict) else ())]
    counts = (
        sum(map(regex.count, "?*{(")) - regex.count("(?")
        for regex in regexes
        if isinstance(regex, str)
    )
    return max(counts, default=0)


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


class _Worker:
    """A running `grammar_worker.py`. It ends when this object or this process does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Running out of memory is not quiet, and is no news.
        self._process, self._control = start_child("jetllama.server.grammar_worker", quiet=True)
        weakref.finalize(self, _stop, self._process, self._control)
        self._control.sendall(pickle.dumps(Vocabulary(tokenizer)))
        if self._control.recv(1) != READY:
            raise ConnectionError("it ended as it started")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def survives(self, grammar: bytes) -> bool:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            ours.sendall(grammar)
            ours.shutdown(socket.SHUT_WR)
            if ours.recv(1) != STARTED:
                raise ConnectionError("it has ended")
            return ours.recv(1) == SURVIVED


class GrammarTrials:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._threads = ThreadPoolExecutor(_TRIALS_AT_ONCE)
        self._verdicts: OrderedDict[bytes, bool] = OrderedDict()  # By digest, latest last.

    def worker(self) -> _Worker:
        """Started at first need or at warm-up, and again if it has been killed."""
        with self._lock:
            if self._worker is None or not self._worker.alive:
                self._worker = _Worker(self._tokenizer)
            return self._worker

    async def check(self, spec: GrammarSpec) -> None:
        """Refuses a grammar that costs too much. One that is known does not wait behind new ones."""
        name, field = spec.noun, spec.field
        grammar = pickle.dumps(spec)
        digest = hashlib.blake2b(json.dumps(spec).encode()).digest()
        survives = self._verdicts.get(digest)
        if survives is None:
            if (operators := _operators(spec)) > MAX_REGEX_OPERATORS:
                raise RequestError(
                    f"{name} is too complex: a regex has {operators} groups and repetitions, and "
                    f"the limit is {MAX_REGEX_OPERATORS}",
                    field,
                )
            survives = await self._wait_for_trial(grammar, digest)
        self._remember(digest, survives)
        if not survives:
            raise RequestError(
                f"{name} is too complex: it takes over {TRIAL_SECONDS:g} s or "
                f"{TRIAL_BYTES >> 20} MiB to compile",
                field,
            )

    async def _wait_for_trial(self, grammar: bytes, digest: bytes) -> bool:
        """If the caller is cancelled first, the trial is never run."""
        trial = asyncio.wrap_future(self._threads.submit(self._try, grammar, digest))
        try:
            return await asyncio.wait_for(trial, MAX_WAIT_SECONDS)
        except TimeoutError:
            raise OverloadedError("too many new grammars are waiting; try again shortly") from None
        except OSError as error:
            raise JetllamaError(f"the process that checks grammars failed: {error}") from error

    def _try(self, grammar: bytes, digest: bytes) -> bool:
        known = self._verdicts.get(digest)  # Another request may have brought the same one.
        return self.worker().survives(grammar) if known is None else known

    def _remember(self, digest: bytes, survives: bool) -> None:
        self._verdicts[digest] = survives
        self._verdicts.move_to_end(digest)
        if len(self._verdicts) > _VERDICTS_KEPT:
            self._verdicts.popitem(last=False)
