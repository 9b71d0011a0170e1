"""SmolLM2-1.7B in int8, with and without 135M as its draft: open chat, and then 16 streams."""

from statistics import median

from benchmarks.measuring import decode_rate
from benchmarks.speed.speculation import TASKS, rate
from jetllama import LLM

ROUNDS = 5
LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))


def main() -> None:
    flags = {"quantize_weights": True, "quantize_kv_cache": True, "max_cache_length": 256}
    engines = [LLM(LARGE, draft_checkpoint_path=draft, **flags) for draft in (None, SMALL)]
    for llm in engines:
        llm.warm_up()
    chats = [[rate(llm, [question]) for llm in engines] for question in TASKS["open chat"] * 2]
    crowds = [[decode_rate(llm, 16, 4, 24) for llm in engines] for _ in range(ROUNDS)]
    for name, pairs in (("open chat", chats), ("16 streams", crowds)):
        plain, drafting = map(median, zip(*pairs))
        print(
            f"{name}: {plain:.1f} and {drafting:.1f} tokens/s, {median(b / a for a, b in pairs):.2f}x"
        )


if __name__ == "__main__":
    main()
