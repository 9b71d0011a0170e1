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
from pathlib import Path
from statistics import median

from benchmarks.measuring import bandwidth, bytes_per_token, decode_rate, prefill_rate
from benchmarks.peers.worker import TEMPERATURE, TOP_K, TOP_P
from jetllama import LLM
from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.kernels.cpu.limits import thread_count
from jetllama.quantization.schemes import INT4_BLOCKWISE
from jetllama.util.files import cache_folder, open_folder
from jetllama.util.tables import markdown_table

MEASURES = {  # streams, context, steps, sampled
    "prefill": (1, 256, 0, False),
    "prefill_2048": (1, 2048, 0, False),
    "decode_1": (1, 32, 32, False),
    "decode_16": (16, 8, 24, False),
    "sampled_16": (16, 8, 24, True),
    "decode_long": (1, 2048, 32, False),
}
# Our flags, the peers that they are held against, and the measures.
SUITES = {
    "int8": (
        {"quantize_weights": True, "quantize_kv_cache": True},
        [
            "llama.cpp Q8_0",
            "llama.cpp Q8_0 flash",
            "CTranslate2 int8",
            "ik_llama.cpp Q8_0 f16",
            "ik_llama.cpp Q8_0 q8_0",
        ],
        [*MEASURES],
    ),
    "int4": (
        {"quantize_type": INT4_BLOCKWISE.name, "quantize_kv_cache": True},
        ["llama.cpp Q4_0", "llama.cpp Q4_0 flash", "ik_llama.cpp Q4_0 f16"],
        ["decode_1"],
    ),
    "bf16": ({}, ["llama.cpp F16", "llama.cpp F16 flash"], ["decode_1"]),
}
Engine = Callable[[int, int, int, bool], float]


def ours(llm: LLM) -> Engine:
    llm.warm_up()
    sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}

    def rate(streams: int, length: int, steps: int, sampled: bool) -> float:
        if not steps:
            return prefill_rate(llm, length)
        return decode_rate(llm, streams, length, steps, **(sampling if sampled else {}))

    return rate


def peer(name: str, options: argparse.Namespace) -> Engine:
    source = open_folder(options.checkpoint_path)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        source.require(file)
    work = cache_folder() / "peers" / options.checkpoint_path.strip("/").replace("/", "--")
    work.mkdir(parents=True, exist_ok=True)
    command = [
        Path(__file__).with_name("worker.py"),
        name,
        source.require("model.safetensors").parent,
        work,
    ]
    worker = subprocess.Popen(
        [options.peer_python, *command, str(thread_count())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"IK_LLAMA_BUILD": options.ik_llama or ""},
    )

    def rate(*measure: int) -> float:
        print(json.dumps(measure), file=worker.stdin, flush=True)
        answers = (float(line.split()[1]) for line in worker.stdout if line.startswith("RATE "))
        return next(answers, None) or sys.exit(f"{name} failed; see worker.py for what it needs")

    return rate


def run_suite(suite: str, options: argparse.Namespace) -> tuple[dict, list[float]]:
    """Each engine's rates by measure, and one stream's memory-bandwidth limit."""
    flags, peers, measures = SUITES[suite]
    measures = [measure for measure in measures if measure not in options.skip]
    rates, limits = defaultdict(lambda: defaultdict(list)), []
    with LLM(options.checkpoint_path, max_cache_length=2304, cache_tokens=4096, **flags) as llm:
        engines = {f"jetllama {suite}": ours(llm)}
        for name in peers:
            if (options.ik_llama or not name.startswith("ik_")) and name not in options.skip:
                engines[name] = peer(name, options)
                engines[name](1, 32, 2, False)
        for _ in range(options.rounds):
            for measure in measures:
                if measure == "decode_1":  # The bandwidth drifts, so it is taken just before ours.
                    limits.append(bandwidth() / bytes_per_token(llm))
                for name, engine in engines.items():
                    time.sleep(0.3)  # The last engine's threads stop spinning.
                    rates[name][measure].append(engine(*MEASURES[measure]))
                    print(f"{name}, {measure}: {rates[name][measure][-1]:.1f}", file=sys.stderr)
    return rates, limits


def over_the_fastest(mine: list[float], others: list[list[float]]) -> float:
    """The median of the rounds' ratios, since the machine's speed drifts from round to round."""
    return median(rate / theirs for rate, theirs in zip(mine, max(others, key=median)))


def spread(rates: list[float] | None) -> str:
    return f"{median(rates):.1f} ({min(rates):.0f}-{max(rates):.0f})" if rates else ""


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
    report = {"ratios": {}, "rates": {}, "limits": {}}
    rows = [["Tokens/s: median (range)", *MEASURES]]
    for suite in options.suites:
        rates, limits = run_suite(suite, options)
        mine, *others = rates.values()
        ratios = {m: over_the_fastest(mine[m], [other[m] for other in others]) for m in mine}
        report["ratios"] |= {m if suite == "int8" else f"{suite}_{m}": r for m, r in ratios.items()}
        report["rates"] |= rates
        report["limits"][suite] = median(limits) if limits else None
        for name, measured in {**rates, "bandwidth limit": {"decode_1": limits}}.items():
            rows.append([name, *(spread(measured.get(m)) for m in MEASURES)])
        share = over_the_fastest(mine["decode_1"], [limits]) if limits else 0
        cells = (f"**{ratios[m]:.2f}x**" if m in ratios else "" for m in MEASURES)
        rows.append(["ours over the fastest peer", *cells])
        rows.append(
            ["ours over the limit", *(f"{share:.0%}" * (m == "decode_1") for m in MEASURES)]
        )
    print(json.dumps(report) if options.json else markdown_table(rows))


if __name__ == "__main__":
    main()
