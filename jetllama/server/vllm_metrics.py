"""The `vllm:` series that vLLM's dashboards and the Gateway API's inference extension read.

As in vLLM, each of a request's `n` answers counts as a request.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from jetllama.api.outputs import Delta
from jetllama.api.request import Request
from jetllama.runtime.answers import Progress
from jetllama.runtime.client import Stats

# The buckets are vLLM's, since an alert names one by its bound, and a fleet's are summed by theirs.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50),
    *(60, 120, 240, 480, 960, 1920, 7680),
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
# The description of each histogram, grouped by their bounds.
_HISTOGRAMS: dict[tuple[float, ...], dict[str, str]] = {
    _FIRST_TOKEN_SECONDS: {"time_to_first_token_seconds": "From arrival to the first token."},
    _TOKEN_SECONDS: {
        "inter_token_latency_seconds": "Between one step's tokens of an answer and the next.",
        "request_time_per_output_token_seconds": "The mean time of an answer's later tokens.",
    },
    _REQUEST_SECONDS: {
        "e2e_request_latency_seconds": "From arrival to the last token.",
        "request_queue_time_seconds": "From arrival to a place in the batch.",
        "request_prefill_time_seconds": "From a place in the batch to the first token.",
        "request_decode_time_seconds": "From the first token to the last.",
        "request_inference_time_seconds": "From a place in the batch to the last token.",
    },
    _TOKENS: {
        "request_prompt_tokens": "The tokens of a prompt.",
        "request_generation_tokens": "The tokens of an answer.",
        "request_max_num_generation_tokens": "The tokens of the longest of a prompt's answers.",
    },
}
# Each counter's key in `Stats.counts`, and its description.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prompt_tokens", "Tokens looked for."),
    "prefix_cache_hits": ("prefix_hit_tokens", "Tokens found."),
    "num_preemptions": ("preemptions", "Answers preempted."),
}
# These would give away one request's size or hits, on a quiet server.
ABOUT_PROMPTS = (
    "vllm:prompt_tokens",
    "vllm:prefix_cache",
    "vllm:iteration_tokens",
    "vllm:request_prompt_tokens",
    "vllm:request_generation_tokens",
    "vllm:request_max_num_generation_tokens",
)


class _Histogram:
    """Lighter than the client library's, since one is updated for every token."""

    def __init__(self, description: str, bounds: Sequence[float]) -> None:
        self.description = description
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, map(float, self.bounds)), "+Inf"], accumulate(self.counts)))


@dataclass(slots=True)
class AnswerTimes:
    """How far an answer has got, by `time.monotonic`."""

    tokens: int = 0
    first_at: float = 0.0
    last_at: float = 0.0


class VllmMetrics:
    def __init__(self) -> None:
        self._histograms = {
            name: _Histogram(description, bounds)
            for bounds, described in _HISTOGRAMS.items()
            for name, description in described.items()
        }
        self._between_tokens = self._histograms["inter_token_latency_seconds"].observe
        self._endings = Counter(dict.fromkeys(("stop", "length", "abort"), 0))

    def record(
        self, delta: Delta, times: AnswerTimes, request: Request, progress: Progress
    ) -> None:
        now = time.monotonic()
        if times.first_at:
            self._between_tokens(now - times.last_at)
        else:
            times.first_at = now
            self._histograms["time_to_first_token_seconds"].observe(now - request.created_at)
        times.last_at = now
        times.tokens += len(delta.token_ids)
        if delta.finish_reason is not None:
            self._endings["length" if delta.finish_reason == "length" else "stop"] += 1
            self._record_end(times, request, progress)

    def count_unfinished(self, answers: int, *, failed: bool) -> None:
        """Counts answers that the engine took, and that then failed or were given up."""
        self._endings["error" if failed else "abort"] += answers

    def _record_end(self, times: AnswerTimes, request: Request, progress: Progress) -> None:
        started_at = progress.prefill.started_at or request.created_at
        decoding = times.last_at - times.first_at
        progress.longest_answer = max(progress.longest_answer, times.tokens)
        observed: dict[str, float] = {
            "e2e_request_latency_seconds": times.last_at - request.created_at,
            "request_queue_time_seconds": started_at - request.created_at,
            "request_prefill_time_seconds": times.first_at - started_at,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": times.last_at - started_at,
            "request_time_per_output_token_seconds": decoding / max(times.tokens - 1, 1),
            "request_prompt_tokens": len(request.prompt),
            "request_generation_tokens": times.tokens,
        }
        if not progress.answers_left:
            observed["request_max_num_generation_tokens"] = progress.longest_answer
        for name, value in observed.items():
            self._histograms[name].observe(value)

    def collect(self, model: str, stats: Stats) -> Iterator[Metric]:
        labels, values, counts = ["model_name", "engine"], [model, "0"], stats.counts
        not_running = stats.waiting + stats.transferring + stats.prefilled
        for name, text, value in (
            ("num_requests_running", "Answers in the batch.", stats.slots_used),
            ("num_requests_waiting", "Answers that wait for it.", not_running),
            ("kv_cache_usage_perc", "From 0 to 1.", stats.pages_used / max(stats.pages, 1)),
        ):
            gauge = GaugeMetricFamily(f"vllm:{name}", text, labels=labels)
            gauge.add_metric(values, value)
            yield gauge
        for name, (key, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", text, labels=labels)
            counter.add_metric(values, counts[key])
            yield counter
        endings = CounterMetricFamily(
            "vllm:request_success", "Answers ended.", labels=[*labels, "finished_reason"]
        )
        for reason, count in self._endings.items():
            endings.add_metric([*values, reason], count)
        yield endings
        for name, histogram in self._histograms.items():
            observed = HistogramMetricFamily(f"vllm:{name}", histogram.description, labels=labels)
            observed.add_metric(values, histogram.buckets(), histogram.total)
            yield observed
        computed = (
            counts["prompt_tokens"] - counts["prefix_hit_tokens"] + counts["generated_tokens"]
        )
        steps = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in a step.", labels=labels
        )
        steps.add_metric(values, [("+Inf", counts["steps"])], computed)
        yield steps


def for_routers(
    stats: Stats, running: Collection[str], waiting: Collection[str]
) -> Iterator[Metric]:
    """The series whose labels tell a router of the cache, and of the adapters that it may name."""
    cache = GaugeMetricFamily(
        "vllm:cache_config_info", "The cache's shape.", labels=["block_size", "num_gpu_blocks"]
    )
    cache.add_metric([str(stats.page_size), str(stats.pages)], 1)
    yield cache
    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    adapters = GaugeMetricFamily("vllm:lora_requests_info", "The time, in seconds.", labels=labels)
    adapters.add_metric(
        [str(stats.lora_slots), *(",".join(sorted(set(each))) for each in (running, waiting))],
        time.time(),
    )
    yield adapters
