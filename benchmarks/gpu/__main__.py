"""All that we want to know from a GPU, in under eight minutes, with no network and no weights.

    python -m benchmarks.gpu [--output=FOLDER]

Each stage is a process of its own, so one that fails, hangs or crashes the driver costs only itself.
`results.json` and `report.md` are written again after each.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.report import as_markdown

ROOT = Path(__file__).parents[2]
STEPS = ("bf16", "int8", "int4")
BACKENDS = ("default", "portable")


class Stage(NamedTuple):
    name: str
    arguments: list[str]  # For Python.
    share: int  # Its share of the time. What a stage does not use goes to the later ones.
    gives_json: bool = True


def stages(output: Path, toy: bool) -> list[Stage]:
    def measure(name: str, share: int) -> Stage:
        arguments = ["-m", "benchmarks.gpu.measure", *name.split(), *(["--toy"] if toy else [])]
        return Stage(name, arguments, share)

    tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", "tests/kernels/gpu"]
    check = ["-m", "jetllama", "check", "--json", f"--report={output / 'check.json'}"]
    return [
        measure("bandwidth", share=2),
        *(measure(f"decode {step} {backend}", share=4) for backend in BACKENDS for step in STEPS),
        *(measure(f"prefill {kind}", share=2) for kind in (*BACKENDS, "cudnn")),
        Stage("tests", tests, share=6, gives_json=False),
        Stage("check", check, share=10),
    ]


def run_stage(stage: Stage, seconds: float, output: Path) -> dict[str, Any]:
    """Its stdout and stderr are kept in files beside the results."""
    stem = output / stage.name.replace(" ", "-")
    out, log = stem.with_suffix(".out"), stem.with_suffix(".log")
    started_at = time.monotonic()
    with out.open("w") as stdout, log.open("w") as stderr:
        process = subprocess.Popen(
            [sys.executable, *stage.arguments],
            stdout=stdout,
            stderr=stderr,
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"out of time after {seconds:.0f} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    last_line = (out.read_text().strip().splitlines() or [""])[-1]
    has_json = stage.gives_json and last_line.startswith("{") and last_line.endswith("}")
    return {
        "failure": failure and f"{failure}; see {log.name} and {out.name}",
        "seconds": round(time.monotonic() - started_at, 1),
        "result": json.loads(last_line) if has_json else last_line,
    }


def run_all(to_run: list[Stage], seconds: float, output: Path) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    results: dict[str, Any] = {}
    for number, stage in enumerate(to_run):
        share = stage.share / sum(later.share for later in to_run[number:])
        results[stage.name] = run_stage(stage, share * (deadline - time.monotonic()), output)
        print(f"{stage.name}: {results[stage.name]['failure'] or 'done'}", file=sys.stderr)
        (output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (output / "report.md").write_text(as_markdown(results))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results"))
    parser.add_argument("--seconds", type=float, default=470, help="For all the stages together.")
    parser.add_argument("--toy", action="store_true", help="Tiny shapes, to rehearse on a CPU.")
    flags = parser.parse_args()
    output = flags.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    results = run_all(stages(output, flags.toy), flags.seconds, output)
    print(as_markdown(results))
    return 1 if any(each["failure"] for each in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
