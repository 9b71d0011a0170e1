"""What the speed benchmarks share: the machine's limits, and timing through `LLM`."""

import json
import platform
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import jax

from jetllama import LLM, SamplingParams
from jetllama.analysis.floors import attention_work, matmul_work
from jetllama.engine.layout import nbytes
from jetllama.kernels.cpu import library
from jetllama.kernels.cpu.limits import thread_count
from jetllama.models.experts import GroupedLinear

_BUILD = tempfile.TemporaryDirectory()


@cache
def _program(name: str, *flags: str) -> Path:
    program, source = Path(_BUILD.name, name), Path(__file__).with_name(f"{name}.cc")
    subprocess.run(["c++", "-O2", "-pthread", *flags, source, "-o", program], check=True)
    return program


def bandwidth() -> float:
    """Bytes a second, on as many threads as the kernels use."""
    program = _program("bandwidth", "-march=native")
    return float(subprocess.check_output([program, str(thread_count())]))


def peak(arithmetic: str) -> float:
    """Multiply-adds a second by "float", "int8" or "int4" weights, in the kernels' instruction set."""
    builds = json.loads((Path(library.__file__).parent / "native/flags.json").read_text())
    program = _program("peak", "-std=c++17", *builds[platform.machine()][library.load()])
    return json.loads(subprocess.check_output([program, str(thread_count())]))[arithmetic]


def multiply_adds_per_token(llm: LLM, prompt_length: int) -> float:
    """Those of a prompt's matmuls and attention."""
    layout = llm.layout
    attention = attention_work(layout, prompt_length, scores=prompt_length // 2)
    return (matmul_work(layout, 1).flops + attention.flops) / 2


def bytes_per_token(llm: LLM) -> int:
    """The weights that one decode step of one stream reads."""
    weights = llm.layout.abstract_weights
    unread = 0.0
    if experts := llm.layout.model.experts:
        nodes = jax.tree.leaves(weights.layers, lambda node: isinstance(node, GroupedLinear))
        held = nbytes([node for node in nodes if isinstance(node, GroupedLinear)])
        unread = held * (1 - experts.chosen / experts.count)
    return round(nbytes((weights.layers, weights.head)) - unread)


def fresh_prompt(length: int) -> list[int]:
    """Never seen before, so no cached prefix helps."""
    return random.choices(range(1000, 20000), k=length)


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def prefill_rate(llm: LLM, length: int, lora: str | None = None) -> float:
    prompt, start = fresh_prompt(length), time.perf_counter()
    llm.generate(prompt, greedy(1), lora=lora)
    return length / (time.perf_counter() - start)


def decode_rate(
    llm: LLM,
    streams: int,
    context: int,
    steps: int,
    loras: Sequence[str | None] = (None,),
    **sampling: float,
) -> float:
    """Tokens a second, from when every stream has its first token until one has its last."""

    def arrivals(stream: int) -> list[float]:
        lora = loras[stream % len(loras)]
        deltas = llm.stream(
            fresh_prompt(context), replace(greedy(steps + 1), **sampling), lora=lora
        )
        return [time.perf_counter() for _ in deltas]

    with ThreadPoolExecutor(streams) as threads:
        times = list(threads.map(arrivals, range(streams)))
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    # Whole steps only: count them on the stream that closes the window.
    closing = [at for at in min(times, key=lambda each: each[-1]) if at >= start]
    return streams * (len(closing) - 1) / (end - closing[0])


def _pass_on(log: Iterable[str]) -> None:
    """Shows a server's log, but for its line about each request."""
    sys.stderr.writelines(line for line in log if not line.startswith("request id="))


@contextmanager
def serving(
    *flags: str,
    program: Sequence[str] = ("-m", "jetllama", "serve"),
    env: Mapping[str, str] | None = None,
) -> Iterator[tuple[subprocess.Popen, str, str]]:
    """A server process, its gRPC address and its URL."""
    command = [sys.executable, *program, "--port=0", "--http_port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            while "Serving " not in log:
                log += process.stderr.readline() or sys.exit(log)
            threading.Thread(target=_pass_on, args=[process.stderr], daemon=True).start()
            url = re.search(r"API on (\S+)", log)
            yield process, re.search(r"gRPC on ([\d.:]+)", log)[1], url[1] if url else ""
        finally:
            process.terminate()
            process.wait()
