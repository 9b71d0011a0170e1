"""Seconds from a server's launch to its first token, with warm caches.

usage: python -m benchmarks.server.start OTHER_CHECKOUT [FLAGS...]

The other checkout's kernels must have been built.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

import httpx

from benchmarks.measuring import serving

ROUNDS = 5


def seconds(checkout: str, flags: tuple[str, ...]) -> float:
    start = time.perf_counter()
    program = ("-P", "-m", "jetllama", "serve")
    with serving(*flags, program=program, env=os.environ | {"PYTHONPATH": checkout}) as (_, _, url):
        httpx.post(
            f"{url}/v1/completions", json={"prompt": "Hi", "max_tokens": 1}
        ).raise_for_status()
        return time.perf_counter() - start


def main(other: str, *flags: str) -> None:
    checkouts = (other, str(Path(__file__).absolute().parents[2]))
    _, *pairs = ([seconds(each, flags) for each in checkouts] for _ in range(1 + ROUNDS))
    theirs, ours = map(median, zip(*pairs))
    print(f"{theirs:.1f} s there and {ours:.1f} s here: {median(b / a for a, b in pairs):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
