"""The engine's thread: plans a step, launches it, and only then reads the one before."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jetllama.engine.operations import State
from jetllama.engine.runner import Runner, warm_up
from jetllama.errors import (
    JetllamaError,
    OverloadedError,
    RequestError,
    StepError,
    UnavailableError,
)
from jetllama.runtime.intake import Intake
from jetllama.scheduler.beams import BeamJob
from jetllama.scheduler.drafts import DraftingJob
from jetllama.scheduler.guided import GuidedJob
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request import Request
from jetllama.scheduler.scheduler import Plan, Scheduler
from jetllama.step import StepOutput
from jetllama.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_MOST_FAILURES_IN_A_ROW = 3


class EngineLoop:
    """Any thread may call the public methods. Only the loop's own touches the scheduler."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, max_queue: int | None = None) -> None:
        layout = runner.layout
        self.runner, self.intake = runner, Intake(tokenizer, layout)
        pages = PageAllocator(layout.pages, layout.page_size)
        self.scheduler = Scheduler(pages, layout.sequences, layout.step_tokens, layout.sample_rows)
        self._capacity = float("inf") if max_queue is None else layout.sequences + max_queue
        self._state: State | None = runner.new_state()
        self._in_flight: list[tuple[Plan, list[Any]]] = []
        self._failures = 0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Nothing enters the inbox once `live` is false.
        self._submitted = 0
        self.live = True
        self._thread = threading.Thread(target=self._run, name="jetllama-engine", daemon=True)
        self._thread.start()

    def warm_up(self) -> None:
        warm_up([(self.runner, *program) for program in self.runner.step_programs()])
        self.intake.grammars.index()

    @property
    def unfinished(self) -> int:
        return self._submitted - self.scheduler.counts["ended"]

    def _jobs(self, request: Request) -> list[Job]:
        params, tokenizer = request.params, self.intake.tokenizer
        most, counts = self.runner.layout.draft_tokens, self.scheduler.counts
        if params.num_beams > 1 and request.max_tokens:
            return [BeamJob(request, tokenizer)]
        if params.guided:
            return [GuidedJob(request, i, tokenizer) for i in range(params.n)]
        if most and not params.adjusts_logits:  # A penalty depends on the choice before.
            return [DraftingJob(request, i, tokenizer, most, counts) for i in range(params.n)]
        return [Job(request, i, tokenizer) for i in range(params.n)]

    def submit(self, requests: Sequence[Request]) -> None:
        """All or none."""
        count = sum(max(r.params.n, r.params.num_beams if r.max_tokens else 1) for r in requests)
        if count > self._capacity:
            raise RequestError(
                f"this asks for {count} sequences, and the limit is {self._capacity}"
            )
        jobs = [job for request in requests for job in self._jobs(request)]
        with self._lock:
            if not self.live:
                raise UnavailableError("the engine has stopped")
            if self.unfinished + count > self._capacity:
                raise OverloadedError("the queue is full; try again shortly")
            self._submitted += count
            self._inbox.put(partial(self.scheduler.waiting.extend, jobs))

    def cancel(self, request: Request) -> None:
        self._inbox.put(partial(self.scheduler.cancel, request))

    def close(self) -> None:
        """Requests that are still running get an error."""
        with self._lock:
            self.live = False
        self._inbox.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        scheduler = self.scheduler
        try:
            while self.live:
                if not (self._in_flight or scheduler.running or scheduler.waiting):
                    self._inbox.get()()
                self._read_inbox()
                try:
                    self._advance()
                    continue
                except Exception:
                    logger.exception("A step failed")
                self._recover()  # Only now has the traceback let go of the old pool.
        except Exception:
            logger.exception("The engine cannot recover, and has stopped")
        finally:
            with self._lock:
                self.live = False
            self._read_inbox()
            self._fail(
                [*scheduler.running, *scheduler.waiting], UnavailableError("the engine has stopped")
            )
            self._state, self._in_flight = None, []

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _advance(self) -> None:
        assert self._state is not None
        if self._in_flight and self.scheduler.waits_for_host:
            self._record_oldest()
            self._read_inbox()
        behind = bool(self._in_flight)
        plan = self.scheduler.plan()
        if plan.tokens:
            outputs: list[Any] = []
            self._in_flight.append((plan, outputs))
            outputs += self.runner.run(self._state, plan.step)
        if behind:
            self._record_oldest()

    def _record_oldest(self) -> None:
        plan, outputs = self._in_flight[0]
        if outputs:
            self.scheduler.record(plan, StepOutput.read(outputs))
            self._failures = 0
        self.scheduler.counts["steps"] += 1
        del self._in_flight[0]

    def _fail(self, jobs: list[Job], error: JetllamaError) -> None:
        for request in {job.request for job in jobs}:
            self.scheduler.cancel(request, error)

    def _recover(self) -> None:
        """The failed step took the pool with it, so bystanders are recomputed on a new one."""
        jobs = [job for plan, _ in self._in_flight for job, _, _ in plan.shares]
        self._fail(
            jobs or self.scheduler.running,
            StepError("the model's step failed; see the server's log"),
        )
        self._state, self._in_flight = None, []
        self.scheduler.restart()
        self._failures += 1
        if self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise StepError(f"{self._failures} steps failed in a row")
        self._state = self.runner.new_state()
