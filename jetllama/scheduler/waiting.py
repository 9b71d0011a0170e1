"""The order in which waiting jobs are admitted."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain, count
from typing import NamedTuple

from jetllama.scheduler.job import Job

OLDEST_GETS_ONE_IN = 4  # One admission in this many ignores priority.


class _QueueEntry(NamedTuple):
    priority: int
    arrival: int  # No two are the same, so jobs are never compared.
    job: Job


class _TenantQueue:
    """Preempted jobs go first. The others go by priority, lowest first, and then by arrival.

    Every fourth of those admissions goes to whichever has waited longest, so nobody starves.
    """

    def __init__(self) -> None:
        self._preempted: OrderedDict[Job, None] = OrderedDict()
        self._by_arrival: OrderedDict[Job, _QueueEntry] = OrderedDict()
        self._by_priority: list[_QueueEntry] = []
        self._arrivals = count()
        self._admissions = 0

    def __len__(self) -> int:
        return len(self._preempted) + len(self._by_arrival)

    def __iter__(self) -> Iterator[Job]:
        return chain(self._preempted, self._by_arrival)

    def add(self, job: Job) -> None:
        entry = _QueueEntry(job.request.params.priority, next(self._arrivals), job)
        self._by_arrival[job] = entry
        insort(self._by_priority, entry)

    def put_back(self, job: Job) -> None:
        self._preempted[job] = None
        self._preempted.move_to_end(job, last=False)

    def first(self) -> Job:
        if self._preempted:
            return next(iter(self._preempted))
        if (self._admissions + 1) % OLDEST_GETS_ONE_IN == 0:
            return next(iter(self._by_arrival))
        return self._by_priority[0].job

    def admit(self, job: Job) -> None:
        if job not in self._preempted:
            self._admissions += 1
        self.remove(job)

    def remove(self, job: Job) -> None:
        if job in self._preempted:
            del self._preempted[job]
        else:
            del self._by_priority[bisect_left(self._by_priority, self._by_arrival.pop(job))]


class WaitingJobs:
    """Each tenant has a queue. The tenant that has least of the batch goes next.

    Among equals, the one whose last turn was longest ago goes.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[str, _TenantQueue] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(self._queues.values())

    def _queue_of(self, job: Job) -> _TenantQueue:
        tenant = job.request.tenant
        if tenant not in self._queues:
            self._queues[tenant] = _TenantQueue()
            self._queues.move_to_end(tenant, last=False)
        return self._queues[tenant]

    def add(self, job: Job) -> None:
        self._queue_of(job).add(job)
        self._count += 1

    def put_back(self, job: Job) -> None:
        """Puts a preempted job at the very front of its tenant's queue."""
        self._queue_of(job).put_back(job)
        self._count += 1

    def heads(self, widths: Counter[str]) -> list[Job]:
        """Each tenant's next job, in their turns' order, given how much of the batch each has."""
        waiting = (tenant for tenant, queue in self._queues.items() if queue)
        return [self._queues[each].first() for each in sorted(waiting, key=widths.__getitem__)]

    def admit(self, job: Job) -> None:
        """Removes a job that `heads` gave, and passes the turn on."""
        self._queue_of(job).admit(job)
        self._queues.move_to_end(job.request.tenant)
        self._count -= 1

    def remove(self, job: Job) -> None:
        self._queue_of(job).remove(job)
        self._count -= 1
