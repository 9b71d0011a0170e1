"""The engine's thread: plans a step, launches it, and only then reads the one before."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax

from jetllama.api.request import Request
from jetllama.engine.costs import estimate_costs
from jetllama.engine.devices import apart_from_callers_settings, refuse_forked_process
from jetllama.engine.operations import State
from jetllama.engine.runner import Runner, warm_up
from jetllama.errors import (
    JetllamaError,
    OverloadedError,
    RequestError,
    StepError,
    UnavailableError,
)
from jetllama.models.decoder import Decoder
from jetllama.runtime.client import Stats
from jetllama.runtime.draft_model import DraftModel
from jetllama.scheduler.beams import BeamJob
from jetllama.scheduler.costs import Costs
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.pooling_job import PoolingJob
from jetllama.scheduler.prompt_lookup import PromptLookup
from jetllama.scheduler.request_state import RequestState
from jetllama.scheduler.scheduler import Plan, Scheduler
from jetllama.scheduler.speculation import Speculation
from jetllama.step import PADDING_ROW, Adapter, Step, StepOutput
from jetllama.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
LONGEST_STEP_SECONDS = 600
_MOST_FAILURES_IN_A_ROW = 3
_TEXTS_FOR_AN_ANSWER = 16  # A text to embed or score takes this many times less of the queue.


class _Launched(NamedTuple):
    plan: Plan
    outputs: list[jax.Array]


class _Pause(NamedTuple):
    drained: Future[None]
    held: dict[Request, list[Job]]  # What has come since the pause began.


class EngineLoop:
    """Any thread may submit, cancel and close. Only the loop's own touches the scheduler."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        max_queue: int | None = None,
        *,
        threaded: bool = True,
        draft: DraftModel | None = None,
        costs: Costs | None = None,
    ) -> None:
        """Up to `max_queue` sequences of each tenant may wait.

        Unless it is `threaded`, its owner calls `turn`.
        """
        layout = runner.layout
        self.layout = layout
        self.runner = runner
        self.runners = [runner, draft.runner] if draft else [runner]
        self.weight_version = 0
        self._draft = draft
        self.tokenizer = tokenizer
        costs = costs or estimate_costs(layout)
        self.scheduler = Scheduler(
            PageAllocator(layout.cache_groups, layout.page_size, costs),
            batch_size=layout.sequences,
            token_budget=layout.step_tokens,
            proposer=draft or (PromptLookup() if layout.draft_tokens else None),
            draft_rows=layout.sample_rows,
            lora_slots=layout.lora_slots,
            tile_slots=layout.tile_slots,
            restore_budget=layout.restored_pages_per_step,
            long_after=layout.model.rope.long_after,
        )
        self.live = True
        if layout.model.pooling and max_queue is not None:
            max_queue *= _TEXTS_FOR_AN_ANSWER
        self.capacity = float("inf") if max_queue is None else layout.sequences + max_queue
        self._state: State | None = runner.new_state()
        self._in_flight: list[_Launched] = []
        self._failures_in_a_row = 0
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # No job enters the inbox once `live` is false.
        self._submitted: Counter[str] = Counter()  # How many sequences have come, by tenant.
        self._turn_started_at: float | None = None
        self._pause: _Pause | None = None
        self._thread = threading.Thread(target=self._run, name="jetllama-engine", daemon=True)
        if threaded:
            self._thread.start()

    @apart_from_callers_settings()
    def warm_up(self) -> None:
        """Compiles every program now."""
        refuse_forked_process()
        warm_up([(each, *program) for each in self.runners for program in each.step_programs()])

    @property
    def unfinished(self) -> int:
        """How many submitted sequences have not ended."""
        return sum(map(self.unfinished_of, list(self._submitted)))

    def unfinished_of(self, tenant: str) -> int:
        return self._submitted[tenant] - self.scheduler.ended[tenant]

    @property
    def stalled(self) -> bool:
        """Whether it has been at one step for longer than any should take."""
        started_at = self._turn_started_at
        return started_at is not None and time.monotonic() - started_at > LONGEST_STEP_SECONDS

    def stats(self) -> Stats:
        """A loop that has stopped reports only its past."""
        scheduler = self.scheduler
        past = Stats(
            programs=sum(each.compiled for each in self.runners),
            load_seconds=self.runner.load_seconds,
            replaced_kernels=[name for each in self.runners for name in each.replaced_kernels],
            counts=Counter(scheduler.counts),
        )
        if not self.live:
            return past
        stalled = self.stalled
        pause = self._pause  # Read once, since the loop's thread may end it.
        held = list(pause.held.values()) if pause else []  # A copy, since that thread adds to it.
        return replace(
            past,
            live_replicas=0 if stalled else 1,
            stalled_replicas=1 if stalled else 0,
            waiting=len(scheduler.waiting) + sum(map(len, held)),
            slots=scheduler.batch_size,
            slots_used=scheduler.width,
            weight_version=self.weight_version,
            page_size=self.layout.page_size,
            pages=self.layout.pages,
            pages_used=round(scheduler.pages.usage * self.layout.pages),
            host_pages=self.layout.host_pages,
            host_pages_used=round(scheduler.pages.host_usage * self.layout.host_pages),
            lora_slots=self.layout.lora_slots,
            unfinished=self.unfinished,
        )

    @property
    def adapters_on_device(self) -> list[Adapter]:
        return [each for each in self.scheduler.lora_slots.loaded if each and self.live]

    def submit(self, states: Sequence[RequestState]) -> None:
        """Takes all of one tenant's requests, or raises and takes none."""
        count = sum(state.request.width for state in states)
        tenant = states[0].request.tenant if states else ""
        if count > self.capacity:
            raise RequestError(f"this asks for {count} sequences, and the limit is {self.capacity}")
        jobs = [job for state in states for job in self._jobs(state)]
        with self._lock:
            if not self.live:
                raise UnavailableError("the engine has stopped")
            if self.unfinished_of(tenant) + count > self.capacity:
                raise OverloadedError("the queue is full; try again shortly")
            self._submitted[tenant] += count
            self._inbox.put(partial(self._add, jobs))

    def cancel(self, request: Request) -> None:
        """Ends a request before the next step. One that has ended is ignored."""
        self._inbox.put(partial(self._cancel, request))

    def pause(self) -> Future[None]:
        """Holds back later requests until `resume`. The future is done once earlier ones have ended.

        From then on, if the loop is still `live`, the caller may change the cache and the weights.
        """
        drained: Future[None] = Future()
        with self._lock:
            if self.live:
                self._inbox.put(partial(setattr, self, "_pause", _Pause(drained, {})))
            else:
                drained.set_result(None)
        return drained

    def resume(self) -> None:
        self._inbox.put(self._resume)

    def swap_weights(self, model: Decoder, version: int) -> None:
        """The loop must be paused. No prefix of the old weights is found again."""
        self.runner.swap_weights(model)
        self.scheduler.restart()
        self.weight_version = version

    def free_cache(self) -> None:
        """The loop must be paused. Its next step allocates another."""
        self._drop_device_state()
        self.scheduler.restart()
        if self._draft:
            self._draft.free_cache()

    def allocate_cache(self) -> State:
        self._state = self._state or self.runner.new_state()
        return self._state

    def close(self) -> None:
        """Stops the loop's thread. Requests that are still running get an error."""
        with self._lock:
            self.live = False
        self._inbox.put(lambda: None)  # Wakes an idle loop.
        will_end = self._thread.is_alive() and not self.stalled
        if will_end and threading.current_thread() is not self._thread:
            self._thread.join()

    def turn(self) -> None:
        """Reads the inbox and advances by one step. Raises only if the engine cannot go on."""
        self._read_inbox()
        if self._pause and self._is_idle:
            self._report_drained()
            return
        self._turn_started_at = time.monotonic()
        try:
            self._advance()
            return
        except Exception:
            logger.exception("A step failed")
        finally:
            self._turn_started_at = None
        self._recover()  # Only now has the traceback let go of the old cache.

    @property
    def _is_idle(self) -> bool:
        return not (self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def _report_drained(self) -> None:
        if self._pause and not self._pause.drained.done():
            self._pause.drained.set_result(None)

    def _add(self, jobs: list[Job]) -> None:
        if self._pause:
            for job in jobs:
                self._pause.held.setdefault(job.request, []).append(job)
            return
        for job in jobs:
            job.state.weight_version = self.weight_version
        self.scheduler.add(jobs)

    def _cancel(self, request: Request) -> None:
        if self._pause:
            self.scheduler.add(self._pause.held.pop(request, ()))  # Which counts them as they end.
        self.scheduler.cancel(request)

    def _resume(self) -> None:
        self._report_drained()
        pause, self._pause = self._pause, None
        for jobs in pause.held.values() if pause else ():
            self._add(jobs)

    def _jobs(self, state: RequestState) -> list[Job]:
        request = state.request
        if request.pooling:
            return [PoolingJob(state, self.tokenizer, self.layout.model.runs_whole)]
        if request.is_beam_search:
            return [BeamJob(state, self.tokenizer)]
        return [
            Job(state, index, self.tokenizer, self._speculation(request))
            for index in range(request.params.n)
        ]

    def _speculation(self, request: Request) -> Speculation | None:
        most = self.runner.layout.draft_tokens
        if not most or request.params.adjusts_logits:  # A penalty depends on the choice before.
            return None
        return Speculation(most, self.scheduler.counts)

    def _run(self) -> None:
        scheduler = self.scheduler
        try:
            while self.live:
                if self._is_idle:
                    self._report_drained()
                    first_message = self._inbox.get()  # Sleeps until there is work.
                    first_message()
                    del first_message  # Or it would keep its requests alive.
                self.turn()
        except Exception:
            logger.exception("The engine cannot recover, and has stopped")
        finally:
            with self._lock:
                self.live = False
            self._read_inbox()
            self._resume()
            self._fail(
                [*scheduler.running, *scheduler.waiting], UnavailableError("the engine has stopped")
            )
            self._drop_device_state()

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            message = self._inbox.get()
            message()

    def _advance(self) -> None:
        """Launches the next step, and records the one before, in whichever order the jobs allow."""
        if self._in_flight and self.scheduler.waits_for_host:
            self._record_oldest()
            self._read_inbox()
        plan = self.scheduler.plan()
        if plan.step.spans or plan.step.preparations:
            self._launch(plan, self.allocate_cache())
        if self._in_flight and self._in_flight[0].plan is not plan:
            self._record_oldest()

    def _launch(self, plan: Plan, state: State) -> None:
        launched = _Launched(plan, outputs=[])
        self._in_flight.append(launched)  # First, so that a failed launch fails these jobs.
        step = plan.step
        step.pools = self.layout.model.pooling is not None
        if not step.rows:  # Steps with no output to wait for would pile up in the device's queue.
            step.rows.append(PADDING_ROW)
        if plan.needs_masks:
            if len(self._in_flight) > 1:
                # Masks depend on the last step's tokens. They are made while the forward pass runs.
                self.runner.run(state, replace(step, rows=[], masks={}))
                step = Step(rows=step.rows, masks=step.masks)
                self._record_oldest()
            plan.add_masks()
        launched.outputs.extend(self.runner.run(state, step))

    def _record_oldest(self) -> None:
        plan, outputs = self._in_flight[0]
        read = StepOutput.read_pooled if plan.step.pools else StepOutput.read
        self.scheduler.record(plan, read(outputs))
        self._failures_in_a_row = 0
        self.scheduler.counts["steps"] += 1
        del self._in_flight[0]

    def _fail(self, jobs: Iterable[Job], error: JetllamaError) -> None:
        for request in {job.request for job in jobs}:
            self.scheduler.cancel(request, error)

    def _drop_device_state(self) -> None:
        self._state = None
        self._in_flight = []

    def _recover(self) -> None:
        """Fails the jobs of the steps in flight. The rest are recomputed, on a new cache."""
        suspects = [job for launched in self._in_flight for job, _, _ in launched.plan.shares]
        self._fail(
            suspects or self.scheduler.running,
            StepError("the model's step failed; see the server's log"),
        )
        self._drop_device_state()
        self.scheduler.restart()
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            raise StepError(f"{self._failures_in_a_row} steps failed in a row")
        self._state = self.runner.new_state()
