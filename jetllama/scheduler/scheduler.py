"""Decides what each step runs. Plain Python: no arrays, no threads, no model.

`waiting.py` says who is admitted next. When pages run out, the job that was admitted last gives up
its own and is recomputed later, so the oldest always advances. Only the newest running job can be
part-way through its prompt, so going through them in order gives every other its token first.
"""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from jetllama.api.request import Request
from jetllama.errors import JetllamaError
from jetllama.scheduler.job import Job
from jetllama.scheduler.lora_slots import LoraSlots
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.speculation import DraftRequest, Proposer
from jetllama.scheduler.waiting import WaitingJobs
from jetllama.step import NO_SLOT, LoadSlot, Step, StepOutput


@dataclass
class Plan:
    """A step, and which job each of its rows belongs to."""

    step: Step = field(default_factory=Step)
    shares: list[tuple[Job, int, int]] = field(default_factory=list)  # Each job's range of rows.
    tokens: int = 0  # The total over the step's spans.
    drafted: int = 0  # How many of those tokens are guesses.


class Scheduler:
    def __init__(
        self,
        pages: PageAllocator,
        batch_size: int,
        token_budget: int,
        *,
        proposer: Proposer | None = None,
        draft_rows: int = 0,
        lora_slots: int = 0,
    ) -> None:
        """A step has up to `batch_size` sequences and `token_budget` tokens.

        The proposer's drafts may fill it up to `draft_rows`, beyond which a row is no longer
        nearly free.
        """
        assert token_budget >= max(batch_size, draft_rows)
        self.pages = pages
        self.lora_slots = LoraSlots(lora_slots)
        self.batch_size = batch_size
        self.token_budget = token_budget
        self.waiting = WaitingJobs()
        self.running: list[Job] = []
        self.width = 0  # How many sequences are running.
        self.counts: Counter[str] = Counter()
        self.ended: Counter[str] = Counter()  # How many sequences have ended, by tenant.
        self._widths: Counter[str] = Counter()  # Running sequences, by tenant.
        self._crowded_out: Job | None = None  # The job that the last step had no room for.
        self._admitted_since_large = 0
        self._proposer = proposer
        self._draft_rows = draft_rows
        self._free_slots = list(reversed(range(batch_size)))
        self._jobs_of: dict[Request, list[Job]] = {}  # Waiting and running jobs.

    def add(self, jobs: Iterable[Job]) -> None:
        """Puts jobs in the queue."""
        for job in jobs:
            self.waiting.add(job)
            self._jobs_of.setdefault(job.request, []).append(job)

    def cancel(self, request: Request, error: JetllamaError | None = None) -> None:
        """Ends the request's jobs. If it had any left, it is sent the error."""
        jobs = list(self._jobs_of.get(request, ()))
        for job in jobs:
            job.done = True
            self._retire(job)
        if jobs and error:
            jobs[0].state.send(error)

    def restart(self) -> None:
        """Queues every running job to be recomputed, since the device's state is lost."""
        while self.running:
            self._preempt()
        self.pages.forget()
        self.lora_slots.forget()

    @property
    def waits_for_host(self) -> bool:
        """Whether the last step must be recorded before the next is planned."""
        if any(map(attrgetter("waits_for_host"), self.running)):
            return True
        drafting = self._proposer is not None and self._draft_room() > 0
        return drafting and any(job.wants_draft for job in self.running)

    def plan(self) -> Plan:
        """The next step. At most one earlier plan may be unrecorded, and none if `waits_for_host`."""
        plan = Plan()
        self._even_out_shares()
        preemptions = self.counts["preemptions"]
        step = plan.step
        page_size = self.pages.size
        for job in self.running:  # Preemption shortens the list from its far end.
            row = len(step.rows)
            if job.decode_in_place(step, plan.tokens, page_size):
                plan.shares.append((job, row, row + 1))
                plan.tokens += 1
            else:
                self._extend(plan, job)
        if self.counts["preemptions"] == preemptions:  # Otherwise pages are already short.
            while self.waiting and plan.tokens < self.token_budget and self._admit(plan):
                self._extend(plan, self.running[-1])
        if self.waiting and self.width == self.batch_size:  # Even if the budget ran out first.
            self._crowded_out = self._next_job()
        return plan

    def record(self, plan: Plan, output: StepOutput) -> None:
        """Gives each job its rows of the plan's output, and retires those that end."""
        tokens = output.tokens
        generated = 0
        for job, first, end in plan.shares:
            if job.done:  # It ended while this step was in flight.
                continue
            if job.plain and first < end and job.record_plain(tokens[first]):
                generated += 1
                continue
            known = len(job.sequences[0].tokens)
            try:
                job.record(output, first, end, self.pages)
            except JetllamaError as error:
                self.cancel(job.request, error)
                continue
            generated += len(job.sequences[0].tokens) - known
            if job.done:
                self._retire(job)
        self.counts["generated_tokens"] += generated
        if self._proposer is not None and self._draft_room() > 0:
            self._ask_for_drafts(self._proposer)

    def _draft_room(self) -> int:
        """How many guessed tokens a step may have.

        There is no room while others wait, or where a draft's pages could cost somebody theirs:
        each sequence may start a page with its own token, and another with its draft.
        """
        needed = 2 * self.width + self._draft_rows // self.pages.size
        return 0 if self.waiting or self.pages.free < needed else self._draft_rows - self.width

    def _ask_for_drafts(self, proposer: Proposer) -> None:
        wanted = {
            job: DraftRequest(job.sequences[0], most, job.draft_options)
            for job in self.running
            if (most := job.longest_draft()) > 0
        }
        if wanted:
            for job, guess in zip(wanted, proposer.propose(list(wanted.values())), strict=True):
                job.take_guess(guess)

    def _extend(self, plan: Plan, job: Job) -> None:
        """Adds as many of a running job's tokens as the budget allows, and finds pages for them."""
        step = plan.step
        lead = job.sequences[0]
        length = len(lead.tokens) + lead.pending
        count = min(length - lead.computed, self.token_budget - plan.tokens)
        if count == 0 or length >= job.limit:
            return
        drafted = 0
        if job.guess and lead.computed == len(lead.tokens) - 1 and not lead.pending:
            room = min(self._draft_room() - plan.drafted, self.token_budget - plan.tokens - 1)
            drafted = max(0, min(len(job.guess), room))
        count += drafted
        for sequence in job.sequences:
            while not self.pages.prepare(sequence, sequence.computed + count, step.preparations):
                if self._preempt() is job:
                    return
        first = len(step.rows)
        for sequence in job.sequences:
            job.extend(step, sequence, plan.tokens, count)
            plan.tokens += count
            self.pages.publish(sequence)
        plan.drafted += drafted
        plan.shares.append((job, first, len(step.rows)))

    def _admit(self, plan: Plan) -> bool:
        """Gives the first waiting job a slot and pages, if there is room for it."""
        job = self._next_job()
        request, state = job.request, job.state
        sequence = job.sequences[0]
        if sequence.pending:
            return False
        if not self._take_room(job):
            self._crowded_out = job
            return False  # Those behind it wait too, or it would starve.
        self.waiting.admit(job)
        self._admitted_since_large = 0 if self._is_large(job) else self._admitted_since_large + 1
        self.running.append(job)
        self.width += job.width
        self._widths[request.tenant] += job.width
        job.move_to(self._free_slots.pop())
        job.lora_slot = self.lora_slots.hold(state.adapter, plan.step.preparations)
        if request.params.adjusts_logits:
            answer = sequence.tokens[len(request.prompt) :]
            plan.step.preparations.append(
                LoadSlot(job.slot, request.prompt, answer, request.params.logit_bias)
            )
        if state.started_at is None:
            state.started_at = time.monotonic()
            state.cached_tokens = sequence.computed
            self.counts["prompt_tokens"] += len(request.prompt)
            self.counts["prefix_hit_tokens"] += sequence.computed
        return True

    def _is_large(self, job: Job) -> bool:
        return 2 * len(job.sequences[0].tokens) > self.pages.count * self.pages.size

    def _next_job(self) -> Job:
        """A job that takes most of the cache runs nearly alone, so others get a batch between two."""
        heads = self.waiting.heads(self._widths)
        if self._admitted_since_large >= self.batch_size:
            return heads[0]
        return next((job for job in heads if not self._is_large(job)), heads[0])

    def _take_room(self, job: Job) -> bool:
        """Gives a job its first pages, if the batch, the adapters and the cache all have room."""
        return (
            self.width + job.width <= self.batch_size
            and self.lora_slots.has_room_for(job.state.adapter)
            # A page is kept back for each running sequence, or the newcomer would soon be preempted.
            and self.pages.admit(job.sequences[0], job.reusable, spare=self.width)
        )

    def _even_out_shares(self) -> None:
        """Makes room for a tenant that found none, at the cost of the one that has most.

        That one keeps at least as much as the other will have, so they do not take it back and forth.
        """
        job, self._crowded_out = self._crowded_out, None
        if job is None or job.done or not self.running or self._is_large(job):
            return
        wanted = self._widths[job.request.tenant] + job.width
        ((greediest, width),) = self._widths.most_common(1)
        newest = next(each for each in reversed(self.running) if each.request.tenant == greediest)
        if width - newest.width >= wanted:
            self._preempt(newest)

    def _preempt(self, job: Job | None = None) -> Job:
        """Sends a running job, by default the newest, to the front of the queue, and returns it."""
        job = job or self.running[-1]
        self._vacate(job)
        self.waiting.put_back(job)
        self.counts["preemptions"] += 1
        return job

    def _vacate(self, job: Job) -> None:
        """Takes back a running job's slot and pages."""
        self.running.remove(job)
        self._crowded_out = None  # There may be room now.
        self.width -= job.width
        self._widths[job.request.tenant] -= job.width
        self._free_slots.append(job.slot)
        job.move_to(NO_SLOT)
        self.lora_slots.release(job.lora_slot)
        job.release(self.pages)

    def _retire(self, job: Job) -> None:
        """Forgets a job that has ended, whether it was waiting or running."""
        if job.slot == NO_SLOT:
            self.waiting.remove(job)
        else:
            self._vacate(job)
        siblings = self._jobs_of[job.request]
        siblings.remove(job)
        if not siblings:
            del self._jobs_of[job.request]
        self.ended[job.request.tenant] += job.width
