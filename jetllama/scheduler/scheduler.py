"""Decides what each step runs. Plain Python: no arrays, no threads, no model.

First come, first served. When pages run out, the newest job gives up its own and is recomputed
later, so the oldest always advances. Only the newest running job can be part-way through its
prompt, so going through them in order gives every other its token first.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from jetllama.errors import JetllamaError
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request import Request
from jetllama.step import LoadSlot, Step, StepOutput


@dataclass
class Plan:
    step: Step = field(default_factory=Step)
    shares: list[tuple[Job, int, int]] = field(default_factory=list)  # Each job's range of rows.
    tokens: int = 0
    drafted: int = 0


class Scheduler:
    def __init__(
        self, pages: PageAllocator, batch_size: int, token_budget: int, draft_rows: int = 0
    ) -> None:
        """Drafts may fill a step up to `draft_rows`, beyond which a row is no longer nearly free."""
        assert token_budget >= max(batch_size, draft_rows)
        self._draft_rows = draft_rows
        self.pages, self.batch_size, self.token_budget = pages, batch_size, token_budget
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.width = 0  # Of the running jobs.
        self.counts: Counter[str] = Counter()
        self._free_slots = list(reversed(range(batch_size)))

    def cancel(self, request: Request, error: JetllamaError | None = None) -> None:
        jobs = [job for job in (*self.running, *self.waiting) if job.request is request]
        for job in jobs:
            job.done = True
            self._retire(job)
        if jobs and error:
            request.sink(error)

    def restart(self) -> None:
        """The device's state is lost, and with it any step in flight. Every job is recomputed."""
        while self.running:
            self._preempt()
        self.pages.forget()

    @property
    def waits_for_host(self) -> bool:
        drafting = self._draft_room() > 0
        return any(job.waits_for_host or (drafting and job.guess) for job in self.running)

    def _draft_room(self) -> int:
        """None while others wait, or where a draft's pages could cost somebody theirs."""
        needed = 2 * self.width + self._draft_rows // self.pages.size
        return 0 if self.waiting or self.pages.free < needed else self._draft_rows - self.width

    def plan(self) -> Plan:
        """The next step. At most one earlier plan may be unrecorded, and none if `waits_for_host`."""
        plan, preemptions = Plan(), self.counts["preemptions"]
        for job in self.running:  # Preemption shortens the list from its far end.
            if job.decode_in_place(plan.step, plan.tokens, self.pages.size):
                plan.shares.append((job, len(plan.step.rows) - 1, len(plan.step.rows)))
                plan.tokens += 1
            else:
                self._extend(plan, job)
        calm = self.counts["preemptions"] == preemptions
        while calm and self.waiting and plan.tokens < self.token_budget and self._admit(plan):
            self._extend(plan, self.running[-1])
        return plan

    def record(self, plan: Plan, output: StepOutput) -> None:
        for job, first, end in plan.shares:
            if job.done:  # It ended while this step was in flight.
                continue
            try:
                job.record(output, first, end, self.pages)
            except JetllamaError as error:
                self.cancel(job.request, error)
                continue
            if job.done:
                self._retire(job)

    def _extend(self, plan: Plan, job: Job) -> None:
        pages, step, lead = self.pages, plan.step, job.sequences[0]
        length = len(lead.tokens) + lead.pending
        count = min(length - lead.computed, self.token_budget - plan.tokens)
        if count == 0 or length >= job.limit:
            return
        if job.guess and lead.computed == len(lead.tokens) - 1 and not lead.pending:
            room = min(self._draft_room() - plan.drafted, self.token_budget - plan.tokens - 1)
            extra = max(0, min(len(job.guess), room))
            count, plan.drafted = count + extra, plan.drafted + extra
        for sequence in job.sequences:
            while not pages.prepare(sequence, sequence.computed + count, step.preparations):
                if self._preempt() is job:
                    return
        first = len(step.rows)
        for sequence in job.sequences:
            job.extend(step, sequence, plan.tokens, count)
            plan.tokens += count
            pages.publish(sequence)
        plan.shares.append((job, first, len(step.rows)))

    def _admit(self, plan: Plan) -> bool:
        job = self.waiting[0]
        request, sequence = job.request, job.sequences[0]
        if sequence.pending or self.width + job.width > self.batch_size:
            return False
        # A page is kept back for each running sequence, or the newcomer would soon be preempted.
        if not self.pages.admit(sequence, job.reusable, spare=self.width):
            return False
        self.running.append(self.waiting.popleft())
        self.width += job.width
        job.slot = self._free_slots.pop()
        if request.params.adjusts_logits:
            answer = sequence.tokens[len(request.prompt) :]
            plan.step.preparations.append(
                LoadSlot(job.slot, request.prompt, answer, dict(request.params.logit_bias))
            )
        if request.started_at is None:
            request.started_at, request.cached_tokens = time.monotonic(), sequence.computed
            self.counts["prompt_tokens"] += len(request.prompt)
            self.counts["prefix_hit_tokens"] += sequence.computed
        return True

    def _preempt(self) -> Job:
        job = self.running[-1]
        self._vacate(job)
        self.waiting.appendleft(job)
        self.counts["preemptions"] += 1
        return job

    def _vacate(self, job: Job) -> None:
        self.running.remove(job)
        self.width -= job.width
        self._free_slots.append(job.slot)
        job.slot = -1
        job.release(self.pages)

    def _retire(self, job: Job) -> None:
        if job.slot < 0:
            self.waiting.remove(job)
        else:
            self._vacate(job)
        self.counts["ended"] += job.width
