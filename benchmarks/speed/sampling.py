"""What sampling costs 16 streams, on Llama-3.2-1B's shapes with random weights."""

from statistics import median

from benchmarks.measuring import decode_rate
from jetllama import LLM

ROUNDS = 9
SETTINGS = {
    "temperature": {"temperature": 0.8},
    "and top-p": {"temperature": 0.8, "top_p": 0.95},
    "and top-k and a penalty": {
        "temperature": 0.8,
        "top_p": 0.95,
        "top_k": 40,
        "repetition_penalty": 1.1,
    },
}


def main() -> None:
    shapes = {"model": "llama-3.2", "size": "1b", "random_weights": True, "max_cache_length": 256}
    llm = LLM(quantize_weights=True, quantize_kv_cache=True, **shapes)
    decode_rate(llm, 16, 4, 16, **SETTINGS["and top-k and a penalty"])  # Compiles.
    for name, settings in SETTINGS.items():
        pairs = [
            (decode_rate(llm, 16, 4, 16), decode_rate(llm, 16, 4, 16, **settings))
            for _ in range(ROUNDS)
        ]
        greedy = median(rate for rate, _ in pairs)
        print(f"{name}: {median(b / a for a, b in pairs):.0%} of greedy's {greedy:.0f} tokens/s")


if __name__ == "__main__":
    main()
