"""Prometheus metrics. Those that JetStream has keep its names, since autoscalers key on them."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jetllama.scheduler.loop import EngineLoop
from jetllama.scheduler.request import Request

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_TOKENS = tuple(4**power for power in range(10))
_COUNTS = {
    "steps": "Steps run.",
    "prompt_tokens": "Prompt tokens admitted.",
    "prefix_hit_tokens": "Prompt tokens found in cached pages.",
    "preemptions": "Times that a running answer gave up its pages.",
    "draft_tokens": "Tokens drafted.",
    "accepted_draft_tokens": "Drafted tokens that were right.",
}


class _SchedulerCollector(Collector):
    """Reads the scheduler when scraped, so that its loop knows nothing of metrics."""

    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop

    def collect(self) -> Iterator[Metric]:
        s = self._loop.scheduler
        accepted = s.counts["accepted_draft_tokens"] / max(s.counts["draft_tokens"], 1)
        used, gauge = s.width / s.batch_size, GaugeMetricFamily
        yield gauge("jetstream_prefill_backlog_size", "Answers waiting to run.", len(s.waiting))
        yield gauge("jetstream_slots_used_percentage", "Share of the batch in use, 0 to 1.", used)
        yield gauge("jetllama_pages", "Pages in the KV cache.", s.pages.count)
        yield gauge("jetllama_pages_used", "Pages that are held.", s.pages.count - s.pages.free)
        yield gauge("jetllama_programs", "Programs compiled.", self._loop.runner.compiled)
        yield gauge("jetllama_draft_acceptance_rate", "Share of drafted tokens kept.", accepted)
        for name, text in _COUNTS.items():
            yield CounterMetricFamily(f"jetllama_{name}", text, s.counts[name])


class Metrics:
    def __init__(self, loop: EngineLoop | None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if loop is not None:
            registry.register(_SchedulerCollector(loop))

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Callable[[float], None]:
            return Histogram(f"jetstream_{name}", text, buckets=buckets, registry=registry).observe

        self.startup = Gauge(
            "jetstream_server_startup_latency", "Seconds to start.", registry=registry
        )
        self._successes = Counter(
            "jetstream_request_success_count", "Requests answered.", registry=registry
        )
        self._queued = histogram("queue_duration", "Seconds before a request ran.", _SECONDS)
        self._input = histogram("request_input_length", "Prompt tokens.", _TOKENS)
        self._output = histogram("request_output_length", "Generated tokens.", _TOKENS)
        self._first = histogram("time_to_first_token", "Seconds to the first token.", _SECONDS)
        self._each = histogram("time_per_output_token", "Seconds for each later token.", _SECONDS)
        self._whole = histogram("time_per_request", "Seconds for a whole request.", _SECONDS)

    def answered(self, request: Request, first_token_at: float, tokens: int) -> None:
        now, each = time.monotonic(), tokens / request.params.n
        self._successes.inc()
        self._queued((request.started_at or request.created_at) - request.created_at)
        self._input(len(request.prompt))
        self._output(tokens)
        self._first(first_token_at - request.created_at)
        self._whole(now - request.created_at)
        if each > 1:
            self._each((now - first_token_at) / (each - 1))
