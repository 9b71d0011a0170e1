"""The figures of a counted step, beside their floors and vLLM's."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.tpu.cycles import peer
from benchmarks.tpu.cycles.step import Step
from jetllama.analysis import floors


@dataclass(frozen=True)
class Figures:
    """Cycles are for one sequence in one layer. Milliseconds are for the whole step."""

    topology: str
    layers: int
    sequences: int
    tokens: int
    dma_latency_us: float
    attention_cycles: float  # Attention, the cache write, and their preparation with RoPE.
    hbm_floor_cycles: float  # The cycles to read each cached token once.
    peer_cycles: dict[str, float]
    parts_ms: dict[str, float]
    floors_ms: dict[str, float]
    step_ms: float
    tokens_per_s: float  # Counts both decode and prefill tokens.


def count(step: Step, dma_latency: float, sampling: str, peer_folder: Path | None) -> Figures:
    layout, workload, clock = step.layout, step.workload, step.clock(dma_latency)
    layers, sequences, cached = layout.model.layers, len(workload.lengths), sum(workload.lengths)
    peer_cycles = {}
    if peer_folder:
        peer.load_package(peer_folder, step.generation)
        for name in peer.MODULES:
            kernel = peer.PeerKernel(name, layout, workload, step.dump_folder)
            peer_cycles[name] = kernel.cycles(clock, layers) / sequences
    parts = step.forward(clock).parts()
    if sampling != "none":
        parts["sampling"] = sum(step.sampling(clock, sampling).parts().values())
    parts_ms = {part: 1e3 * cycles / clock.hertz for part, cycles in sorted(parts.items())}
    floor_seconds = floors.step_floors(
        layout, step.chip, workload.tokens, cached, sampled_rows=sequences, scores=workload.scores
    )
    cached_bytes = cached * floors.cached_token_bytes(layout)
    return Figures(
        topology=step.topology,
        layers=layers,
        sequences=sequences,
        tokens=workload.tokens,
        dma_latency_us=dma_latency * 1e6,
        attention_cycles=parts["attention"] / layers / sequences,
        hbm_floor_cycles=cached_bytes / clock.bytes_per_cycle / sequences,
        peer_cycles=peer_cycles,
        parts_ms=parts_ms,
        floors_ms={part: 1e3 * seconds for part, seconds in asdict(floor_seconds).items()},
        step_ms=sum(parts_ms.values()),
        tokens_per_s=1e3 * workload.tokens / sum(parts_ms.values()),
    )


def present(figures: Figures) -> tuple[dict[str, Any], str, list[tuple[str, ...]]]:
    """The figures as a JSON object, and as a title and a table."""
    ours, floor = figures.attention_cycles, figures.hbm_floor_cycles
    title = [
        f"{figures.tokens} tokens of {figures.sequences} sequences through {figures.layers} layers "
        f"on {figures.topology}: {figures.step_ms:.2f} ms, {figures.tokens_per_s:,.0f} tokens/s. "
        "These are counts, not measurements.",
        f"Attention, in cycles a sequence a layer: {ours:,.0f}, {ours / floor:.2f} times the HBM "
        f"floor of {floor:,.0f}.",
        *(f"vLLM's {name}: {cycles:,.0f}." for name, cycles in figures.peer_cycles.items()),
    ]
    rows: list[tuple[str, ...]] = [("Part", "ms", "Floor, ms")]
    for part, milliseconds in figures.parts_ms.items():
        rows.append((part, f"{milliseconds:.3f}", f"{figures.floors_ms.get(part, 0):.3f}"))
    return asdict(figures), "\n".join(title), rows


def outline(step: Step, dma_latency: float, sampling: str) -> str:
    """Each kernel's loops and the instructions that cost the most, for tuning."""
    clock = step.clock(dma_latency)
    lines = [
        f"{name}:\n{schedule.outline()}"
        for name, schedule in step.forward_program.kernels().items()
    ]
    counts = {"forward": step.forward(clock)}
    if sampling != "none":
        counts["sampling"] = step.sampling(clock, sampling)
    for program, counted in counts.items():
        totals: dict[str, float] = defaultdict(float)
        for entry in counted.entries:
            each = entry.instruction
            kind = each.kernel or each.name.split(".")[0]
            totals[f"{entry.part} {kind} {each.result[:60]} {'/'.join(each.scopes[-2:])}"] += (
                entry.cycles
            )
        costliest = sorted(totals, key=totals.__getitem__, reverse=True)[:30]
        lines += [f"{program}:", *(f"{totals[name]:12,.0f} {name}" for name in costliest)]
    return "\n".join(lines)
