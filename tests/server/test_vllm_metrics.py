"""The `vllm:` series, with outputs that the test makes itself."""

import asyncio
from contextlib import suppress

import pytest

from jetllama.errors import JetllamaError, OverloadedError, StepError
from jetllama.runtime.client import run_now
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.server.tenants import ANONYMOUS
from tests.server.test_streams import SINKS, Client, new_request, send


class FullClient(Client):
    def submit(self, requests, sink):
        def refuse():
            raise OverloadedError("the queue is full")

        return run_now(refuse)


def samples(metrics, name):
    families = metrics.seen_by(ANONYMOUS).collect()
    return [each for family in families for each in family.samples if each.name == f"vllm:{name}"]


@pytest.mark.parametrize(
    ("client", "ending", "counted"),
    [
        (Client, lambda request: send(request, 5, reason="tool_calls"), {"stop": 1}),
        (Client, lambda request: send(request, 5), {"abort": 1}),
        (Client, lambda request: SINKS[request](request, StepError("it failed")), {"error": 1}),
        (FullClient, None, {}),
    ],
    ids=["finished", "left", "failed", "refused"],
)
def test_an_answer_is_counted_by_how_it_ended(client, ending, counted):
    metrics, request = Metrics(None), new_request()

    async def main():
        with suppress(JetllamaError):
            async with Service(client(), metrics).stream([request]):
                ending(request)

    asyncio.run(main())
    endings = samples(metrics, "request_success_total")
    assert {each.labels["finished_reason"]: each.value for each in endings if each.value} == counted


@pytest.mark.parametrize(
    ("name", "bounds", "count"),
    [
        ("time_to_first_token_seconds", {"0.001", "0.02", "0.08", "7.5", "2560.0"}, 22),
        ("inter_token_latency_seconds", {"0.01", "0.15", "0.2", "0.4", "80.0"}, 19),
        ("e2e_request_latency_seconds", {"0.3", "2.0", "30.0", "60.0", "7680.0"}, 21),
    ],
)
def test_histograms_have_the_bounds_that_alerts_for_vllm_name(name, bounds, count):
    found = {each.labels["le"] for each in samples(Metrics(None), f"{name}_bucket")} - {"+Inf"}
    assert bounds <= found and len(found) == count
