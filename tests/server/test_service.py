"""The service between an engine and asyncio, over a tiny model."""

import asyncio

from jetllama.runtime.input_processor import Query
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service
from jetllama.server.tenants import ANONYMOUS
from tests import checkpoints as ck
from tests.processes import eventually


def test_a_reader_that_has_read_nothing_holds_no_pages_and_loses_no_tokens(endless):
    async def read_late(service):
        metric = service.metrics.seen_by(ANONYMOUS).get_sample_value
        requests = await service.requests_for(
            Query(prompts=[[0, 5]], params=ck.greedy(100)), size=0
        )
        async with service.stream(requests) as stream:
            await asyncio.to_thread(
                eventually, lambda: metric("jetstream_request_success_count_total") == 1
            )
            await asyncio.to_thread(eventually, lambda: metric("jetllama_pages_used") == 0)
            return [
                token async for deltas in stream for delta in deltas for token in delta.token_ids
            ]

    with ck.small_llm(endless) as llm:
        tokens = asyncio.run(read_late(Service(llm.client, Metrics(llm.client))))
    assert tokens == ck.oracle_greedy(endless, [0, 5], 100)
