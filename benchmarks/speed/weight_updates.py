"""An update from arrays beside a warm restart, the memory after many, and what sleep gives back.

python -m benchmarks.speed.weight_updates [--quantize_weights]

A restart is a new process, up to its first token, with its files in memory and its programs cached.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

import jax
import psutil
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

from jetllama import LLM, SamplingParams
from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.engine.devices import return_freed_memory

ONE_TOKEN = SamplingParams(max_tokens=1)
RESTART = """
import jetllama
jetllama.LLM(**{flags}).generate("Hi", jetllama.SamplingParams(max_tokens=1))
"""


def resident_mib() -> float:
    return psutil.Process().memory_info().rss / 2**20


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize_weights", action="store_true")
    parser.add_argument("--updates", type=int, default=50)
    options = parser.parse_args()
    flags = {
        "quantize_weights": options.quantize_weights,
        "cache_tokens": 2048,
        "max_cache_length": 512,
    }
    llm = LLM(**flags)
    arrays = jax.block_until_ready(
        load_file(hf_hub_download(DEFAULT_CHECKPOINT, "model.safetensors"))
    )

    def update() -> None:
        llm.update_weights(arrays)
        llm.generate("Hi", ONE_TOKEN)

    def restart() -> None:
        subprocess.run([sys.executable, "-c", RESTART.format(flags=flags)], check=True)

    update()
    updates, restarts = zip(*((seconds(update), seconds(restart)) for _ in range(3)))
    ratio = median(mine / other for mine, other in zip(updates, restarts))
    print(f"update {median(updates):.2f} s, restart {median(restarts):.2f} s, ratio {ratio:.2f}")

    sizes = []
    for _ in range(options.updates):
        update()
        sizes.append(resident_mib())
    print(
        f"most MiB resident: {max(sizes[:10]):.0f} in the first ten, {max(sizes[-10:]):.0f} in the last"
    )

    llm.generate(
        [[token] * 500 for token in range(5)], ONE_TOKEN, progress=False
    )  # Fills the cache.
    return_freed_memory()  # So that only the cache's is counted.
    awake = resident_mib()
    llm.sleep()
    print(
        f"sleep freed {awake - resident_mib():.0f} MiB; the cache is {llm.layout.cache_bytes / 2**20:.0f}"
    )


if __name__ == "__main__":
    main()
