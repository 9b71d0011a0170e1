"""Perplexity on default flags, beside float32's, over 8,192 tokens in windows of 1,024.

usage: python -m benchmarks.accuracy.default_accuracy TEXT_FILE CHECKPOINT...
"""

import math
import sys
from pathlib import Path
from statistics import fmean

from jetllama import LLM, SamplingParams

TOKENS, WINDOW = 8192, 1024


def perplexity(llm: LLM, text: str) -> float:
    ids = llm.tokenizer.encode(text)[:TOKENS]
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
    results = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return math.exp(-fmean(each.logprob for result in results for each in result.prompt_logprobs))


def main(path: str, *checkpoints: str) -> None:
    text = Path(path).read_text()
    for checkpoint in checkpoints:
        with LLM(checkpoint) as llm:
            default, dtype = perplexity(llm, text), llm.layout.backend.dtype
        with LLM(checkpoint, dtype="float32") as llm:
            exact = perplexity(llm, text)
        print(
            f"{checkpoint}: {default:.3f} in {dtype}, {exact:.3f} in float32, {default / exact - 1:+.2%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
