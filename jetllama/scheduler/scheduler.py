"""Decides what each step runs. Plain Python: no arrays, no threads, no model.

`waiting.py` says who is admitted next. When pages run out, the job that was admitted last gives up
its own and is recomputed later, so the oldest always advances. Each decoding job gets its token first,
and `prefill.py` says how prompts share the rest.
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
from jetllama.scheduler.prefill import PrefillBudget, leader_of, shortest_first
from jetllama.scheduler.speculation import DraftRequest, Proposer
from jetllama.scheduler.tiles import TileSlots, fit_chunk, shortest_chunk
from jetllama.scheduler.waiting import WaitingJobs
from jetllama.step import NO_SLOT, LoadSlot, Step, StepOutput


@dataclass
class Plan:
    """A step, and which job each of its rows belongs to."""

    step: Step = field(default_factory=Step)
    shares: list[tuple[Job, int, int]] = field(default_factory=list)  # Each job's range of rows.
    tokens: int = 0  # The total over the step's spans.
    drafted: int = 0  # How many of those tokens are guesses.

    @property
    def needs_masks(self) -> bool:
        return any(job.constraint for job, _, _ in self.shares)

    def add_masks(self) -> None:
        """Completes the step's `Sample`. Every earlier step must have been recorded."""
        for job, first, end in self.shares:
            if job.constraint is not None:
                job.add_mask(self.step, first, end)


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
        tile_slots: int = 0,
        restore_budget: int = 1,
        long_after: int | None = None,
    ) -> None:
        """A step has up to `batch_size` sequences and `token_budget` tokens.

        The proposer's drafts may fill it up to `draft_rows`, beyond which a row is no longer
        nearly free. It also brings back about `restore_budget` pages from the host's memory.

        A sequence that grows past `long_after` is computed again, with LongRoPE's other frequencies.
        """
        assert token_budget >= max(batch_size, draft_rows)
        self.pages = pages
        self.lora_slots = LoraSlots(lora_slots)
        self._tile_slots = TileSlots(tile_slots)
        self.batch_size = batch_size
        self.token_budget = token_budget
        self.waiting = WaitingJobs()
        self.running: list[Job] = []
        self.width = 0  # How many sequences are running.
        self.counts = pages.counts
        self.ended: Counter[str] = Counter()  # How many sequences have ended, by tenant.
        self._widths: Counter[str] = Counter()  # Running sequences, by tenant.
        self._crowded_out: Job | None = None  # The job that the last step had no room for.
        # Searching for a long prefix is slow, so this job waits until pages may have changed hands.
        self._found_no_pages: Job | None = None
        self._admitted_since_large = 0
        self._proposer = proposer
        self._draft_rows = draft_rows
        self._restore_budget = restore_budget
        self._long_after = long_after
        self._chunked: list[Job] = []  # The jobs that had part of a prompt in the last step.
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
        self._tile_slots.forget()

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
        while self._chunked:
            self.pages.slide(self._chunked.pop().sequences[0])
            self._found_no_pages = None
        self._even_out_shares()
        if self._long_after:
            for job in list(filter(self._has_outgrown_its_rope, self.running)):
                self._requeue(job)
                job.sequences[0].become_long()
        preemptions = self.counts["preemptions"]
        step = plan.step
        page_size = self.pages.size
        prompts = []
        for job in self.running:  # Preemption shortens the list from its far end.
            row = len(step.rows)
            if job.decode_in_place(step, plan.tokens, page_size):
                plan.shares.append((job, row, row + 1))
                plan.tokens += 1
            elif job.uncomputed <= 1 and job.sequences[0].can_run:
                self._decode(plan, job)
            elif self._find_pages(plan, job, shortest_chunk(job.sequences[0])):
                prompts.append(job)
        if self.counts["preemptions"] == preemptions:  # Otherwise pages are already short.
            while self.waiting and self._admit(plan, prompts):
                prompts.append(self.running[-1])
        if prompts and prompts[0].runs_whole:
            self._run_whole(plan, prompts)
        elif prompts:
            self._restore(plan, prompts)
            self._prefill(plan, prompts)
        if self.waiting and self.width == self.batch_size:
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

    def _find_pages(self, plan: Plan, job: Job, count: int) -> bool:
        """Finds pages for its next `count` tokens, by preempting. False if it was itself preempted."""
        for sequence in job.sequences:
            self.pages.slide(sequence)
        for sequence in job.sequences:
            length = sequence.computed + count
            while not self.pages.prepare(sequence, length, plan.step.preparations):
                if self._preempt() is job:
                    return False
        return True

    def _extend(self, plan: Plan, job: Job, count: int) -> None:
        first = len(plan.step.rows)
        for sequence in job.sequences:
            job.extend(plan.step, sequence, plan.tokens, count)
            plan.tokens += count
            if sequence.tiles:
                self.counts["tiles_encoded"] += self._tile_slots.fill_in(plan.step, sequence)
            if not job.runs_whole:
                self.pages.publish(sequence)
        plan.shares.append((job, first, len(plan.step.rows)))

    def _decode(self, plan: Plan, job: Job) -> None:
        """Adds a job's next token, and as much of its guess as there is room for."""
        lead = job.sequences[0]
        if not job.uncomputed or len(lead.tokens) + lead.pending >= job.limit:
            return
        drafted = 0
        if job.guess and not lead.pending:
            drafted = max(0, min(len(job.guess), self._draft_room() - plan.drafted))
            if self._long_after and not lead.is_long:
                drafted = min(drafted, self._long_after - len(lead.tokens))
        if self._find_pages(plan, job, 1 + drafted):
            self._extend(plan, job, 1 + drafted)
            plan.drafted += drafted

    def _restore(self, plan: Plan, prompts: list[Job]) -> None:
        """Brings back prefixes from the host's memory, shortest first. Each gets a page at least."""
        left = self._restore_budget
        restoring = [job.sequences[0] for job in prompts if job.sequences[0].restores]
        for sequence in sorted(restoring, key=lambda each: len(each.restores)):
            count = min(max(left, 1), len(sequence.restores))
            self.pages.restore(sequence, count, plan.step.preparations)
            left -= count

    def _prefill(self, plan: Plan, prompts: list[Job]) -> None:
        """Spends the rest of the step on prompts. Nobody is preempted for that."""
        budget = PrefillBudget(self.token_budget - plan.tokens, prompts, plan.tokens > 0)
        for job in shortest_first(prompts):
            if not job.sequences[0].tables:
                if leader := leader_of(job, prompts, self.pages.size):
                    self._add_chunk(plan, leader, budget)  # Its turn goes to what it waits for.
                if leader_of(job, prompts, self.pages.size):
                    continue
                if not self._take_pages(job, others=self.width - job.width):
                    self._requeue(job)
                    continue
            self._add_chunk(plan, job, budget)

    def _run_whole(self, plan: Plan, prompts: list[Job]) -> None:
        """Adds each prompt that there is room for. The oldest always fits, so none starves."""
        for job in prompts:
            sequence, count = job.sequences[0], job.uncomputed
            if plan.tokens + count <= self.token_budget and count <= self.pages.room(sequence):
                self.pages.prepare(sequence, count, plan.step.preparations)
                self._extend(plan, job, count)

    def _add_chunk(self, plan: Plan, job: Job, budget: PrefillBudget) -> None:
        sequence, pages = job.sequences[0], self.pages
        if not sequence.can_run:
            return
        cost = pages.costs.of_token(sequence.computed, pages.groups)
        room = min(job.uncomputed, pages.room(sequence), self.token_budget - plan.tokens)
        count = budget.take(job, room, cost)
        if sequence.tiles and (count or not room):
            # The tower is slow, so others' answers get a token between one tile and the next.
            count = fit_chunk(sequence, count, room, one_tile=budget.others_decode)
            job.missed_turns = 0 if count else job.missed_turns + 1
        if count:
            pages.prepare(sequence, sequence.computed + count, plan.step.preparations)
            self._extend(plan, job, count)
            self._chunked.append(job)

    def _admit(self, plan: Plan, prompts: list[Job]) -> bool:
        """Gives the first waiting job a slot, if there is room for it."""
        job = self._next_job()
        request, state = job.request, job.state
        sequence = job.sequences[0]
        if sequence.pending:
            return False
        if self._has_outgrown_its_rope(job):
            sequence.become_long()
        if not self._take_room(job, prompts):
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
        return True

    def _is_large(self, job: Job) -> bool:
        return self.pages.share_needed(len(job.sequences[0].tokens)) > 0.5

    def _next_job(self) -> Job:
        """A job that takes most of the cache runs nearly alone, so others get a batch between two."""
        heads = self.waiting.heads(self._widths)
        if self._admitted_since_large >= self.batch_size:
            return heads[0]
        return next((job for job in heads if not self._is_large(job)), heads[0])

    def _take_room(self, job: Job, prompts: list[Job]) -> bool:
        """Whether the batch, the adapters and the cache all have room. If so, it has its pages.

        A job whose prefix is being computed takes its pages later, when it can share those.
        """
        fits_the_batch = self.width + job.width <= self.batch_size
        if not (fits_the_batch and self.lora_slots.has_room_for(job.state.adapter)):
            return False
        if job is self._found_no_pages:
            return False
        job.cached_pages = 0
        if leader_of(job, prompts, self.pages.size):  # Only then is a second search worth its time.
            job.cached_pages = self.pages.cached_pages(job.sequences[0], job.reusable)
        if leader_of(job, prompts, self.pages.size) or self._take_pages(job, self.width):
            return True
        self._found_no_pages = job
        return False

    def _take_pages(self, job: Job, others: int) -> bool:
        """A page is kept back for each other running sequence, or this would soon be preempted."""
        sequence, state = job.sequences[0], job.state
        if not self.pages.admit(sequence, job.reusable, spare=others):
            return False
        if state.cached_tokens is None:
            state.cached_tokens = sequence.computed
            self.counts["prompt_tokens"] += len(job.request.prompt)
            self.counts["prefix_hit_tokens"] += sequence.computed
        return True

    def _has_outgrown_its_rope(self, job: Job) -> bool:
        lead = job.sequences[0]
        if self._long_after is None or lead.is_long:
            return False
        return self._long_after < len(lead.tokens) + lead.pending < job.limit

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
        self._requeue(job)
        self.counts["preemptions"] += 1
        return job

    def _requeue(self, job: Job) -> None:
        self._vacate(job)
        self.waiting.put_back(job)

    def _vacate(self, job: Job) -> None:
        """Takes back a running job's slot and pages."""
        self.running.remove(job)
        self._crowded_out = self._found_no_pages = None  # There may be room now.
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
        if job is self._found_no_pages:
            self._found_no_pages = None
        siblings = self._jobs_of[job.request]
        siblings.remove(job)
        if not siblings:
            del self._jobs_of[job.request]
        self.ended[job.request.tenant] += job.width
