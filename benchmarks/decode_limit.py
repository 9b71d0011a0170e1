"""One stream's decode rate beside the memory-bandwidth limit, with a small pool and a large one."""

import sys
from statistics import median

from measuring import bandwidth, bytes_per_token, decode_rate

from jetllama import LLM
from jetllama.tables import markdown_table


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
    rates = {key: [] for key in engines}
    limits = []
    for _ in range(6):
        limits.append(bandwidth())
        for key, llm in engines.items():
            rates[key].append(decode_rate(llm, streams=1, context=32, steps=64))
    rows = [("Weights and KV", "Pool, tokens", "Tokens/s", "Limit", "Share")]
    for (label, batch), llm in engines.items():
        rate, limit = median(rates[label, batch][1:]), median(limits) / bytes_per_token(llm)
        rows.append(
            (label, str(batch * 2048), f"{rate:.1f}", f"{limit:.1f}", f"{rate / limit:.0%}")
        )
    print(f"Memory reads at {median(limits) / 1e9:.1f} GB/s.\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
