"""The rate of prefill for 4,000 tokens, against that for 256 just before and just after it."""

from statistics import mean, median

from benchmarks.measuring import prefill_rate
from jetllama import LLM

ROUNDS = 3


def main() -> None:
    llm = LLM(quantize_weights=True, quantize_kv_cache=True, batch_size=1)
    llm.warm_up()
    pairs = []
    for _ in range(ROUNDS):
        before, long, after = (prefill_rate(llm, length) for length in (256, 4000, 256))
        pairs.append((mean([before, after]), long))
    short, long = map(median, zip(*pairs))
    print(f"{short:.0f} and {long:.0f} tokens/s: {median(b / a for a, b in pairs):.0%}")


if __name__ == "__main__":
    main()
