"""One stream of each kind of layer beside the bandwidth limit, on random weights of real sizes.

usage: python -m benchmarks.speed.layer_kinds [KIND...]

A large model is cut to its first few layers, which are of every kind that it has.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measuring import bandwidth, bytes_per_token, decode_rate
from jetllama import LLM
from jetllama.api.config import DEFAULT_CHECKPOINT
from jetllama.util.tables import markdown_table

ROUNDS = 5
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def _config(model_type: str, *sizes: int, **rest: object) -> dict[str, object]:
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **rest}


KINDS = {
    # Qwen3.5-0.8B.
    "delta rule": _config(
        "qwen3_5_text",
        24,
        1024,
        3584,
        8,
        2,
        248320,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    # Gemma 4 E2B.
    "shared caches": _config(
        "gemma4_text",
        35,
        1536,
        6144,
        8,
        1,
        262144,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        layer_types=7 * (4 * ["sliding_attention"] + ["full_attention"]),
    ),
    # Four layers of gpt-oss-20b and two of Llama 4 Scout, with fewer experts. Their vocabularies
    # are cut too, so that the head takes no more than its usual share.
    "sinks and MXFP4": _config("gpt_oss", 4, 2880, 2880, 64, 8, 49152, num_local_experts=8),
    "chunks and a shared expert": _config(
        "llama4_text", 2, 5120, 8192, 40, 8, 49152, num_local_experts=2, no_rope_layer_interval=2
    ),
}


def measure(config: dict[str, object]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        flags = {"random_weights": True, "batch_size": 1, "max_cache_length": 256}
        with LLM(folder, tokenizer_path=DEFAULT_CHECKPOINT, **flags) as llm:
            size = bytes_per_token(llm)
            decode_rate(llm, streams=1, context=32, steps=4)
            # Bandwidth drifts, so each round has its own limit.
            rounds = [(bandwidth() / size, decode_rate(llm, 1, 32, 16)) for _ in range(ROUNDS)]
    rate, share = median(rate for _, rate in rounds), median(rate / limit for limit, rate in rounds)
    return [f"{size / 1e6:.0f}", f"{rate:.1f}", f"{share:.0%}"]


def main(*kinds: str) -> None:
    rows = [[kind, *measure(KINDS[kind])] for kind in kinds or KINDS]
    print(markdown_table([["Kind", "MB a token", "Tokens/s", "Of the limit"], *rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
