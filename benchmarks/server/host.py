"""What streaming costs the server's process, over a stub device that is as fast as a TPU slice.

Each of the streams asks again as soon as its answer ends. `--baseline` is another checkout, whose
server takes turns with this one's.
"""

import argparse
import asyncio
import json
import os
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import psutil

from benchmarks.measuring import fresh_prompt, serving
from jetllama.server.grpc.protocol import DecodeRequest, Stub
from jetllama.util.tables import markdown_table

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # For its tokenizer.
SETTLING_SECONDS = 2
# Streams an answer of some length, with a grammar or not: how many tokens each read brought.
Ask = Callable[[int, bool], AsyncIterator[int]]
_NOTES = {"type": "array", "items": {"type": "string"}, "minItems": 100}  # It outlasts an answer.
_SCHEMA = {"type": "object", "properties": {"notes": _NOTES}, "required": ["notes"]}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "notes", "schema": _SCHEMA}}


class Server(NamedTuple):
    process: psutil.Process
    address: str
    url: str


class Figures(NamedTuple):
    tokens_per_s: float
    engine_us_per_token: float  # Of processor time, in the process that has the engine.
    total_us_per_token: float  # With the server's other processes.
    tokens_per_read: float


def fresh_text() -> str:
    return " ".join(map(str, fresh_prompt(4)))


@asynccontextmanager
async def over_sse(server: Server) -> AsyncIterator[Ask]:
    """On bare sockets, since an HTTP client would be slower than the server."""
    place = urlsplit(server.url)

    async def ask(tokens: int, has_grammar: bool) -> AsyncIterator[int]:
        messages = [{"role": "user", "content": fresh_text()}]
        grammar = {"response_format": RESPONSE_FORMAT} if has_grammar else {}
        body = json.dumps({"messages": messages, "max_tokens": tokens, "stream": True, **grammar})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        try:
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            status = await reader.readuntil(b"\r\n\r\n")
            assert status.startswith(b"HTTP/1.1 200"), status
            while data := await reader.read(1 << 16):
                # Each token has a chunk. One with a reason is not counted, whether it has text or not.
                yield data.count(b'"finish_reason":null')
        finally:
            writer.close()

    yield ask


@asynccontextmanager
async def over_grpc(server: Server) -> AsyncIterator[Ask]:
    async def ask(tokens: int, has_grammar: bool) -> AsyncIterator[int]:
        assert not has_grammar, "JetStream's requests cannot have one"
        call = stub.decode(DecodeRequest(text_content={"text": fresh_text()}, max_tokens=tokens))
        try:
            async for reply in call:
                yield len(reply.stream_content.samples[0].token_ids)
        finally:
            call.cancel()

    async with grpc.aio.insecure_channel(server.address) as channel:
        stub = Stub(channel)
        yield ask


# Each with the share of its streams that have a grammar.
PROTOCOLS = {"SSE": (over_sse, 0), "SSE, with grammars": (over_sse, 0.25), "gRPC": (over_grpc, 0)}


async def measure(
    server: Server, protocol: str, streams: int, flags: argparse.Namespace
) -> Figures:
    tokens = reads = 0

    async def client(ask: Ask, has_grammar: bool) -> None:
        nonlocal tokens, reads
        length = random.randint(1, flags.answer_tokens)  # So that answers do not all end together.
        while True:
            async with aclosing(ask(length, has_grammar)) as counts:
                async for count in counts:
                    tokens += count
                    reads += count > 0
            length = flags.answer_tokens

    def totals() -> tuple[float, ...]:
        times = [each.cpu_times() for each in (server.process, *server.process.children())]
        used = [each.user + each.system for each in times]
        return time.monotonic(), used[0], sum(used), tokens, reads

    connect, with_grammar = PROTOCOLS[protocol]
    async with connect(server) as ask, asyncio.TaskGroup() as group:
        clients = [
            group.create_task(client(ask, n < with_grammar * streams)) for n in range(streams)
        ]
        await asyncio.sleep(SETTLING_SECONDS)
        before = totals()
        await asyncio.sleep(flags.seconds)
        seconds, engine, total, made, read = (end - start for start, end in zip(before, totals()))
        for each in clients:
            each.cancel()
    await asyncio.sleep(0.5)  # For the server to forget them.
    return Figures(made / seconds, 1e6 * engine / made, 1e6 * total / made, made / read)


def start(stack: ExitStack, checkout: Path, flags: argparse.Namespace) -> Server:
    process, address, url = stack.enter_context(
        serving(
            f"--checkpoint_path={MODEL}",
            *("--random_weights", "--portable_kernels", "--quantize_kv_cache"),
            f"--batch_size={flags.streams}",
            "--max_cache_length=2048",
            program=(str(HERE / "stub_device.py"), str(flags.step_ms)),
            env={**os.environ, "PYTHONPATH": str(checkout.resolve())},
        )
    )
    return Server(psutil.Process(process.pid), address, url)


async def compare(servers: dict[str, Server], flags: argparse.Namespace) -> None:
    device_rate = 1e3 / flags.step_ms
    rows = [
        (
            "Protocol",
            "Server",
            "Streams",
            "Tokens/s",
            "Of the device's",
            "Engine, µs a token",
            "All, µs a token",
            "Tokens a read",
        )
    ]
    runs: dict[str, dict[tuple[str, int], list[Figures]]] = {protocol: {} for protocol in PROTOCOLS}
    for _, protocol, name in product(range(flags.rounds), PROTOCOLS, servers):
        figures = await measure(servers[name], protocol, flags.streams, flags)
        runs[protocol].setdefault((name, flags.streams), []).append(figures)
    for protocol in PROTOCOLS:
        runs[protocol]["this", 1] = [await measure(servers["this"], protocol, 1, flags)]
        for (name, streams), each in runs[protocol].items():
            rate, engine, total, per_read = map(median, zip(*each))
            share = rate / (streams * device_rate)
            cells = (
                f"{rate:,.0f}",
                f"{share:.1%}",
                f"{engine:.1f}",
                f"{total:.1f}",
                f"{per_read:.2f}",
            )
            rows.append((protocol, name, str(streams), *cells))
    print(markdown_table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="Another checkout of jetllama.")
    parser.add_argument("--step_ms", type=float, default=10)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--answer_tokens", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=8, help="Of each round.")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    checkouts = {"baseline": flags.baseline, "this": HERE.parents[1]}
    with ExitStack() as stack:
        servers = {name: start(stack, path, flags) for name, path in checkouts.items() if path}
        asyncio.run(compare(servers, flags))


if __name__ == "__main__":
    main()
