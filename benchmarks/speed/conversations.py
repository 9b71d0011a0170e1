"""Replays interleaved agent conversations, with and without room for prefixes in the host's memory.

Each conversation starts with a long prompt, and grows by an answer and a tool's result each turn.
Together they come to `--times_the_cache` times the KV cache. The two engines take each turn in
turn, and only the turns that return to a conversation are counted.
"""

import argparse
import time
from dataclasses import dataclass, field, replace
from statistics import median

from benchmarks.measuring import fresh_prompt, greedy
from jetllama import LLM
from jetllama.api.outputs import Logprob
from jetllama.util.tables import markdown_table


@dataclass
class Replay:
    llm: LLM
    first_token_seconds: list[float] = field(default_factory=list)
    hit_rates: list[float] = field(default_factory=list)  # Of the tokens that it has seen before.

    def _hits(self) -> int:
        return self.llm.client.stats().counts["prefix_hit_tokens"]

    def turn(self, prompt: list[int], old_tokens: int, answer_tokens: int) -> list[Logprob]:
        hits, start = self._hits(), time.perf_counter()
        deltas = self.llm.stream(prompt, replace(greedy(answer_tokens), logprobs=1))
        first = next(deltas)
        if old_tokens:
            self.first_token_seconds.append(time.perf_counter() - start)
            self.hit_rates.append((self._hits() - hits) / old_tokens)
        return [each for delta in (first, *deltas) for each in delta.logprobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--first_tokens", type=int, default=3000)
    parser.add_argument("--result_tokens", type=int, default=100)
    parser.add_argument("--answer_tokens", type=int, default=32)
    parser.add_argument("--times_the_cache", type=float, default=4)
    parser.add_argument("--kv_offloading_size", type=float, default=2)
    flags = parser.parse_args()
    replays = {
        name: Replay(
            LLM(
                flags.checkpoint_path,
                quantize_weights=True,
                quantize_kv_cache=True,
                cache_tokens=int(flags.conversations * flags.first_tokens / flags.times_the_cache),
                kv_offloading_size=size,
            )
        )
        for name, size in (("Device alone", 0), ("With the host", flags.kv_offloading_size))
    }
    for replay in replays.values():
        replay.llm.warm_up()
    histories: list[list[int]] = [[] for _ in range(flags.conversations)]
    differing = 0
    for _ in range(flags.turns):
        for history in histories:
            old_tokens = len(history)
            history += fresh_prompt(flags.result_tokens if history else flags.first_tokens)
            plain, offloaded = (
                replay.turn(history, old_tokens, flags.answer_tokens) for replay in replays.values()
            )
            differing += plain != offloaded
            history += [each.token for each in plain]
    rows = [("Prefixes", "Least hit rate", "Median first token, s", "Slowest")]
    for name, replay in replays.items():
        seconds = replay.first_token_seconds
        rows.append(
            (name, f"{min(replay.hit_rates):.1%}", f"{median(seconds):.2f}", f"{max(seconds):.2f}")
        )
    print(markdown_table(rows))
    ratios = [a / b for a, b in zip(*(each.first_token_seconds for each in replays.values()))]
    print(
        f"The first token comes {median(ratios):.1f} times sooner, and {min(ratios):.1f} at least."
    )
    print(f"{differing} of {flags.turns * len(histories)} answers differ in a token or a logprob.")


if __name__ == "__main__":
    main()
