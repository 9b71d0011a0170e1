"""How many cores and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from jetllama.errors import ConfigError


def _cgroup_values(root: Path, *files: str) -> Iterator[list[int]]:
    """The numbers in `files`, at each level of this process's cgroups that sets them."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            with suppress(OSError, ValueError):  # The file is absent, or says "max".
                yield [int(word) for name in files for word in (folder / name).read_text().split()]


def thread_count(root: Path = Path("/")) -> int:
    if requested := os.environ.get("JETLLAMA_NUM_THREADS"):
        if not requested.isdecimal() or not 1 <= int(requested) <= 1024:
            raise ConfigError(f"JETLLAMA_NUM_THREADS is {requested!r}; use a number from 1 to 1024")
        return int(requested)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_cgroup_values(root, "cpu.max"),
        *_cgroup_values(root, "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    # Workers spin, so having more of them than the CPU quota gets the whole process throttled.
    return min([allowed or 1, *(max(1, quota // period) for quota, period in quotas if quota > 0)])


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [*_cgroup_values(root, "memory.max"), *_cgroup_values(root, "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *map(math.prod, limits)])
