"""Prometheus metrics. Those that JetStream has keep its names, since autoscalers key on them."""

import collections
import os
import time
from collections.abc import Callable, Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jetllama.api.request import Request
from jetllama.runtime.answers import Progress
from jetllama.runtime.client import EngineClient, Stats
from jetllama.server import vllm_metrics
from jetllama.server.tenants import UNAUTHENTICATED, Permission, Tenant

CallCounts = collections.Counter[tuple[str, str, str]]  # By tenant, route and outcome.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_SHORT = tuple(seconds / 1000 for seconds in _SECONDS)
_TOKENS = tuple(4**power for power in range(10))
_COUNTS = {
    "steps": "Steps run.",
    "prompt_tokens": "Prompt tokens admitted.",
    "generated_tokens": "Tokens generated.",
    "prefix_hit_tokens": "Prompt tokens found in cached pages.",
    "pages_offloaded": "Evicted pages that moved to the host's memory.",
    "pages_restored": "Pages that came back from the host's memory.",
    "tiles_encoded": "Tiles of images that went through the vision tower.",
    "preemptions": "Times that a running answer gave up its pages.",
    "draft_tokens": "Tokens drafted.",
    "accepted_draft_tokens": "Drafted tokens that were right.",
}


class _SchedulerCollector(Collector):
    """Asks for the scheduler's figures when scraped, so that its loop knows nothing of metrics."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    def collect(self) -> Iterator[Metric]:
        stats = self._client.stats()
        counts = stats.counts
        batch_used = stats.slots_used / max(stats.slots, 1)
        accepted = counts["accepted_draft_tokens"] / max(counts["draft_tokens"], 1)
        cache_used = 100 * stats.pages_used / max(stats.pages, 1)
        not_decoding = stats.waiting + stats.transferring + stats.prefilled
        for name, text, value in (
            ("num_requests_waiting", "Answers that have no slot yet.", not_decoding),
            (
                "kv_cache_utilization_perc",
                "Share of the pages that are held, 0 to 100.",
                cache_used,
            ),
            ("jetstream_model_load_time", "Seconds to read the weights.", stats.load_seconds),
            ("jetstream_transfer_backlog_size", "Prompts waiting to move.", stats.transferring),
            ("jetstream_generate_backlog_size", "Prompts waiting for a slot.", stats.prefilled),
            ("jetstream_prefill_backlog_size", "Answers waiting to run.", stats.waiting),
            ("jetstream_slots_used_percentage", "Share of the batch in use, 0 to 1.", batch_used),
            ("jetllama_pages", "The KV cache's size, as pages in every layer.", stats.pages),
            ("jetllama_pages_used", "How much of that is held.", stats.pages_used),
            ("jetllama_host_pages", "Room for pages in the host's memory.", stats.host_pages),
            ("jetllama_host_pages_used", "Pages in the host's memory.", stats.host_pages_used),
            ("jetllama_weight_version", "Updates of the weights.", stats.weight_version),
            ("jetllama_programs", "Programs compiled.", stats.programs),
            ("jetllama_draft_acceptance_rate", "Share of drafted tokens kept.", accepted),
            ("jetllama_replicas_live", "Replicas that take requests.", stats.live_replicas),
            (
                "jetllama_replicas_stalled",
                "Replicas that are stuck in a step.",
                stats.stalled_replicas,
            ),
        ):
            yield GaugeMetricFamily(name, text, value)
        replaced = GaugeMetricFamily(
            "jetllama_kernel_replaced", "1 for a kernel that failed its test.", labels=["kernel"]
        )
        for kernel in sorted(set(stats.replaced_kernels)):
            replaced.add_metric([kernel], 1)
        yield replaced
        for name, text in _COUNTS.items():
            yield CounterMetricFamily(f"jetllama_{name}", text, counts[name])


class _NamedCollector(Collector):
    """The figures whose labels name a model, an adapter or a tenant, as one viewer may see them.

    A name that is kept from the viewer is empty, so that totals stay right.
    """

    def __init__(
        self,
        model: str,
        calls: CallCounts,
        vllm: vllm_metrics.VllmMetrics,
        stats: Stats,
        waiting_adapters: Collection[str],
        viewer: Tenant,
    ) -> None:
        self._vllm = vllm
        self._waiting_adapters = waiting_adapters
        self._model = "" if viewer == UNAUTHENTICATED else model
        self._calls = calls
        self._stats = stats
        self._viewer = viewer

    def collect(self) -> Iterator[Metric]:
        sees_all = Permission.METRICS in self._viewer.permissions
        shown: CallCounts = collections.Counter()
        for (tenant, route, outcome), count in self._calls.items():
            is_named = sees_all or tenant == self._viewer.name
            shown[tenant if is_named else "", route, outcome] += count
        labels: tuple[str, ...] = ("model", "tenant", "route", "outcome")
        calls = CounterMetricFamily("jetllama_requests", "Calls ended.", labels=labels)
        for values, count in shown.items():
            calls.add_metric((self._model, *values), count)
        yield calls

        labels = ("max_lora", "running_lora_adapters")
        adapters = GaugeMetricFamily("lora_request_info", "The time, in seconds.", labels=labels)
        names = ",".join(sorted(set(self._stats.adapters))) if sees_all else ""
        adapters.add_metric((str(self._stats.lora_slots), names), time.time())
        yield adapters

        yield from self._vllm.collect(self._model, self._stats)
        named = (self._stats.adapters, self._waiting_adapters) if sees_all else ((), ())
        yield from vllm_metrics.for_routers(self._stats, *named)


class _WithoutPrompts(Collector):
    """Hides the series that would give away one request's size and hits, on a quiet server."""

    _HIDDEN = (
        "jetllama_prompt_tokens",
        "jetllama_prefix_hit_tokens",
        "jetllama_pages_offloaded",
        "jetllama_pages_restored",
        "jetllama_tiles_encoded",
        "jetllama_host_pages_used",
        "jetstream_request_input_length",
        "jetstream_request_output_length",
        "jetstream_time_per_prefill_token",
        *vllm_metrics.ABOUT_PROMPTS,
    )

    def __init__(self, whole: Collector) -> None:
        self._whole = whole

    def collect(self) -> Iterator[Metric]:
        return (each for each in self._whole.collect() if not each.name.startswith(self._HIDDEN))


class Metrics:
    """A server's registry."""

    def __init__(
        self, client: EngineClient | None, model: str = "", engine_pid: int | None = None
    ) -> None:
        """Give `engine_pid` if the engine is in another process than this."""
        self._model = model
        self._client = client
        self.vllm = vllm_metrics.VllmMetrics()
        registry = self._registry = CollectorRegistry()
        pid = engine_pid or os.getpid()
        ProcessCollector(pid=lambda: pid, registry=registry)
        if engine_pid:
            ProcessCollector(namespace="frontend", registry=registry)
        if client is not None:
            registry.register(_SchedulerCollector(client))

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Callable[[float], None]:
            return Histogram(f"jetstream_{name}", text, buckets=buckets, registry=registry).observe

        self.startup = Gauge(
            "jetstream_server_startup_latency", "Seconds to start.", registry=registry
        )
        Gauge("jetllama_process_id", "The engine's pid.", registry=registry).set(pid)
        self._successes = Counter(
            "jetstream_request_success_count", "Requests answered.", registry=registry
        )
        self._calls: CallCounts = collections.Counter()
        self._drops = Counter(
            "jetllama_connections_dropped", "HTTP connections cut.", ["reason"], registry=registry
        )
        self._queued = histogram("queue_duration", "Seconds before a request ran.", _SECONDS)
        self._input = histogram("request_input_length", "Prompt tokens.", _TOKENS)
        self._output = histogram("request_output_length", "Generated tokens.", _TOKENS)
        self._first = histogram("time_to_first_token", "Seconds to the first token.", _SECONDS)
        self._each = histogram("time_per_output_token", "Seconds for each later token.", _SECONDS)
        self._whole = histogram("time_per_request", "Seconds for a whole request.", _SECONDS)
        self._prefill = histogram(
            "time_per_prefill_token", "Seconds for each prompt token.", _SHORT
        )
        self._waited = histogram("wait_time_per_request", "Seconds spent waiting.", _SECONDS)

    def seen_by(
        self, viewer: Tenant, *, among_others: bool = False, waiting_adapters: Collection[str] = ()
    ) -> CollectorRegistry:
        """The metrics that `viewer` may see. `among_others` is for a server with several tenants."""
        stats = self._client.stats() if self._client else Stats()
        registry = CollectorRegistry()
        hides_prompts = among_others and Permission.METRICS not in viewer.permissions
        named = _NamedCollector(
            self._model, self._calls, self.vllm, stats, waiting_adapters, viewer
        )
        for collector in (self._registry, named):
            registry.register(_WithoutPrompts(collector) if hides_prompts else collector)
        return registry

    def count_call(self, tenant: str, route: str, outcome: str) -> None:
        self._calls[tenant, route, outcome] += 1

    def count_drop(self, reason: str) -> None:
        self._drops.labels(reason).inc()

    def answered(self, request: Request, progress: Progress) -> None:
        """Records a request whose answers have just finished."""
        now = time.monotonic()
        tokens = progress.tokens
        first_token_at = progress.first_token_at or now
        answer_length = tokens / request.params.n
        self._successes.inc()
        started_at = progress.prefill.started_at or request.created_at
        self._queued(started_at - request.created_at)
        self._waited(started_at - request.created_at)
        self._prefill((first_token_at - started_at) / len(request.prompt))
        self._input(len(request.prompt))
        self._output(tokens)
        self._first(first_token_at - request.created_at)
        self._whole(now - request.created_at)
        if answer_length > 1:
            self._each((now - first_token_at) / (answer_length - 1))
