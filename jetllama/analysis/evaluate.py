"""What quantization costs, measured through the kernels and the cache that would serve."""

import gc
import math
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from jetllama.arrays import Array
from jetllama.chat.templates import encode_chat
from jetllama.engine.config import EngineConfig
from jetllama.engine.runner import Runner
from jetllama.engine.source import Source
from jetllama.errors import ConfigError
from jetllama.progress import track
from jetllama.step import Options, Row, Span, Step, StepOutput
from jetllama.tokenization.tokenizer import Tokenizer

_WINDOW, _CHUNK, _ANSWER_TOKENS = 1024, 256, 40
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is 17 + 25?",
)


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # Those that were predicted: all but the first of each window.
    window: int
    perplexity: float
    baseline_perplexity: float
    mean_kl: float  # KL(baseline || this), in nats.
    top1_agreement: float
    answers: list[dict[str, str]]


def _logprobs(runner: Runner, windows: list[list[int]], label: str) -> Iterator[Array]:
    """For all but the last token of each window, a chunk at a time."""
    state, pages = runner.new_state(), array("i", range(runner.layout.table_width))
    for window in track(windows, label):
        for start in range(0, len(window) - 1, _CHUNK):
            tokens = window[:-1][start : start + _CHUNK]
            runner.run(state, Step([Span(tokens, start + len(tokens), pages)]))
            logits = runner.logits(state, len(tokens))
            logits = logits - logits.max(1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(1, keepdims=True))


def _greedy_answer(runner: Runner, tokenizer: Tokenizer, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    ids = (
        encode_chat(tokenizer, messages) if tokenizer.chat_template else tokenizer.encode(question)
    )
    state, pages = runner.new_state(), array("i", range(runner.layout.table_width))
    prompt = len(ids)
    for at in range(min(prompt + _ANSWER_TOKENS, runner.layout.length) - 1):
        rows = [Row(0, at, -1, -1, Options().pack())] * (at + 1 >= prompt)
        for output in runner.run(state, Step([Span(ids[at : at + 1], at + 1, pages)], rows)):
            ids.append(int(StepOutput.unpack(output).tokens[0]))
        if len(ids) > prompt and ids[-1] in tokenizer.stop_ids:
            break
    return tokenizer.decode(ids[prompt:])


def _baseline(source: Source, path: str | None) -> Source:
    path = path or (
        source.checkpoint.origin if source.checkpoint.scheme else source.config.checkpoint_path
    )
    plain = replace(
        source.config, quantize_weights=None, quantize_type=None, quantize_kv_cache=False
    )
    try:
        baseline = Source.open(replace(plain, checkpoint_path=path))
    except ConfigError as error:
        raise ConfigError(f"set --baseline_path to the unquantized model: {error}") from error
    if (
        baseline.checkpoint.scheme
        or baseline.checkpoint.config.vocab != source.checkpoint.config.vocab
    ):
        raise ConfigError(
            f"{path} is quantized, or another model; set --baseline_path to the original"
        )
    return baseline


def _compare(runner: Runner, windows: list[list[int]], spill: IO[bytes]) -> list[float]:
    """Means over the tokens: loss, the baseline's loss, KL, and agreement."""
    targets = np.array([token for each in windows for token in each[1:]])
    totals, done = np.zeros(4), 0
    spill.seek(0)
    for ours in _logprobs(runner, windows, "Scoring"):
        theirs, picks = np.load(spill), (np.arange(len(ours)), targets[done : done + len(ours)])
        agreed = ours.argmax(1) == theirs.argmax(1)
        measures = -ours[picks], -theirs[picks], np.exp(theirs) * (theirs - ours), agreed
        totals, done = totals + [each.sum(dtype=np.float64) for each in measures], done + len(ours)
    return list((totals / done).tolist())


def evaluate_each(
    configs: Sequence[EngineConfig], text: str, max_tokens: int, baseline_path: str | None = None
) -> Iterator[Evaluation]:
    """Variants of one checkpoint, loaded one at a time. The baseline's logprobs are kept on disk."""
    first = Source.open(configs[0])
    window = first.config.max_cache_length or min(_WINDOW, first.checkpoint.config.max_length)
    shape: dict[str, Any] = {
        "batch_size": 1,
        "max_batch_tokens": _CHUNK,
        "max_cache_length": window,
    }
    sources = [replace(first, config=replace(config, **shape)) for config in configs]
    baseline, tokenizer = _baseline(sources[0], baseline_path), first.tokenizer()
    ids = tokenizer.encode_plain(text[: max_tokens * tokenizer.longest_token])[:max_tokens]
    stride = window - len(tokenizer.with_bos([]))
    windows = [
        tokenizer.with_bos(ids[start : start + stride]) for start in range(0, len(ids), stride)
    ]
    count = sum(len(each) - 1 for each in windows)
    if not (count and text.strip()):
        raise ConfigError("the text is too short to score; give a longer one")

    with tempfile.TemporaryFile() as spill:
        runner = baseline.load(baseline.layout())
        for logprobs in _logprobs(runner, windows, "Scoring the baseline"):
            np.save(spill, logprobs)
        expected = [_greedy_answer(runner, tokenizer, question) for question in _QUESTIONS]
        for source in sources:
            del runner
            gc.collect()
            runner = source.load(source.layout())
            loss, baseline_loss, kl, agreement = _compare(runner, windows, spill)
            answers = [
                {
                    "prompt": question,
                    "baseline": before,
                    "answer": _greedy_answer(runner, tokenizer, question),
                }
                for question, before in zip(_QUESTIONS, expected)
            ]
            yield Evaluation(
                count, window, math.exp(loss), math.exp(baseline_loss), kl, agreement, answers
            )


def evaluate(
    config: EngineConfig, text: str, max_tokens: int, baseline_path: str | None = None
) -> Evaluation:
    (result,) = evaluate_each([config], text, max_tokens, baseline_path)
    return result
