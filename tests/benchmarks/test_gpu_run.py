"""A rehearsal of `python -m benchmarks.gpu`, on a CPU."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu.__main__ import Stage, run_all
from tests.processes import ROOT


@pytest.mark.slow
def test_every_stage_runs_and_cudnns_failure_stops_no_other(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy", f"--output={tmp_path}"]
    done = subprocess.run([*command, "--seconds=3000"], cwd=ROOT, capture_output=True, text=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [name for name, stage in results.items() if stage["failure"]] == ["prefill cudnn"]
    assert (
        done.returncode == 1 and done.stdout.strip() == (tmp_path / "report.md").read_text().strip()
    )
    steps = {name: stage["result"] for name, stage in results.items() if name.startswith("decode")}
    assert [step["kernels"] for step in steps.values()] == ["cpu"] * 3 + ["portable"] * 3
    bf16, int8, int4 = (step["floor_bytes"] for step in list(steps.values())[:3])
    assert bf16 > int8 > 0 and bf16 > int4 > 0
    assert done.stdout.count("| portable") == 4 and "GB/s" in done.stdout
    assert json.loads((tmp_path / "check.json").read_text())["passed"]


def test_a_stage_that_hangs_is_ended_and_what_came_before_is_already_saved(tmp_path):
    saved = f"print(open({str(tmp_path / 'results.json')!r}).read().replace('\\n', ''))"
    stages = [
        Stage("hangs", ["-c", "import time; time.sleep(600)"], share=1),
        Stage("reads", ["-c", saved], share=199),
    ]
    results = run_all(stages, seconds=100, output=tmp_path)
    assert results["hangs"]["failure"].startswith("out of time")
    assert results["reads"]["result"] == {"hangs": results["hangs"]}
