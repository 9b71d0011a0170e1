"""A ShareGPT file at concurrency 16: through `LLM`, our server, and JetStream's orchestrator.

usage: python -m benchmarks.server.compare_drivers SHAREGPT_JSON [ROUNDS]
Each run starts a new engine, so that no cached prefix carries over.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

from benchmarks.measuring import serving
from jetllama import LLM, SamplingParams
from jetllama.bench.config import BenchConfig
from jetllama.bench.datasets import make_samples
from jetllama.bench.load import run_benchmark
from jetllama.tokenization.loading import load_tokenizer
from jetllama.util.tables import markdown_table

FLAGS = {"quantize_weights": True, "quantize_kv_cache": True, "max_cache_length": 2048}


def in_process(config: BenchConfig) -> list[float]:
    with LLM(**FLAGS) as llm, ThreadPoolExecutor(config.concurrency) as threads:
        llm.warm_up()
        samples, start = make_samples(config, llm.tokenizer), time.perf_counter()
        results = threads.map(
            lambda s: llm.generate(
                s.prompt, SamplingParams(max_tokens=s.max_tokens, temperature=0)
            )[0],
            samples,
        )
        tokens = sum(len(r.token_ids) - (r.finish_reason == "stop") for r in results)
        return [tokens, tokens / (time.perf_counter() - start)]


def served(config: BenchConfig, orchestrator: str) -> list[float]:
    flags = [f"--{name}={value}" for name, value in FLAGS.items()]
    with serving(f"--orchestrator={orchestrator}", *flags) as (_, address, _):
        (r,) = asyncio.run(
            run_benchmark(replace(config, server=address), load_tokenizer(None, config.tokenizer))
        )
    assert not r.failed_requests
    return [r.output_tokens, r.output_throughput, r.ttft_ms["median"], r.tpot_ms["median"]]


def main(path: str, rounds: str = "3") -> None:
    config = BenchConfig(dataset_path=path, chat=True, num_prompts=40, concurrency=16)
    runs = [
        [in_process(config), served(config, "jetllama"), served(config, "jetstream")]
        for _ in range(int(rounds))
    ]
    rows = [["", "Output tokens", "Output tokens/s", "Median TTFT, ms", "Median TPOT, ms"]]
    for name, results in zip(
        ("`LLM`", "gRPC, our scheduler", "gRPC, JetStream's orchestrator"), zip(*runs)
    ):
        rows.append([name, *(f"{median(figure):.1f}" for figure in zip(*results)), "", ""][:5])
    print(markdown_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
