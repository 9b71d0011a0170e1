"""Pacing and shedding, with deltas that the test makes itself."""

import asyncio
from types import SimpleNamespace

import pytest

from jetllama import Delta, SamplingParams
from jetllama.api.request import Request
from jetllama.errors import RequestError, TooSlowError
from jetllama.runtime.client import run_now
from jetllama.server import limits, streams
from jetllama.server.metrics import Metrics
from jetllama.server.service import Service

SINKS = {}  # By request.


class Client:
    input_processor = SimpleNamespace(tokenizer=SimpleNamespace(chat_template=None))

    def __init__(self):
        self.cancelled = []

    def submit(self, requests, sink):
        SINKS.update(dict.fromkeys(requests, sink))
        return run_now(lambda: None)

    def cancel(self, request):
        self.cancelled.append(request)


def new_request():
    return Request([5], SamplingParams(), max_tokens=1000)


def send(request, *tokens, reason=None):
    for token in tokens:
        SINKS[request](request, Delta(0, [token], "", finish_reason=reason))


async def read_into(batches, stream):
    async for deltas in stream:
        batches.append([delta.token_ids[0] for delta in deltas])


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_tokens_go_singly_until_writes_run_short_and_the_first_and_last_never_wait(monkeypatch):
    monkeypatch.setattr(streams, "WRITES_PER_SECOND", 0)  # Only the burst is allowed.
    burst = streams._BURST

    async def main():
        request, batches = new_request(), []
        async with Service(Client(), Metrics(None), None).stream([request]) as stream:
            reader = asyncio.create_task(read_into(batches, stream))
            for token in range(burst + 6):
                send(request, token)
                await settle()
            assert batches == [[token] for token in range(burst + 1)]
            send(request, 999, reason="length")
            await reader
        assert batches[burst + 1 :] == [[*range(burst + 1, burst + 6), 999]]

    asyncio.run(main())


def test_the_first_token_goes_alone_even_if_more_have_come():
    async def main():
        request, batches = new_request(), []
        async with Service(Client(), Metrics(None), None).stream([request]) as stream:
            send(request, 1, 2, 3)
            send(request, 4, reason="length")
            await read_into(batches, stream)
        assert batches == [[1], [2, 3, 4]]

    asyncio.run(main())


def test_when_too_much_is_unread_the_slowest_reader_is_ended(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNREAD_ENTRIES", 100)

    async def main():
        service = Service(Client(), Metrics(None), None)
        slow, slowest, batches = new_request(), new_request(), []
        async with service.stream([slow]) as kept, service.stream([slowest]) as shed:
            send(slow, *range(40))
            send(slowest, *range(70))
            async with service.stream([new_request()]):
                assert service.client.cancelled == [slowest]
            send(slowest, 70)
            with pytest.raises(TooSlowError, match="too slowly"):
                await read_into(batches, shed)
            send(slow, 40, reason="length")
            await read_into(batches, kept)
        assert [token for batch in batches for token in batch] == list(range(41))

    asyncio.run(main())


def test_a_reply_with_no_max_tokens_is_fitted_and_an_echo_counts():
    params = SamplingParams(max_tokens=None, n=8, logprobs=14)
    request = Request([5], params, max_tokens=131071)
    (request,) = limits.fit_reply([request], echo=False)
    assert request.max_tokens == limits.MAX_REPLY_ENTRIES // (8 * 16)
    long = [Request([5] * 40_000, SamplingParams(n=64), max_tokens=16)]
    limits.fit_reply(long, echo=False)
    with pytest.raises(RequestError, match="could have 2561024 tokens"):
        limits.fit_reply(long, echo=True)
