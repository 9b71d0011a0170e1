"""One stream's decode rate beside the memory-bandwidth limit, with a small cache and a large one."""

import sys
from statistics import median

from benchmarks.measuring import bandwidth, bytes_per_token, decode_rate
from jetllama import LLM
from jetllama.util.tables import markdown_table


def main(checkpoint: str | None = None) -> None:
    engines = {
        (label, batch): LLM(
            checkpoint,
            quantize_weights=int8,
            quantize_kv_cache=int8,
            batch_size=batch,
            max_cache_length=2048,
        )
        for label, int8 in (("int8", True), ("bfloat16", False))
        for batch in (1, 32)
    }
    runs = {key: [] for key in engines}
    for _ in range(6):
        for key, llm in engines.items():  # Bandwidth drifts, so each run has its own limit.
            limit = bandwidth() / bytes_per_token(llm)
            rate = decode_rate(llm, streams=1, context=32, steps=64)
            runs[key].append((rate, limit, rate / limit))
    rows = [("Weights and KV", "Pool, tokens", "Tokens/s", "Limit", "Share")]
    for (label, batch), measured in runs.items():
        rate, limit, share = map(median, zip(*measured[1:]))
        rows.append((label, str(batch * 2048), f"{rate:.1f}", f"{limit:.1f}", f"{share:.0%}"))
    print(markdown_table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
