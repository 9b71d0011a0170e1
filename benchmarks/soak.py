"""64 clients on both protocols; a fifth leave early and a tenth send bad requests.

usage: soak.py [SECONDS [SERVER FLAGS...]]
"""

import asyncio
import json
import random
import sys
import time
from collections import Counter

import grpc
import httpx
import psutil
from measuring import fresh_prompt, serving

from jetllama.server.protocol import DecodeRequest, Stub

CLIENTS = 64


async def over_grpc(stub: Stub, prompt: list[int], tokens: int) -> str:
    try:
        async for _ in stub.decode(
            DecodeRequest(token_content={"token_ids": prompt}, max_tokens=tokens)
        ):
            pass
    except grpc.aio.AioRpcError as error:
        return (
            "refused"
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT
            else f"LOST: {error.code()}"
        )
    return "answered"


async def over_http(http: httpx.AsyncClient, prompt: list[int], tokens: int) -> str:
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": random.random() < 0.5,
    }
    body |= random.choice([{}, {"top_p": 0.9}, {"n": 2}, {"logprobs": 2}, {"presence_penalty": 1}])
    body["stream_options"] = {"include_usage": True}
    reply = await http.post("/v1/completions", json=body)
    if reply.status_code != 200:
        return "refused" if reply.status_code == 400 else f"LOST: {reply.status_code}"
    last = reply.text.split("\n\n")[-3].removeprefix("data: ") if body["stream"] else reply.text
    whole = json.loads(last)["usage"]["completion_tokens"] == tokens * body.get("n", 1)
    return "answered" if whole else "LOST: cut short"


async def client(stub: Stub, http: httpx.AsyncClient, until: float, outcomes: Counter) -> None:
    while time.monotonic() < until:
        fate, prompt, tokens = (
            random.random(),
            fresh_prompt(random.randint(1, 200)),
            random.randint(1, 100),
        )
        bad = fate < 0.1
        prompt = random.choice([[], [10**8], prompt * 5000]) if bad else prompt
        call = (
            over_grpc(stub, prompt[:9000], tokens)
            if random.random() < 0.5
            else over_http(http, prompt[:9000], tokens)
        )
        try:
            outcome = await asyncio.wait_for(call, random.uniform(0, 12) if fate > 0.8 else 300)
        except TimeoutError:
            outcome = "left early" if fate > 0.8 else "LOST: no answer"
        outcomes[
            "LOST: wrong verdict" if outcome == ("answered" if bad else "refused") else outcome
        ] += 1


async def soak(seconds: float, process: psutil.Process, address: str, url: str) -> bool:
    http, outcomes = httpx.AsyncClient(base_url=url, timeout=None), Counter()

    async def metric(name: str) -> float:
        lines = (await http.get("/metrics")).text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    stub, programs = Stub(grpc.aio.insecure_channel(address)), await metric("jetllama_programs")
    clients = asyncio.gather(
        *(client(stub, http, time.monotonic() + seconds, outcomes) for _ in range(CLIENTS))
    )
    await asyncio.sleep(min(60, seconds / 2))
    early = process.memory_info().rss
    await clients
    await asyncio.sleep(1)
    growth, compiled = (
        process.memory_info().rss / early - 1,
        await metric("jetllama_programs") - programs,
    )
    held = await metric("jetllama_pages_used")
    print(
        f"{dict(outcomes)}; memory {growth:+.2%} from {early >> 20} MiB; "
        f"{compiled:.0f} compiles; {held:.0f} pages held"
    )
    return not (any("LOST" in outcome for outcome in outcomes) or growth > 0.05 or compiled or held)


def main(seconds: str = "600", *flags: str) -> None:
    start = time.monotonic()
    with serving(*flags) as (process, address, url):
        httpx.post(
            f"{url}/v1/completions", json={"prompt": "Hello", "max_tokens": 1}
        ).raise_for_status()
        print(f"First answer {time.monotonic() - start:.1f} s after launch", flush=True)
        passed = asyncio.run(soak(float(seconds), psutil.Process(process.pid), address, url))
    sys.exit(not passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
