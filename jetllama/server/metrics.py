"""Prometheus metrics. Those that JetStream has keep its names, since autoscalers key on them."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jetllama.runtime.loop import EngineLoop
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
        scheduler = self._loop.scheduler
        counts = scheduler.counts
        pages = scheduler.pages
        batch_used = scheduler.width / scheduler.batch_size
        accepted = counts["accepted_draft_tokens"] / max(counts["draft_tokens"], 1)
        for name, text, value in (
            ("jetstream_prefill_backlog_size", "Answers waiting to run.", len(scheduler.waiting)),
            ("jetstream_slots_used_percentage", "Share of the batch in use, 0 to 1.", batch_used),
            ("jetllama_pages", "Pages in the KV cache.", pages.count),
            ("jetllama_pages_used", "Pages that are held.", pages.count - pages.free),
            ("jetllama_programs", "Programs compiled.", self._loop.runner.compiled),
            ("jetllama_draft_acceptance_rate", "Share of drafted tokens kept.", accepted),
        ):
            yield GaugeMetricFamily(name, text, value)
        for name, text in _COUNTS.items():
            yield CounterMetricFamily(f"jetllama_{name}", text, counts[name])


class Metrics:
    """A server's registry. Under JetStream's orchestrator there is no loop of ours to report on."""

    def __init__(self, loop: EngineLoop | None) -> None:
        registry = CollectorRegistry()
        self.registry = registry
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
        """Records a request whose answers, of `tokens` tokens in all, have just finished."""
        now = time.monotonic()
        answer_length = tokens / request.params.n
        self._successes.inc()
        self._queued((request.started_at or request.created_at) - request.created_at)
        self._input(len(request.prompt))
        self._output(tokens)
        self._first(first_token_at - request.created_at)
        self._whole(now - request.created_at)
        if answer_length > 1:
            self._each((now - first_token_at) / (answer_length - 1))
