"""A thread pool that one tenant cannot monopolize."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class FairThreadPool:
    """Each tenant submits at most one task per thread. Its other tasks wait in its own queue."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._semaphores: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(count)
        )

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """Runs `work` on a thread. It never starts if the caller is cancelled first."""
        async with self._semaphores[tenant]:
            return await asyncio.wrap_future(self._pool.submit(work))
