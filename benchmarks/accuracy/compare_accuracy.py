"""Quantized checkpoints beside their unquantized model, on the same tokens, with int8 KV.

With --peer_python, a GGUF file is also scored by llama.cpp itself. benchmarks/peers/worker.py says what
that needs.
"""

import argparse
import json
import math
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jetllama import EngineConfig
from jetllama.analysis.evaluate import compare, logprobs_of, scoring_config
from jetllama.bench.datasets import is_json, read_entries
from jetllama.chat.templates import encode_chat
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.quantization.schemes import SCHEMES
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.files import read_text

WINDOW = 1024


def tokens_of(path: Path, tokenizer: Tokenizer) -> list[int]:
    text = read_text(path)
    if not is_json(path, text):
        return tokenizer.encode_plain(text)
    ids = []
    for prompt, answer, _ in read_entries(path, kind=None):
        ids += encode_chat(tokenizer, [{"role": "user", "content": prompt}])
        ids += tokenizer.encode_plain(answer) + tokenizer.encode_with_specials(tokenizer.eos_token)
    return ids


def ours(config: EngineConfig, windows: list[list[int]]) -> Iterator[np.ndarray]:
    source = ModelLoader.open(scoring_config(config, WINDOW))
    return logprobs_of(source.load(source.layout()), windows, "Scoring")


def llama_cpp(python: str, file: str, windows: list[list[int]]) -> Iterator[np.ndarray]:
    with tempfile.NamedTemporaryFile() as logits:
        command = [
            python,
            Path(__file__).parents[1] / "peers/llama_cpp_logits.py",
            file,
            logits.name,
        ]
        subprocess.run(command, input=json.dumps(windows), text=True, check=True)
        while logits.peek(1):
            chunk = np.load(logits)
            chunk -= chunk.max(1, keepdims=True)
            yield chunk - np.log(np.exp(chunk).sum(1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="plain text, or conversations")
    parser.add_argument("baseline")
    parser.add_argument(
        "others", nargs="+", help="checkpoints, or schemes to round the baseline to"
    )
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--peer_python")
    options = parser.parse_args()
    baseline = EngineConfig(options.baseline)
    ids = tokens_of(options.text, ModelLoader.open(baseline).tokenizer())[: options.tokens]
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]
    with tempfile.TemporaryFile() as spill:
        for chunk in ours(baseline, windows):
            np.save(spill, chunk)

        def report(name: str, logprobs: Iterator[np.ndarray]) -> None:
            s = compare(logprobs, windows, spill)
            print(
                f"{name}: KL {s.kl:.5f}, perplexity {math.exp(s.loss):.3f} "
                f"({math.exp(s.loss - s.baseline_loss) - 1:+.2%}), top-1 {s.agreement:.1%}",
                flush=True,
            )

        for other in options.others:
            path, scheme = (options.baseline, other) if other in SCHEMES else (other, None)
            config = EngineConfig(path, quantize_type=scheme, quantize_kv_cache=True)
            if other.endswith(".gguf"):
                same = (
                    tokens_of(options.text, ModelLoader.open(config).tokenizer())[: len(ids)] == ids
                )
                print(f"{other}: its tokenizer gives {'the same' if same else 'other'} ids")
            report(other, ours(config, windows))
            if other.endswith(".gguf") and options.peer_python:
                report(f"{other}, in llama.cpp", llama_cpp(options.peer_python, other, windows))


if __name__ == "__main__":
    main()
