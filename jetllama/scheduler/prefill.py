"""How prompts share what is left of a step, once every decoding sequence has its token.

The shortest goes first, so that a short prompt passes a long one. Half is kept for each tenant's
oldest, so that a long one still finishes. Prompts of one length therefore run in turn, which gives
sooner first tokens than running them side by side.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import takewhile

from jetllama.scheduler.job import Job

_SHARE_OF_OLDEST = 0.5
# Attention makes a prompt's later tokens cost more. While others decode, its chunks shrink, so
# that a step takes no more than about this many times as long as one at the start of a prompt.
_SLOWEST_STEP = 2


def shortest_first(prompts: Sequence[Job]) -> list[Job]:
    """A job waits for its own tenant's jobs of a lower `priority`, whatever their length.

    A tile cannot be cut, so the one that others have crowded out most often goes before them all.
    """
    best: dict[str, int] = {}
    for job in prompts:
        tenant, priority = job.request.tenant, job.request.params.priority
        best[tenant] = min(priority, best.get(tenant, priority))

    def turn(job: Job) -> tuple[int, int, int]:
        outranked_by = job.request.params.priority - best[job.request.tenant]
        return -job.missed_turns, outranked_by, job.uncomputed

    return sorted(prompts, key=turn)


def leader_of(job: Job, prompts: Iterable[Job], page_size: int) -> Job | None:
    """An earlier prompt that will compute a page which this job lacks. The job waits for that."""
    sequence = job.sequences[0]
    for other in takewhile(lambda each: each is not job, prompts):
        theirs = other.sequences[0]
        index = max(theirs.published, job.cached_pages)
        is_in_both = (index + 1) * page_size <= min(job.reusable, len(theirs.tokens))
        if not (theirs.tables and is_in_both):
            continue
        if sequence.digest(index, page_size) == theirs.digest(index, page_size):
            return other
    return None


class PrefillBudget:
    def __init__(self, tokens: int, prompts: Sequence[Job], others_decode: bool) -> None:
        """`prompts` are in the order that they were admitted. There is a token for each at least."""
        ready = [job for job in prompts if job.sequences[0].can_run]
        oldest = {job.request.tenant: job for job in reversed(ready)}.values()
        self._kept_for = {
            job: min(max(int(_SHARE_OF_OLDEST * tokens / len(oldest)), 1), job.uncomputed)
            for job in oldest
        }
        self._left = tokens - sum(self._kept_for.values())
        self.others_decode = others_decode
        self._served: set[Job] = set()

    def take(self, job: Job, wanted: int, token_cost: float) -> int:
        """How many tokens the job may add to this step. It gets one turn."""
        if job in self._served:
            return 0
        self._served.add(job)
        self._left += self._kept_for.pop(job, 0)
        weight = max(token_cost / _SLOWEST_STEP, 1) if self.others_decode else 1
        count = min(wanted, math.ceil(self._left / weight))
        self._left = max(self._left - math.ceil(count * weight), 0)
        return count
