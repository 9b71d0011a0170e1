"""What a long prompt costs a short request, what that costs the long prompt, and how soon it cancels."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.measuring import fresh_prompt, greedy
from jetllama import LLM, SamplingParams
from jetllama.runtime.input_processor import Query


def steps(llm: LLM) -> int:
    return llm.client.stats().counts["steps"]


def wait_for_steps(llm: LLM, count: int) -> None:
    """Returns a little way into a step, when the next has been launched too. That is the worst time."""
    until = steps(llm) + count
    while steps(llm) < until:
        time.sleep(0.01)
    time.sleep(0.05)


def seconds_for(llm: LLM, length: int) -> float:
    prompt, start = fresh_prompt(length), time.perf_counter()
    llm.generate(prompt, greedy(1))
    return time.perf_counter() - start


def interrupted(llm: LLM, length: int) -> tuple[float, int]:
    """The long prompt's seconds, and the steps that end while a short request waits."""
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(seconds_for, llm, length)
        wait_for_steps(llm, 4)
        before = steps(llm)
        seconds_for(llm, 10)
        time.sleep(0.05)  # A step is counted just after its tokens are sent.
        waited = steps(llm) - before
        return long.result(), waited


def steps_after_a_cancel(llm: LLM, length: int) -> int:
    query = Query([fresh_prompt(length)], SamplingParams(max_tokens=1))
    (request,) = llm.client.input_processor.admit(query)
    llm.client.submit([request], lambda *_: None).result()
    wait_for_steps(llm, 4)
    before = steps(llm)
    llm.client.cancel(request)
    seconds_for(llm, 10)
    time.sleep(0.05)
    return steps(llm) - before - 1  # The short request's own step shows that the engine is free.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    llm = LLM(flags.checkpoint_path, quantize_weights=True, quantize_kv_cache=True)
    llm.warm_up()
    ratios, waits = [], []
    for _ in range(flags.rounds):
        alone = seconds_for(llm, flags.length)
        shared, waited = interrupted(llm, flags.length)
        ratios.append(shared / alone)
        waits.append(waited)
    print(f"A short request waits {max(waits)} steps at most.")
    print(f"The long prompt then takes {median(ratios):.3f} times as long as alone.")
    print(f"After a cancel, the engine is free in {steps_after_a_cancel(llm, flags.length)} steps.")


if __name__ == "__main__":
    main()
