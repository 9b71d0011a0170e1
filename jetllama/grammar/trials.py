"""Keeps costly grammars out of the server's process.

A compile cannot be interrupted, and a short regex can take gigabytes. So each new grammar is first
compiled in a child process that has limits, and the server compiles only those that survive.
"""

import asyncio
import hashlib
import json
import os
import pickle
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary, finalize

from cachetools import LRUCache, TTLCache

from jetllama.errors import JetllamaError, OverloadedError, RequestError
from jetllama.grammar.compiler import Vocabulary, subschemas
from jetllama.grammar.spec import GrammarSpec
from jetllama.grammar.trial_worker import READY, STARTED, SURVIVED, TRIAL_BYTES, TRIAL_SECONDS
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.children import start_child
from jetllama.util.fair_threads import FairThreadPool

# The work to follow a run of optional parts grows with its square. If the run comes in mid-answer,
# no trial meets it, and the engine's own thread would.
MAX_REGEX_OPERATORS = 4096
MAX_WAIT_SECONDS = 30
_TRIALS_AT_ONCE = 2
_RESULTS_KEPT = 4096
_FAILURE_SECONDS = 600  # After this long, a grammar that failed gets another trial.
# A worker that takes longer than these, by the clock, has hung, and is replaced.
_STARTING_SECONDS = 120
ANSWERING_SECONDS = 12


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
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)  # Its trials are in its process group.
    process.wait()


class _Worker:
    """A running `trial_worker.py`. It ends when this object or this process does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Running out of memory is not quiet, and is no news.
        self._process, self._control = start_child("jetllama.grammar.trial_worker", quiet=True)
        self._stop = finalize(self, _stop, self._process, self._control)
        self._control.settimeout(_STARTING_SECONDS)
        self._control.sendall(pickle.dumps(Vocabulary(tokenizer)))
        if self._control.recv(1) != READY:
            raise ConnectionError("it ended as it started")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def survives(self, grammar: bytes) -> bool:
        try:
            return self._ask(grammar)
        except OSError:
            self._stop()
            raise

    def _ask(self, grammar: bytes) -> bool:
        ours, theirs = socket.socketpair()
        ours.settimeout(ANSWERING_SECONDS)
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
        self._threads = FairThreadPool(_TRIALS_AT_ONCE)
        # By a digest of the tenant and the grammar. Only the event loop's thread touches them.
        self._passed: LRUCache[bytes, bool] = LRUCache(_RESULTS_KEPT)
        self._failed: TTLCache[bytes, bool] = TTLCache(_RESULTS_KEPT, _FAILURE_SECONDS)
        self._trials: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    def worker(self) -> _Worker:
        """The worker, which is started at first need or at warm-up, and again if it has been killed."""
        with self._lock:
            if self._worker is None or not self._worker.alive:
                self._worker = _Worker(self._tokenizer)
            return self._worker

    async def affordable(self, spec: GrammarSpec, tenant: str) -> GrammarSpec:
        """The grammar itself if it passes. Otherwise its tools that are not strict are loosened."""
        try:
            await self.check(spec, tenant)
        except RequestError:
            spec = spec.loosened()
            await self.check(spec, tenant)  # Unless it has such tools, this fails again.
        return spec

    async def check(self, spec: GrammarSpec, tenant: str = "") -> None:
        """Refuses a grammar that costs too much. One that is known does not wait behind new ones."""
        digest = hashlib.blake2b(json.dumps([tenant, spec]).encode()).digest()
        if self._passed.get(digest):
            return
        if (operators := _operators(spec)) > MAX_REGEX_OPERATORS:
            raise spec.error(
                f"is too complex: a regex has {operators} groups and repetitions, and "
                f"the limit is {MAX_REGEX_OPERATORS}",
            )
        try:
            survives = await asyncio.wait_for(
                self._survives(spec, digest, tenant), MAX_WAIT_SECONDS
            )
        except TimeoutError:
            raise OverloadedError("too many new grammars are waiting; try again shortly") from None
        if not survives:
            raise spec.error(
                f"is too complex: it takes over {TRIAL_SECONDS:g} s or "
                f"{TRIAL_BYTES >> 20} MiB to compile",
            )

    async def _survives(self, spec: GrammarSpec, digest: bytes, tenant: str) -> bool:
        """Requests that bring the same grammar at once share one trial."""
        async with self._trials.setdefault(digest, asyncio.Lock()):
            if digest not in self._passed and digest not in self._failed:
                survives = await self._threads.run(tenant, partial(self._try, pickle.dumps(spec)))
                (self._passed if survives else self._failed)[digest] = True
            return digest in self._passed

    def _try(self, grammar: bytes) -> bool:
        """Tries twice if need be, since a trial or its worker may have been killed for another reason."""
        with suppress(OSError):
            if self.worker().survives(grammar):
                return True
        try:
            return self.worker().survives(grammar)
        except OSError as error:
            raise JetllamaError(f"the process that checks grammars failed: {error}") from error
