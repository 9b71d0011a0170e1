"""Time and memory at 10 times the requests, and at 10 times the context."""

import time

import psutil

from benchmarks.measuring import decode_rate, fresh_prompt, greedy, prefill_rate
from jetllama import LLM
from jetllama.util.tables import markdown_table


def main() -> None:
    llm = LLM(
        quantize_weights=True, quantize_kv_cache=True, max_cache_length=8192, cache_tokens=16384
    )
    llm.warm_up()
    llm.generate([fresh_prompt(512)] * 16, greedy(4))
    model, rows = llm.layout.model, [["Work", "Seconds", "Arithmetic, GFLOP", "Resident, MiB"]]

    def note(work: str, seconds: float, tokens: int, context: float) -> None:
        body = model.parameters - model.vocab * model.embed
        flops = 2 * tokens * (body + 2 * model.layers * model.heads * model.head_dim * context)
        rows.append(
            [
                work,
                f"{seconds:.2f}",
                f"{flops / 1e9:.0f}",
                str(psutil.Process().memory_info().rss >> 20),
            ]
        )

    for count in (32, 320):
        start = time.perf_counter()
        llm.generate([fresh_prompt(32) for _ in range(count)], greedy(32))
        note(f"{count} requests of 32 + 32 tokens", time.perf_counter() - start, count * 64, 32)
    for length in (800, 8000):
        note(f"a prompt of {length}", length / prefill_rate(llm, length), length, length / 2)
    for length in (800, 8000):
        note(f"64 tokens after {length}", 64 / decode_rate(llm, 1, length, 64), 64, length)
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
