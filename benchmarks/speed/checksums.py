"""The share of a stored checkpoint's load time that goes to checking its digests.

python -m benchmarks.speed.checksums CONVERTED_FOLDER
"""

import sys
import time
from statistics import median
from typing import Any
from unittest import mock

from jetllama import EngineConfig
from jetllama.checkpoint_convert.stored import digests
from jetllama.engine.loading.model_loader import ModelLoader

_ROUNDS = 7


def share_of_one_load(folder: str) -> tuple[float, float]:
    """Seconds to load, and the part of them that was spent checking."""
    chunk_digests, spent = digests.chunk_digests, []

    def timed(*arguments: Any) -> list[str]:
        start = time.perf_counter()
        result = chunk_digests(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    source = ModelLoader.open(EngineConfig(folder))
    layout = source.layout()
    with mock.patch.object(digests, "chunk_digests", timed):
        start = time.perf_counter()
        source.load(layout)
        seconds = time.perf_counter() - start
    return seconds, sum(spent) / seconds


def main() -> None:
    seconds, shares = zip(*(share_of_one_load(sys.argv[1]) for _ in range(_ROUNDS)))
    print(f"Loading takes {median(seconds):.2f} s, of which {median(shares):.1%} is checking.")


if __name__ == "__main__":
    main()
