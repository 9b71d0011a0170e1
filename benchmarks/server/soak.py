"""64 clients on both protocols. Some leave early, and some send bad requests or costly grammars.

Beside them, others connect and say nothing, or stop half way through a request.

usage: python -m benchmarks.server.soak [SECONDS [SERVER FLAGS...]]
"""

import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from statistics import median
from urllib.parse import urlsplit

import grpc
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.measuring import fresh_prompt, serving
from jetllama.server.grpc.protocol import DecodeRequest, Stub

CLIENTS = 64
DAWDLERS = 200  # Connections at a time.
HALF_A_BODY = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
EXTRAS = [{}, {"top_p": 0.9}, {"n": 2}, {"logprobs": 2}, {"presence_penalty": 1}, {"priority": 5}]


async def over_grpc(stub: Stub, prompt: list[int], tokens: int) -> str:
    try:
        request = DecodeRequest(token_content={"token_ids": prompt}, max_tokens=tokens)
        async for _ in stub.decode(request):
            pass
    except grpc.aio.AioRpcError as error:
        is_refusal = error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return "refused" if is_refusal else f"LOST: {error.code()}"
    return "ok"


async def over_http(http: httpx.AsyncClient, body: dict) -> str:
    stream = random.random() < 0.5
    options = {"stream": stream, "stream_options": {"include_usage": True}}
    reply = await http.post("/v1/completions", json=body | options)
    if reply.status_code != 200:
        return "refused" if reply.status_code == 400 else f"LOST: {reply.status_code}"
    last = reply.text.split("\n\n")[-3].removeprefix("data: ") if stream else reply.text
    made = json.loads(last).get("usage", {}).get("completion_tokens")
    return "ok" if made == body["max_tokens"] * body.get("n", 1) else "LOST: cut short"


def new_call(stub: Stub, http: httpx.AsyncClient, fate: str):
    prompt = fresh_prompt(random.randint(1, 200))
    tokens = random.randint(1, 100)
    if fate == "bad":
        prompt = random.choice([[], [10**8], prompt[:1] * 9000])
    body = {"prompt": prompt, "max_tokens": tokens}
    if fate == "costly":  # Each is new to the server. Half are stopped only by their trial.
        regex = ".?" * random.choice([4000, 30_000]) + str(random.getrandbits(32))
        return over_http(http, body | {"regex": regex})
    if fate == "guided":  # Too long to finish.
        return over_http(http, body | {"regex": f"[a-z ]{{{random.randint(9000, 99_000)}}}"})
    if random.random() < 0.5:
        return over_grpc(stub, prompt, tokens)
    return over_http(http, body | {"ignore_eos": True} | random.choice(EXTRAS))


async def client(stub: Stub, http: httpx.AsyncClient, until: float, tally: Counter) -> None:
    weights = {"good": 62, "guided": 5, "leaves": 20, "bad": 10, "costly": 3}
    while time.monotonic() < until:
        (fate,) = random.choices(list(weights), list(weights.values()))
        patience = random.uniform(1, 12) if fate == "leaves" else 600
        try:
            outcome = await asyncio.wait_for(new_call(stub, http, fate), patience)
        except TimeoutError:
            outcome = "cancelled" if fate == "leaves" else "LOST: no answer"
        wrong = "ok" if fate in ("bad", "costly") else "refused"
        tally[f"LOST: {fate} was {outcome}" if outcome == wrong else outcome] += 1


async def dawdler(address: str, url: str, until: float, tally: Counter) -> None:
    """Waits for the server to hang up, again and again."""
    await asyncio.sleep(random.uniform(0, 30))
    while time.monotonic() < until:
        target, sent = random.choice([(f"//{address}", b""), (url, b""), (url, HALF_A_BODY)])
        place = urlsplit(target)
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        writer.write(sent)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await asyncio.wait_for(reader.read(), 60)
        tally["cancelled" if sent else "silent"] += 1


async def watch(server: psutil.Process, http: httpx.AsyncClient, until: float) -> list[tuple]:
    """Every five seconds: the memory and the open files of the server's processes, and health."""
    processes = [server, *server.children(recursive=True)]
    samples = []
    while time.monotonic() < until:
        start = time.monotonic()
        (await http.get("/health")).raise_for_status()
        waited = time.monotonic() - start
        memory = sum(each.memory_info().rss for each in processes) / 2**20
        samples.append((memory, sum(each.num_fds() for each in processes), waited))
        await asyncio.sleep(5)
    return samples


async def metrics(http: httpx.AsyncClient) -> Counter:
    """By name, with the requests under their outcomes."""
    values = Counter()
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for name, labels, value, *_ in family.samples:
            values[labels["outcome"] if name == "jetllama_requests_total" else name] += value
    return values


async def soak(seconds: float, server: psutil.Process, address: str, url: str) -> bool:
    http = httpx.AsyncClient(base_url=url, timeout=None)
    stub = Stub(grpc.aio.insecure_channel(address))
    before = await metrics(http)
    tally = Counter()
    until = time.monotonic() + seconds
    samples, *_ = await asyncio.gather(
        watch(server, http, until),
        *(client(stub, http, until, tally) for _ in range(CLIENTS)),
        *(dawdler(address, url, until, tally) for _ in range(DAWDLERS)),
    )
    await asyncio.sleep(5)
    after = await metrics(http)

    sixth = len(samples) // 6  # The first is for warming up. The second and the last are compared.
    early_memory, early_files, _ = map(median, zip(*samples[sixth : 2 * sixth]))
    late_memory, late_files, _ = map(median, zip(*samples[-sixth:]))
    counted = {
        key: int(after[key] - before[key]) for key in ("ok", "refused", "cancelled", "failed")
    }
    compiles = after["jetllama_programs"] - before["jetllama_programs"]
    held = after["jetllama_pages_used"]
    print(f"The clients saw {dict(tally)}\nThe server counted {counted}")
    print(
        f"Memory {early_memory:.0f} to {late_memory:.0f} MiB; files {early_files} to {late_files}"
    )
    print(f"{compiles:.0f} compiles; {held:.0f} pages held")
    print(f"The slowest /health took {max(waited for _, _, waited in samples):.2f} s")
    lost = any("LOST" in outcome for outcome in tally)
    agree = all(tally[key] == count for key, count in counted.items())
    flat = late_memory < 1.05 * early_memory and late_files < 1.1 * early_files
    return agree and flat and not (lost or compiles or held)


def main(seconds: str = "1800", *flags: str) -> None:
    start = time.monotonic()
    with serving(*flags) as (process, address, url):
        first = {"prompt": "Hello", "max_tokens": 1}
        httpx.post(f"{url}/v1/completions", json=first).raise_for_status()
        print(f"First answer {time.monotonic() - start:.1f} s after launch", flush=True)
        passed = asyncio.run(soak(float(seconds), psutil.Process(process.pid), address, url))
    sys.exit(not passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
