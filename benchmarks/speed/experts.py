"""A mixture of experts in int8: one stream beside the bandwidth limit, and 16 beside one."""

import sys
from statistics import median

from benchmarks.measuring import bandwidth, bytes_per_token, decode_rate, prefill_rate
from jetllama import LLM
from jetllama.util.tables import markdown_table

ROUNDS = 9


def main(checkpoint: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    llm = LLM(checkpoint, quantize_weights=True, quantize_kv_cache=True, max_cache_length=512)
    llm.warm_up()
    rounds = []
    for _ in range(ROUNDS):  # Bandwidth drifts, so each round has its own limit.
        limit = bandwidth() / bytes_per_token(llm)
        one = decode_rate(llm, streams=1, context=32, steps=48)
        sixteen = decode_rate(llm, streams=16, context=16, steps=24)
        rounds.append((one, one / limit, sixteen, sixteen / one, prefill_rate(llm, 256)))
    one, share, sixteen, ratio, prefill = map(median, zip(*rounds))
    heading = ("One stream", "Of the limit", "16 streams", "Over one", "Prefill of 256")
    figures = (f"{one:.1f}", f"{share:.0%}", f"{sixteen:.0f}", f"{ratio:.1f}x", f"{prefill:.0f}")
    print(f"{bytes_per_token(llm) / 1e6:.0f} MB of weights a token")
    print(markdown_table([heading, figures]))


if __name__ == "__main__":
    main(*sys.argv[1:])
