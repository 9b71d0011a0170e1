"""A pool of threads that one tenant cannot keep from the others."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class FairThreads:
    """A tenant hands over no more work than there are threads. The rest waits in its own line."""

    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._lines: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(count))

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        """If the caller is cancelled before the work starts, it never does."""
        async with self._lines[tenant]:
            return await asyncio.wrap_future(self._pool.submit(work))
