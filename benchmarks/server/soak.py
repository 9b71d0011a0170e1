"""64 clients of four tenants on both protocols, while the weights are replaced again and again.

They send short and long prompts, tools and images. Some leave early, and some send bad requests or costly
grammars. Beside them, others connect and say nothing, or stop half way through a request.

usage: python -m benchmarks.server.soak FOLDER [SECONDS [SERVER FLAGS...]]

The folder has a model that reads images, and takes 4,096 tokens.
"""

import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from statistics import median
from urllib.parse import urlsplit

import grpc
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.measuring import serving
from benchmarks.server.soak_calls import MIX, Caller, outcome_of
from jetllama.server.grpc.protocol import Stub

CLIENTS = 64
DAWDLERS = 200  # Connections at a time.
SECONDS_BETWEEN_UPDATES = 20
TENANTS = ("a", "b", "c", "d")  # Each is its own key.
KEYS = {name: name for name in TENANTS} | {
    "ops": {"key": "ops", "permissions": ["weights", "metrics"]}
}
HALF_A_BODY = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer a\r\n"
    b"Content-Length: 99\r\n\r\n{"
)


async def client(caller: Caller, until: float, tally: Counter) -> None:
    while time.monotonic() < until:
        (call,) = random.choices(list(MIX), [weight for weight, _ in MIX.values()])
        try:
            outcome = await asyncio.wait_for(call(caller), 600)
        except (TimeoutError, httpx.HTTPError) as error:
            outcome = repr(error)
        tally[outcome if outcome == MIX[call][1] else f"LOST: {call.__name__} was {outcome}"] += 1


async def trainer(http: httpx.AsyncClient, until: float, tally: Counter) -> None:
    while time.monotonic() < until:
        reply = await http.post("/v1/update_weights", json={"path": "."})
        tally["ok" if reply.is_success else f"LOST: an update was {outcome_of(reply)}"] += 1
        await asyncio.sleep(SECONDS_BETWEEN_UPDATES)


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
    def connect(key: str) -> Caller:
        http = httpx.AsyncClient(
            base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=None
        )
        return Caller(key, Stub(grpc.aio.insecure_channel(address)), http)

    http, callers = connect("ops").http, list(map(connect, TENANTS))
    before = await metrics(http)
    tally = Counter()
    until = time.monotonic() + seconds
    samples, *_ = await asyncio.gather(
        watch(server, http, until),
        trainer(http, until, tally),
        *(client(callers[n % len(callers)], until, tally) for n in range(CLIENTS)),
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
    print(
        f"{after['jetllama_weight_version']:.0f} updates; {compiles:.0f} compiles; {held:.0f} pages held"
    )
    print(f"The slowest /health took {max(waited for _, _, waited in samples):.2f} s")
    lost = any("LOST" in outcome for outcome in tally)
    agree = all(tally[key] == count for key, count in counted.items())
    flat = late_memory < 1.05 * early_memory and late_files < 1.1 * early_files
    return agree and flat and not (lost or compiles or held)


def main(folder: str, seconds: str = "1800", *flags: str) -> None:
    with tempfile.NamedTemporaryFile("w") as keys:
        print(json.dumps(KEYS), file=keys, flush=True)
        own = folder, f"--weights_dir={folder}", f"--api_keys_file={keys.name}"
        with serving(*own, *flags) as (process, address, url):
            passed = asyncio.run(soak(float(seconds), psutil.Process(process.pid), address, url))
    sys.exit(not passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
