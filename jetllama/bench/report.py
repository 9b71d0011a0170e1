"""Turns replies into figures, tables and a plot."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from jetllama.bench.clients import Reply
from jetllama.util.tables import markdown_table

LatencyStats = dict[str, float] | None  # Milliseconds; None when no reply qualifies.
_ERRORS_LISTED = 5
_LATENCIES = {
    "ttft_ms": "time to first token",
    "tpot_ms": "time per output token, after the first",
    "itl_ms": "inter-token latency",
    "e2e_ms": "end-to-end latency",
    "jetstream_tpot_ms": "JetStream's TPOT: end-to-end over tokens",
}


@dataclass(frozen=True)
class BenchReport:
    """One round's figures.

    Counts and rates cover all successes. Latencies cover the replies of two tokens or more.
    """

    concurrency: int | None
    successful_requests: int
    failed_requests: int
    empty_replies: int
    single_token_replies: int
    errors: dict[str, int]
    duration_s: float
    input_tokens: int
    output_tokens: int
    request_throughput: float
    input_throughput: float
    output_throughput: float
    ttft_ms: LatencyStats
    tpot_ms: LatencyStats
    itl_ms: LatencyStats
    e2e_ms: LatencyStats
    jetstream_tpot_ms: LatencyStats


def _latency_stats(seconds: list[float]) -> LatencyStats:
    if not seconds:
        return None
    figures = [np.mean(seconds), *np.percentile(seconds, [50, 90, 99])]
    return {name: 1e3 * float(x) for name, x in zip(("mean", "median", "p90", "p99"), figures)}


def summarize(replies: list[Reply], concurrency: int | None) -> BenchReport:
    successful = [r for r in replies if r.error is None]
    timed = [r for r in successful if r.output_tokens > 1 and r.arrivals]
    streamed = [r for r in timed if len(r.arrivals) > 1]
    duration = max(r.ended_at for r in replies) - min(r.sent_at for r in replies)
    inputs = sum(r.input_tokens for r in successful)
    outputs = sum(r.output_tokens for r in successful)
    errors = Counter(r.error for r in replies if r.error is not None)
    return BenchReport(
        concurrency=concurrency,
        successful_requests=len(successful),
        failed_requests=len(replies) - len(successful),
        empty_replies=sum(r.output_tokens == 0 for r in successful),
        single_token_replies=sum(r.output_tokens == 1 for r in successful),
        errors=dict(errors.most_common(_ERRORS_LISTED)),
        duration_s=duration,
        input_tokens=inputs,
        output_tokens=outputs,
        request_throughput=len(successful) / duration,
        input_throughput=inputs / duration,
        output_throughput=outputs / duration,
        ttft_ms=_latency_stats([r.arrivals[0][0] - r.sent_at for r in timed]),
        tpot_ms=_latency_stats(
            [(r.arrivals[-1][0] - r.arrivals[0][0]) / (r.output_tokens - 1) for r in streamed]
        ),
        # Measured between messages, as a reader sees it: tokens that arrive together make one gap.
        itl_ms=_latency_stats([b - a for r in streamed for (a, _), (b, _) in pairwise(r.arrivals)]),
        e2e_ms=_latency_stats([r.ended_at - r.sent_at for r in timed]),
        jetstream_tpot_ms=_latency_stats(
            [(r.ended_at - r.sent_at) / r.output_tokens for r in timed]
        ),
    )


def _cells(stats: LatencyStats, *names: str) -> list[str]:
    return [f"{stats[name]:.1f}" if stats else "-" for name in names]


def describe(r: BenchReport) -> str:
    """One report, as text for a terminal."""
    rows = [["Milliseconds", "Mean", "Median", "P90", "P99"]]
    rows += [
        [text, *_cells(getattr(r, name), "mean", "median", "p90", "p99")]
        for name, text in _LATENCIES.items()
    ]
    return (
        f"Requests:    {r.successful_requests} successful ({r.empty_replies} empty, "
        f"{r.single_token_replies} of one token), {r.failed_requests} failed\n"
        f"Duration:    {r.duration_s:.2f} s\n"
        f"Tokens:      {r.input_tokens} input, {r.output_tokens} output\n"
        f"Throughput:  {r.request_throughput:.2f} requests/s, {r.input_throughput:.1f} input tokens/s, "
        f"{r.output_throughput:.1f} output tokens/s\n\n{markdown_table(rows)}"
    )


def sweep_table(reports: list[BenchReport]) -> str:
    """A Markdown table with a row for each level of concurrency."""
    rows = [["Concurrency", "Failed", "Output tokens/s"]]
    rows[0] += ["Median TTFT, ms", "P99 TTFT", "Median TPOT, ms", "P99 TPOT"]
    for r in reports:
        counts = [str(r.concurrency or "all"), str(r.failed_requests), f"{r.output_throughput:.1f}"]
        latencies = [*_cells(r.ttft_ms, "median", "p99"), *_cells(r.tpot_ms, "median", "p99")]
        rows.append(counts + latencies)
    return markdown_table(rows)


def as_json(reports: list[BenchReport], is_sweep: bool) -> str:
    return json.dumps({"sweep": [asdict(r) for r in reports]} if is_sweep else asdict(reports[0]))


def plot(reports: list[BenchReport], path: Path) -> None:
    """Draws median latencies against throughput, with a point for each level of concurrency."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("tpot", "ttft")):
        points = [
            (r.output_throughput, s["median"], r.concurrency)
            for r in reports
            if (s := getattr(r, f"{name}_ms"))
        ]
        axes.plot([x for x, _, _ in points], [y for _, y, _ in points], "o-")
        for x, y, level in points:
            axes.annotate(
                str(level), (x, y), xytext=(0, 6), textcoords="offset points", ha="center"
            )
        axes.margins(0.12)
        axes.set(
            xlabel="output tokens/s",
            ylabel=f"median {name.upper()}, ms",
            xlim=(0, None),
            ylim=(0, None),
        )
        axes.grid(alpha=0.3)
    figure.suptitle("Latency and throughput, by concurrency")
    figure.savefig(path, dpi=110)
