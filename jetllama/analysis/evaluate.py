"""Measures the accuracy lost to quantization, with the kernels and KV cache used in serving."""

import gc
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jetllama.api.config import EngineConfig
from jetllama.chat.templates import encode_chat
from jetllama.engine.fixed_pages import fixed_tables
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.runner import Runner
from jetllama.errors import ConfigError
from jetllama.step import Row, Span, Step, StepOutput
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.progress import track

_WINDOW = 1024  # Tokens that are scored as one sequence, unless a length is given.
_CHUNK = 256  # Tokens in a step.
_ANSWER_TOKENS = 40
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "What is 17 + 25?",
)


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # Tokens that were predicted: all but the first of each window.
    window: int
    perplexity: float
    baseline_perplexity: float
    mean_kl: float  # KL(baseline || this), in nats.
    top1_agreement: float
    answers: list[dict[str, str]]


class Scores(NamedTuple):
    """Comparison metrics, each a mean over the predicted tokens."""

    loss: float
    baseline_loss: float
    kl: float
    agreement: float


def logprobs_of(
    runner: Runner, windows: list[list[int]], label: str
) -> Iterator[NDArray[np.float32]]:
    """Yields logprobs [tokens, V] after all but the last token of each window, chunk by chunk."""
    state = runner.new_state()
    tables = fixed_tables(runner.layout, runner.layout.length)
    for window in track(windows, label):
        is_long = len(window) > (runner.layout.model.rope.long_after or len(window))
        for start in range(0, len(window) - 1, _CHUNK):
            tokens = window[:-1][start : start + _CHUNK]
            runner.run(state, Step([Span(tokens, start + len(tokens), tables, is_long=is_long)]))
            logits = runner.logits(state, len(tokens))
            logits = logits - logits.max(1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(1, keepdims=True))


def _greedy_answer(runner: Runner, tokenizer: Tokenizer, question: str) -> str:
    if tokenizer.chat_template:
        ids = encode_chat(tokenizer, [{"role": "user", "content": question}])
    else:
        ids = tokenizer.encode(question)
    state = runner.new_state()
    tables = fixed_tables(runner.layout, runner.layout.length)
    prompt_length = len(ids)
    for length in range(1, min(prompt_length + _ANSWER_TOKENS, runner.layout.length)):
        step = Step([Span([ids[length - 1]], length, tables)])
        if length < prompt_length:
            runner.run(state, step)
            continue
        step.rows.append(Row(hidden=0))
        ids.append(StepOutput.read(runner.run(state, step)).tokens[0])
        if ids[-1] in tokenizer.stop_ids:
            break
    return tokenizer.decode(ids[prompt_length:])


def _baseline(loader: ModelLoader, path: str | None) -> ModelLoader:
    origin = loader.checkpoint.origin if loader.checkpoint.scheme else None
    path = path or origin or loader.config.checkpoint_path
    plain = replace(
        loader.config, quantize_weights=None, quantize_type=None, quantize_kv_cache=False
    )
    try:
        baseline = ModelLoader.open(replace(plain, checkpoint_path=path))
    except ConfigError as error:
        raise ConfigError(f"set --baseline_path to the unquantized model: {error}") from error
    if (
        baseline.checkpoint.scheme
        or baseline.checkpoint.config.vocab != loader.checkpoint.config.vocab
    ):
        raise ConfigError(
            f"{path} is quantized, or another model; set --baseline_path to the original"
        )
    return baseline


def compare(
    logprobs: Iterable[NDArray[np.float32]], windows: list[list[int]], baseline_file: IO[bytes]
) -> Scores:
    """Scores `logprobs` against the baseline's, which `baseline_file` holds in the same chunks."""
    targets = np.array([token for each in windows for token in each[1:]])
    totals = np.zeros(len(Scores._fields))
    done = 0
    baseline_file.seek(0)
    for ours in logprobs:
        theirs = np.load(baseline_file)
        picks = (np.arange(len(ours)), targets[done : done + len(ours)])
        agreed = ours.argmax(1) == theirs.argmax(1)
        measures = -ours[picks], -theirs[picks], np.exp(theirs) * (theirs - ours), agreed
        totals += [each.sum(dtype=np.float64) for each in measures]
        done += len(ours)
    return Scores(*(totals / done).tolist())


def scoring_config(config: EngineConfig, window: int) -> EngineConfig:
    return replace(
        config,
        batch_size=1,
        max_batch_tokens=_CHUNK,
        max_cache_length=window,
        context_length=None,
        cache_tokens=None,
        kv_offloading_size=0,
    )


def evaluate_each(
    configs: Sequence[EngineConfig], text: str, max_tokens: int, baseline_path: str | None = None
) -> Iterator[Evaluation]:
    """Evaluates variants of one checkpoint in turn. The baseline's logprobs are kept on disk."""
    first = ModelLoader.open(configs[0])
    asked = first.config.max_cache_length or first.config.context_length
    window = asked or min(_WINDOW, first.checkpoint.config.max_length)
    loaders = [replace(first, config=scoring_config(config, window)) for config in configs]
    baseline = _baseline(loaders[0], baseline_path)
    tokenizer = first.tokenizer()
    ids = tokenizer.encode_plain(text[: max_tokens * tokenizer.longest_token])[:max_tokens]
    stride = window - len(tokenizer.with_bos([]))
    windows = [
        tokenizer.with_bos(ids[start : start + stride]) for start in range(0, len(ids), stride)
    ]
    count = sum(len(each) - 1 for each in windows)
    if not (count and text.strip()):
        raise ConfigError("the text is too short to score; give a longer one")

    with tempfile.TemporaryFile() as baseline_file:
        runner = baseline.load(baseline.layout())
        for logprobs in logprobs_of(runner, windows, "Scoring the baseline"):
            np.save(baseline_file, logprobs)
        expected = [_greedy_answer(runner, tokenizer, question) for question in _QUESTIONS]
        for loader in loaders:
            del runner
            gc.collect()
            runner = loader.load(loader.layout())
            scores = compare(logprobs_of(runner, windows, "Scoring"), windows, baseline_file)
            answers = [
                {
                    "prompt": question,
                    "baseline": before,
                    "answer": _greedy_answer(runner, tokenizer, question),
                }
                for question, before in zip(_QUESTIONS, expected)
            ]
            yield Evaluation(
                tokens=count,
                window=window,
                perplexity=math.exp(scores.loss),
                baseline_perplexity=math.exp(scores.baseline_loss),
                mean_kl=scores.kl,
                top1_agreement=scores.agreement,
                answers=answers,
            )


def evaluate(
    config: EngineConfig, text: str, max_tokens: int, baseline_path: str | None = None
) -> Evaluation:
    (result,) = evaluate_each([config], text, max_tokens, baseline_path)
    return result
