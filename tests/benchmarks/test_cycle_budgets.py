"""Budgets for a step, in the TPU compiler's cycles. They are counts, not times.

The counter also fails if a kernel waits for more than its DMAs move, which the interpreter cannot
see where it comes of the compiler's tiling.
"""

import json
import subprocess
import sys

import pytest

from tests.compiling import needs_libtpu
from tests.processes import ROOT

pytestmark = [
    pytest.mark.slow,
    needs_libtpu,
]
LLAMA_3_8B = "--model=llama-3 --size=8b --batch_size=256 --max_cache_length=2048 --quantize_weights"


def count(flags):
    command = [sys.executable, "-m", "benchmarks.tpu.step_cycles", *flags.split(), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_whole_decode_step_on_v5e_8():
    report = count(f"{LLAMA_3_8B} --topology=v5e-8 --quantize_kv_cache --sampling=truncated")
    # A key, a value and their scales for 1,024 tokens, at 819 GB/s and 1.5 GHz.
    floor = 1024 * 2 * (128 + 4) / 819e9 * 1.5e9
    assert report["hbm_floor_cycles"] == pytest.approx(floor, rel=1e-3)
    assert floor < report["attention_cycles"] < 1.3 * floor
    assert sum(report["floors_ms"].values()) < report["step_ms"] < 10.5
    assert report["step_ms"] == pytest.approx(sum(report["parts_ms"].values()))


@pytest.mark.parametrize(("flags", "budget"), [("--quantize_kv_cache", 1.3), ("", 1.15)])
def test_decode_attention_on_v6e_4_at_the_longer_latency(flags, budget):
    common = f"{LLAMA_3_8B} --topology=v6e-4 --layers=4 --sampling=none --dma_latency=1.2"
    report = count(f"{common} {flags}")
    assert 1 < report["attention_cycles"] / report["hbm_floor_cycles"] < budget


def test_a_prompt_of_2048_tokens_on_v5e_8():
    flags = "--topology=v5e-8 --quantize_kv_cache --layers=8 --sampling=none --context=0"
    report = count(f"{LLAMA_3_8B} {flags} --prefill_tokens=2048 --max_batch_tokens=2048")
    # Four heads' two matmuls over the causal half, at 197 TFLOP/s and 1.5 GHz.
    floor = 4 * 2 * 2 * 128 * 2048**2 / 2 / 197e12 * 1.5e9
    assert floor < report["attention_cycles"] < 75_000


def test_eight_adapters_add_at_most_a_quarter_to_the_step():
    flags = f"{LLAMA_3_8B} --topology=v5e-8 --quantize_kv_cache --layers=4 --sampling=none"
    assert count(f"{flags} --max_loras=8")["step_ms"] < 1.25 * count(flags)["step_ms"]
