"""`jetllama eval` for every scheme, on 8,192 tokens.

usage: python -m benchmarks.accuracy.schemes TEXT_FILE [CHECKPOINT]
"""

import sys
from pathlib import Path

from jetllama import EngineConfig
from jetllama.analysis.evaluate import evaluate_each
from jetllama.quantization.schemes import DEFAULT_SCHEME, SCHEMES
from jetllama.util.files import read_text


def main(text: str, checkpoint: str | None = None) -> None:
    variants = [(None, True), (DEFAULT_SCHEME.name, True), *((scheme, False) for scheme in SCHEMES)]
    configs = [
        EngineConfig(checkpoint, quantize_type=w, quantize_kv_cache=kv) for w, kv in variants
    ]
    for (weights, kv), e in zip(variants, evaluate_each(configs, read_text(Path(text)), 8192)):
        print(
            f"{weights or 'bfloat16'}{', int8 KV' * kv}: KL {e.mean_kl:.4f}, perplexity "
            f"{e.perplexity / e.baseline_perplexity - 1:+.2%} from {e.baseline_perplexity:.2f}, "
            f"top-1 {e.top1_agreement:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
