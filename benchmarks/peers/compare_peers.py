"""jetllama beside llama.cpp, ik_llama.cpp and CTranslate2: same weights and threads, rounds interleaved.

The peers are not dependencies. See worker.py for what --peer_python needs.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import measuring
from benchmarks.peers.worker import LONGEST, TEMPERATURE, TOP_K, TOP_P
from jetllama import LLM
from jetllama.analysis.floors import attention_work
from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.kernels.cpu.limits import thread_count
from jetllama.quantization.schemes import INT4_BLOCKWISE
from jetllama.util.files import cache_folder, open_folder
from jetllama.util.tables import markdown_table


class Measure(NamedTuple):
    streams: int
    context: int
    steps: int = 0  # With none, it measures prefill.
    sampled: bool = False


class Suite(NamedTuple):
    flags: dict[str, Any]
    peers: list[str]
    arithmetic: str  # Which of the processor's peaks limits it.
    measures: tuple[str, ...] = ("prefill", "decode_1", "decode_16")
    gguf: str | None = None  # The type of a peer's file that jetllama serves too.


MEASURES = {
    "prefill": Measure(1, 256),
    "decode_1": Measure(1, 32, steps=32),
    "decode_16": Measure(16, 8, steps=24),
    "sampled_16": Measure(16, 8, steps=24, sampled=True),
    "prefill_4096": Measure(1, 4096),
    "decode_4096": Measure(1, 4096, steps=32),
}
_INT8 = {"quantize_weights": True, "quantize_kv_cache": True}
_Q8_0 = ["llama.cpp Q8_0", "ik_llama.cpp Q8_0 f16", "ik_llama.cpp Q8_0 q8_0"]
SUITES = {
    "default": Suite(
        {},
        ["llama.cpp F16", "llama.cpp BF16", "ik_llama.cpp F16 f16", "ik_llama.cpp BF16 f16"],
        "float",
    ),
    "int8": Suite(
        _INT8,
        [*_Q8_0, "CTranslate2 int8"],
        "int8",
        ("prefill", "decode_1", "decode_16", "sampled_16"),
    ),
    "Q4_K_M": Suite({}, ["llama.cpp Q4_K_M", "ik_llama.cpp Q4_K_M f16"], "int4", gguf="Q4_K_M"),
    "int4": Suite(
        {"quantize_type": INT4_BLOCKWISE.name, "quantize_kv_cache": True},
        ["llama.cpp Q4_0", "ik_llama.cpp Q4_0 f16"],
        "int4",
    ),
    "long": Suite(_INT8, _Q8_0, "int8", ("prefill_4096", "decode_4096")),
}
Engine = Callable[[Measure], float]
Rates = dict[str, list[float]]  # Each round's, by the measure's name.


def ours(llm: LLM) -> Engine:
    llm.warm_up()
    sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}

    def rate(measure: Measure) -> float:
        streams, length, steps, sampled = measure
        if not steps:
            return measuring.prefill_rate(llm, length)
        return measuring.decode_rate(llm, streams, length, steps, **(sampling if sampled else {}))

    return rate


def limit(llm: LLM, suite: Suite, measure: Measure) -> float:
    """The rate at the processor's peak, or for decoding at the memory's bandwidth if that is lower."""
    computing = measuring.peak(suite.arithmetic) / measuring.multiply_adds_per_token(
        llm, measure.context
    )
    if not measure.steps:
        return computing
    cache = attention_work(llm.layout, measure.streams * measure.context, scores=0).bytes_read
    reading = measure.streams * measuring.bandwidth() / (measuring.bytes_per_token(llm) + cache)
    return min(computing, reading)


def peers_folder(options: argparse.Namespace) -> Path:
    """Where the peers keep the model in their own formats."""
    folder = cache_folder() / "peers" / options.checkpoint_path.strip("/").replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def peer(stack: ExitStack, name: str, options: argparse.Namespace) -> Engine:
    source = open_folder(options.checkpoint_path)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        source.require(file)
    folders = source.require("model.safetensors").parent, peers_folder(options)
    script = Path(__file__).with_name("worker.py")
    worker = stack.enter_context(
        subprocess.Popen(
            [options.peer_python, script, name, *folders, str(thread_count())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"IK_LLAMA_BUILD": options.ik_llama or ""},
        )
    )

    def rate(measure: Measure) -> float:
        print(json.dumps(measure), file=worker.stdin, flush=True)
        answers = (float(line.split()[1]) for line in worker.stdout if line.startswith("RATE "))
        return next(answers, None) or sys.exit(f"{name} failed; see worker.py for what it needs")

    rate(Measure(1, 32, steps=2))
    return rate


def run_suite(suite: Suite, options: argparse.Namespace) -> tuple[dict[str, Rates], Rates]:
    """Each engine's rates, ours first, and our limits."""
    rates: dict[str, Rates] = defaultdict(lambda: defaultdict(list))
    limits: Rates = defaultdict(list)
    with ExitStack() as stack:
        peers = {
            name: peer(stack, name, options)
            for name in suite.peers
            if (options.ik_llama or not name.startswith("ik_")) and name not in options.skip
        }
        gguf = suite.gguf and peers_folder(options) / f"{suite.gguf}.gguf"
        llm = LLM(gguf or options.checkpoint_path, max_cache_length=LONGEST, **suite.flags)
        engines = {"jetllama": ours(stack.enter_context(llm)), **peers}
        for label in [each for each in suite.measures if each not in options.skip] * options.rounds:
            measure = MEASURES[label]
            limits[label].append(limit(llm, suite, measure))  # It drifts, so it is taken just now.
            for name, engine in engines.items():
                time.sleep(0.3)  # The last engine's threads stop spinning.
                rates[name][label].append(engine(measure))
                print(f"{name}, {label}: {rates[name][label][-1]:.1f}", file=sys.stderr)
    return rates, limits


def over_the_fastest(mine: list[float], others: list[list[float]]) -> float:
    """The median of the rounds' ratios, since the machine's speed drifts from round to round."""
    return median(rate / theirs for rate, theirs in zip(mine, max(others, key=median)))


def summary(rates: dict[str, Rates], limits: Rates) -> dict[str, Any]:
    mine, *others = rates.values()
    return {
        "rates": rates,
        "ratios": {m: over_the_fastest(mine[m], [other[m] for other in others]) for m in mine},
        "shares_of_limit": {m: over_the_fastest(mine[m], [limits[m]]) for m in mine},
    }


def table(suite: str, result: dict[str, Any]) -> str:
    def spread(rates: list[float]) -> str:
        return f"{median(rates):.1f} ({min(rates):.0f}-{max(rates):.0f})"

    return markdown_table(
        [
            [f"{suite}: median tokens/s (range)", *result["ratios"]],
            *([name, *map(spread, rates.values())] for name, rates in result["rates"].items()),
            [
                "ours over the fastest peer",
                *(f"**{each:.2f}x**" for each in result["ratios"].values()),
            ],
            [
                "ours over its limit",
                *(f"{each:.0%}" for each in result["shares_of_limit"].values()),
            ],
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint_path", default=DEFAULT_CHECKPOINT)
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--ik_llama", help="the build folder of ik_llama.cpp")
    parser.add_argument("--skip", nargs="+", default=[], help="peers or measures to leave out")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=[*SUITES])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for suite in options.suites:
        result = summary(*run_suite(SUITES[suite], options))
        print(
            json.dumps({suite: result}) if options.json else table(suite, result) + "\n", flush=True
        )


if __name__ == "__main__":
    main()
