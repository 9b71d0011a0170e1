"""A budget for the int4 matmul, in the TPU compiler's cycles. It is a count, not a time."""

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


def test_int4_at_8_rows_stays_near_the_time_to_read_it():
    """At the longer of the two DMA latencies that are assumed, which is the harder."""
    flags = "--topology=v5e-8 --scheme=int4_blockwise --rows=8 --columns=4096 --channels=3584"
    command = [
        sys.executable,
        "-m",
        "benchmarks.tpu.matmul_cycles",
        *flags.split(),
        "--dma_latency=1.2",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    # Half a byte a weight and four bytes a block of 32, at 819 GB/s and 1.5 GHz.
    assert report["floor_cycles"] == round(4096 * 3584 * (1 / 2 + 4 / 32) / 819e9 * 1.5e9)
    assert report["floor_cycles"] < report["cycles"] <= 1.4 * report["floor_cycles"]
