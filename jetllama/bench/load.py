"""The load generator."""

import asyncio
import logging
import random
import time
from dataclasses import replace

from jetllama.bench.clients import GrpcClient, OpenAIClient, Reply
from jetllama.bench.config import BenchConfig
from jetllama.bench.datasets import SampleRequest, make_samples
from jetllama.bench.report import BenchReport, summarize
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.progress import track

logger = logging.getLogger(__name__)
Client = GrpcClient | OpenAIClient


async def _send_all(
    client: Client, samples: list[SampleRequest], config: BenchConfig, label: str
) -> list[Reply]:
    """Sends the samples at the configured rate, and returns the replies in order of completion.

    A request's clock starts when it is sent, so waiting for --concurrency is not latency.
    """
    in_flight = asyncio.Semaphore(config.concurrency or len(samples))
    ended: asyncio.Queue[Reply] = asyncio.Queue()

    async def send(sample: SampleRequest) -> None:
        reply = Reply(sample.input_tokens, time.perf_counter())
        try:
            async with asyncio.timeout(config.timeout):
                await client.send(sample, reply)
        except TimeoutError:
            reply.error = f"no end after {config.timeout:g} s"
        reply.ended_at = time.perf_counter()
        in_flight.release()
        ended.put_nowait(reply)

    async def arrive(group: asyncio.TaskGroup) -> None:
        rng = random.Random(config.seed)
        due = time.perf_counter()
        for sample in samples:
            await asyncio.sleep(due - time.perf_counter())
            await in_flight.acquire()
            group.create_task(send(sample))
            if config.request_rate:
                due += rng.expovariate(config.request_rate)

    async with asyncio.TaskGroup() as group:
        group.create_task(arrive(group))
        return [await ended.get() for _ in track(samples, label)]


async def _warm_up(client: Client, config: BenchConfig, tokenizer: Tokenizer) -> None:
    """Sends a few short prompts that no counted round repeats."""
    short = replace(
        config,
        dataset="random",
        dataset_path=None,
        num_prompts=config.warmup,
        input_length=16,
        output_length=8,
        request_rate=0.0,
    )
    await _send_all(client, make_samples(short, tokenizer, round_index=-1), short, "Warming up")


async def run_benchmark(config: BenchConfig, tokenizer: Tokenizer) -> list[BenchReport]:
    """Runs the benchmark, and returns a report for each level of concurrency."""
    rounds = [make_samples(config, tokenizer, number) for number in range(len(config.levels))]
    client = OpenAIClient(config) if config.over_http else GrpcClient(config)
    try:
        await client.connect()
        if config.warmup:
            await _warm_up(client, config, tokenizer)
        if config.dataset_path and len(config.levels) > 1:
            logger.warning(
                "Each level sends the same prompts, so a prefix cache flatters the later ones"
            )
        reports = []
        for level, samples in zip(config.levels, rounds):
            label = f"Sending to {client.target}" + (f", {level} at a time" if level else "")
            replies = await _send_all(client, samples, replace(config, concurrency=level), label)
            reports.append(summarize(replies, level))
            for error, count in reports[-1].errors.items():
                logger.warning("%d failed: %s", count, error)
        return reports
    finally:
        await client.close()
