"""One stream's speed on calibrated or imported checkpoints, beside a scheme of the same width.

usage: python -m benchmarks.speed.compare_checkpoints BASELINE SCHEME CHECKPOINT...
"""

import sys
from statistics import median

from benchmarks.measuring import decode_rate
from jetllama import LLM

ROUNDS = 21
FLAGS = {"quantize_kv_cache": True, "batch_size": 1, "max_cache_length": 128}


def main(baseline: str, scheme: str, *others: str) -> None:
    own = LLM(baseline, quantize_type=scheme, **FLAGS)
    for other in others:
        with LLM(other, **FLAGS) as llm:
            _, *pairs = (
                [decode_rate(each, 1, 4, 24) for each in (own, llm)] for _ in range(ROUNDS)
            )
        print(f"{other}: {median(b / a for a, b in pairs):.2f} of {scheme}'s speed")


if __name__ == "__main__":
    main(*sys.argv[1:])
