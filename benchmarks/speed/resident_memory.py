"""An engine's resident memory once it is ready, and as a long prompt fills its cache.

It takes the engine's flags, and the prompt is as long as they allow.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import psutil

from benchmarks.measuring import fresh_prompt, greedy
from jetllama import LLM, EngineConfig
from jetllama.util.options import parse_flags

REPORTS = 8


def resident_mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def main() -> None:
    (config,) = parse_flags([EngineConfig], sys.argv[1:])
    llm = LLM(**asdict(config))
    llm.warm_up()
    layout = llm.layout
    print(f"Ready: {resident_mib():,.0f} MiB, with a cache of {layout.cache_bytes / 2**20:,.0f}")
    length = min(layout.context, layout.length - 1)
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(llm.generate, fresh_prompt(length), greedy(1))
        for tokens in (length * part // REPORTS for part in range(1, REPORTS + 1)):
            while llm.client.stats().counts["steps"] * layout.step_tokens < tokens:
                if answer.done():
                    answer.result()
                time.sleep(0.1)
            seconds = time.perf_counter() - start
            print(f"{tokens:,} tokens: {resident_mib():,.0f} MiB, after {seconds:.0f} s")


if __name__ == "__main__":
    main()
