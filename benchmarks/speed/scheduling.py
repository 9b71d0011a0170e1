"""Host time to schedule a step of 256 running requests, and what a cached prefix saves."""

import time
from statistics import median

import numpy as np

from benchmarks.measuring import fresh_prompt, greedy
from jetllama import LLM
from jetllama.api.request import Request
from jetllama.cache_groups import CacheGroup, FullCache
from jetllama.kernels.batch import Batch
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request_state import RequestState
from jetllama.scheduler.scheduler import Plan, Scheduler
from jetllama.step import StepOutput, pack_rows

RUNNING, LENGTH = 256, 2048


def host_milliseconds(llm: LLM, page_size: int) -> list[float]:
    """Planning, packing for the device, recording, and decoding the text, in the loop's order."""
    width = LENGTH // page_size
    group = CacheGroup(FullCache(), layers=(0,), pages=RUNNING * width)
    scheduler = Scheduler(PageAllocator([group], page_size), RUNNING, 512)
    for index in range(RUNNING):
        request = Request(fresh_prompt(500 + index), greedy(1200), 1200)
        scheduler.add([Job(RequestState(request, lambda *_: None), 0, llm.tokenizer)])
    packed, times = np.random.default_rng(0).integers(1000, 20000, (RUNNING, 66), np.int32), []
    previous = Plan()
    while len(times) < 500:
        start = time.perf_counter()
        plan = scheduler.plan()
        Batch.pack(plan.step.spans, 512, RUNNING, width)
        pack_rows(plan.step.rows, RUNNING)
        scheduler.record(previous, StepOutput.read([packed]))
        previous = plan
        if len(plan.step.rows) == RUNNING:
            times.append(1e3 * (time.perf_counter() - start))
    return times


def first_token_seconds(llm: LLM, prefix: list[int]) -> float:
    start = time.perf_counter()
    llm.generate(prefix + fresh_prompt(20), greedy(1))
    return time.perf_counter() - start


def main() -> None:
    llm = LLM()
    for page_size in (128, 16):
        times = host_milliseconds(llm, page_size)
        print(
            f"Pages of {page_size}: mean {np.mean(times):.2f} ms, P99 {np.percentile(times, 99):.2f} ms"
        )
    llm.warm_up()
    pairs = [[first_token_seconds(llm, p) for _ in range(2)] for p in map(fresh_prompt, [1000] * 5)]
    miss, hit = map(median, zip(*pairs))
    print(
        f"First token after a 1,000-token prefix: {miss:.3f} s new, {hit:.3f} s cached, {miss / hit:.0f}x"
    )


if __name__ == "__main__":
    main()
