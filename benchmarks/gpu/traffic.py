"""Counts the bytes that a decode step moves to and from an H100's memory. It needs no GPU.

    python -m benchmarks.gpu.traffic [--portable] [--layers=N] [--json]

The step is Llama-3-8B's forward pass and greedy sampling, for 64 sequences of 1,024 tokens. The
count comes from the optimized HLO, so it is no timing, and a real card's autotuner may fuse
otherwise. It needs JAX's CUDA plugin and `ptxas`.
"""

import argparse
import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchmarks.gpu import control_flow, launches
from benchmarks.gpu.hlo import Program
from benchmarks.gpu.launches import CacheUse
from benchmarks.tpu.cycles.hlo import Instruction
from jetllama.analysis import floors
from jetllama.analysis.chips import h100_devices
from jetllama.api.config import EngineConfig
from jetllama.engine import programs
from jetllama.engine.layout import Layout, bucket_for
from jetllama.kernels.batch import Batch
from jetllama.models.config import ModelConfig
from jetllama.models.presets import find_preset
from jetllama.step import Row, Span, pack_rows
from jetllama.util.arrays import HostArray, ceil_div

SEQUENCES = 64
CONTEXT = 1024  # Each sequence's tokens, with the one that the step adds.
STEPS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "int8": {"quantize_type": "int8_per_channel", "quantize_kv_cache": True},
    "int4": {"quantize_type": "int4_blockwise"},
}
_CONTRIBUTORS = 8


@dataclass
class Tally:
    launches: int = 0
    read: int = 0
    written: int = 0

    @property
    def moved(self) -> int:
        return self.read + self.written

    def add(self, other: "Tally", times: int = 1) -> None:
        self.launches += times * other.launches
        self.read += times * other.read
        self.written += times * other.written


Tallies = dict[str, Tally]  # By a label that the same launch has in every layer.


def _label(launch: Instruction) -> str:
    name = re.sub(r"\.\d+", "", launch.name)
    return f"{name} {re.sub(r'{.*?}|/[*].*?[*]/', '', launch.result)}"


def count_program(text: str, inputs: Mapping[str, HostArray], use: CacheUse) -> Tallies:
    """Counts one run of a compiled program. `inputs` has the arguments that steer it, by name."""
    program = Program(text)
    cache = launches.cache_arrays(program)
    tallies: Tallies = defaultdict(Tally)
    for launch, runs in Counter(control_flow.executed(program, inputs)).items():
        if launches.is_launch(launch):
            read, written = launches.traffic(program, launch, cache, use)
            tallies[_label(launch)].add(Tally(1, round(read), round(written)), runs)
    return tallies


def count_forward(layout: Layout, lengths: list[int]) -> Tallies:
    """The forward pass in which sequences reach these lengths, by one token each."""
    spans, pages = [], 0
    for length in lengths:
        owned = array("i", range(pages, pages + ceil_div(length, layout.page_size)))
        spans.append(Span([0], length, [owned]))
        pages += len(owned)
    size = bucket_for(layout.token_buckets, len(lengths))
    batch = Batch.pack(spans, size, min(size, layout.sequences), layout.table_width)
    use = CacheUse(pages / layout.pages, len(lengths) / (layout.pages * layout.page_size))
    text = programs.lower_forward(layout, size).compile().as_text() or ""
    return count_program(text, {"batch_buffer": batch.buffer}, use)


def count_sampling(layout: Layout, sequences: int) -> Tallies:
    size = bucket_for(layout.row_buckets, sequences)
    rows = pack_rows([Row(hidden=n, slot=n) for n in range(sequences)], size)  # They are greedy.
    text = programs.lower_sample(layout, size).compile().as_text() or ""
    return count_program(text, {"rows": rows}, CacheUse(0, 0))


def floor_bytes(layout: Layout, lengths: list[int]) -> int:
    parts = (
        floors.attention_work(layout, sum(lengths), scores=sum(lengths)),
        floors.matmul_work(layout, len(lengths)),
        floors.sampling_work(layout, len(lengths)),
    )
    return round(sum(part.bytes_read for part in parts))


@dataclass
class StepCount:
    backend: str
    floor: int
    moved: int
    read: int
    written: int
    launches: int
    largest: Tallies


def count_step(
    config: EngineConfig, model: ModelConfig, lengths: list[int], compiled_layers: int
) -> StepCount:
    """Compiles `compiled_layers` and one fewer, and charges each further layer the difference."""

    def layout_with(layers: int) -> Layout:
        return Layout.of(config, replace(model, layers=layers), None, h100_devices(1))

    layout = layout_with(model.layers)
    further = model.layers - compiled_layers
    parts = [
        (count_sampling(layout, len(lengths)), 1),
        (count_forward(layout_with(compiled_layers), lengths), 1 + further),
    ]
    if further:
        parts.append((count_forward(layout_with(compiled_layers - 1), lengths), -further))
    total = Tally()
    tallies: Tallies = defaultdict(Tally)
    for part, times in parts:
        for label, tally in part.items():
            tallies[label].add(tally, times)
            total.add(tally, times)
    largest = sorted(tallies.items(), key=lambda item: -item[1].moved)[:_CONTRIBUTORS]
    return StepCount(
        backend=layout.backend.name,
        floor=floor_bytes(layout, lengths),
        moved=total.moved,
        largest=dict(largest),
        **asdict(total),
    )


def _print_step(name: str, step: StepCount) -> None:
    print(
        f"{name} ({step.backend}): {step.moved / 1e9:.1f} GB in {step.launches:,} launches, "
        f"{step.moved / step.floor:.2f} times the floor of {step.floor / 1e9:.1f} GB"
    )
    print("  read GB  written GB  launches")
    for label, tally in step.largest.items():
        print(f"{tally.read / 1e9:9.2f}{tally.written / 1e9:12.2f}{tally.launches:10}  {label:.80}")


def main() -> None:
    model = find_preset("llama-3", "8b")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--portable", action="store_true", help="count the plain-XLA backend")
    parser.add_argument(
        "--layers",
        type=int,
        default=2,
        help=f"how many layers to compile; with fewer than {model.layers} the rest are extrapolated",
    )
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--json", action="store_true", help="print JSON, in bytes")
    flags = parser.parse_args()
    if not 2 <= flags.layers <= model.layers:
        parser.error(f"--layers must be from 2 to {model.layers}")
    counts = {}
    for name in flags.steps:
        config = EngineConfig(
            batch_size=SEQUENCES,
            max_cache_length=2 * CONTEXT,
            portable_kernels=flags.portable,
            **STEPS[name],
        )
        counts[name] = count_step(config, model, [CONTEXT] * SEQUENCES, flags.layers)
        if not flags.json:
            _print_step(name, counts[name])
    if flags.json:
        print(json.dumps({name: asdict(step) for name, step in counts.items()}, indent=2))


if __name__ == "__main__":
    main()
