"""The whole-model cases of `jetllama check`: a small random Llama, through the real engine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jetllama.analysis.check import reference
from jetllama.api.config import EngineConfig
from jetllama.api.outputs import Completion
from jetllama.api.params import MAX_LOGPROBS, SamplingParams
from jetllama.checkpoint_convert.checkpoint import Checkpoint, Index
from jetllama.checkpoint_convert.placement import load_model
from jetllama.engine.layout import Layout
from jetllama.engine.runner import Runner
from jetllama.errors import JetllamaError
from jetllama.kernels.backend import Backend
from jetllama.models.config import ModelConfig
from jetllama.models.families.llama import LLAMA
from jetllama.models.rope import Rope
from jetllama.quantization.array import Matrix
from jetllama.runtime import loop
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.runtime.local_client import LocalClient
from jetllama.tokenization.tokenizer import ByteTokenizer
from jetllama.util.arrays import ceil_div

# Logits are compared in units of their own standard deviation.
LOGIT_TOLERANCE = 5e-2
_NEAR_TIE = 2 * LOGIT_TOLERANCE  # Rounding may swap two tokens whose logits are this close.
_STEP_TOKENS = 64
# The last prompt is split over steps, beside the others' decoding, and its answer crosses from one
# page to the next, whether those hold 16 tokens or 128.
_PROMPT_LENGTHS = (3, 20, 38, 124)
_ANSWER_LENGTH = 12
_MAX_LENGTH = 256


class _SeededCheckpoint(Checkpoint):
    """Random weights that keep activations near 1, so each part of a layer affects the logits."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._tensors = {}
        rng = np.random.default_rng(0)
        for name in config.tensors:
            shape = config.shape(name)
            tensor = rng.standard_normal(shape, np.float32)
            if len(shape) == 1:
                tensor = (1 + tensor / 8).astype(np.float32)
            elif name != "embedding":
                tensor /= shape[1] ** 0.5
            self._tensors[name] = tensor.astype("bfloat16")

    def read(self, name: str, index: Index) -> Matrix:
        return self._tensors[name][index]


class Agreement(NamedTuple):
    """How the engine's answers compare with the reference, which is fed the same tokens."""

    error: float  # Root mean square, over the likeliest tokens of each step of the worst answer.
    tokens: int
    wrong_tokens: int  # Tokens that are not the reference's greedy choice, nor nearly tied.


@dataclass(frozen=True, eq=False)
class ModelCase:
    devices: list[Any]
    quantized: bool  # Whether the weights and the KV cache are both int8.

    @property
    def name(self) -> str:
        storage = "int8" if self.quantized else "bfloat16"
        return f"whole model, {storage}, {self._layout.partition.devices} device(s)"

    @cached_property
    def _config(self) -> ModelConfig:
        """A model with a padded vocabulary and a head per device, down to a power of two."""
        heads = max(8, 1 << (len(self.devices).bit_length() - 1))
        return ModelConfig(
            family=LLAMA,
            layers=2,
            embed=512,
            mlp=128 * heads,
            heads=heads,
            kv_heads=heads // 4,
            head_dim=128,
            vocab=2000,
            max_length=_MAX_LENGTH,
            rope=Rope(),
        )

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return _SeededCheckpoint(self._config)

    @cached_property
    def _layout(self) -> Layout:
        flags = EngineConfig(
            quantize_weights=self.quantized,
            quantize_kv_cache=self.quantized,
            batch_size=len(_PROMPT_LENGTHS),
            max_batch_tokens=_STEP_TOKENS,
        )
        return Layout.of(flags, self._config, None, self.devices)

    def _runner(self, backend: Backend) -> Runner:
        page_size = backend.page_size(self._layout.sequences, _MAX_LENGTH)
        pages = self._layout.sequences * ceil_div(_MAX_LENGTH, page_size)
        layout = replace(self._layout, backend=backend, page_size=page_size, pages=pages)
        model = load_model(self._checkpoint, layout.partition, layout.mesh, backend, layout.formats)
        return Runner(layout, model)

    def agreement(self, backend: Backend) -> Agreement:
        """Generates greedily, and compares logprobs, since logits never leave the device."""
        config, checkpoint = self._config, self._checkpoint
        rng = np.random.default_rng(0)
        prompts = [rng.integers(config.vocab, size=length).tolist() for length in _PROMPT_LENGTHS]
        answers = _generate(self._runner(backend), prompts)
        tensors = {
            name: reference.dequantize(
                checkpoint.read_as(name, checkpoint.whole(name), self._layout.formats[name].scheme)
            )
            for name in config.tensors
        }
        errors = []
        wrong_tokens = 0
        for prompt, answer in zip(prompts, answers):
            tokens = prompt + answer.token_ids[:-1]
            logits = reference.llama_logits(config, tensors, tokens, int8_cache=self.quantized)
            expected = reference.log_softmax(logits[len(prompt) - 1 :])
            logit_std = logits.std()
            differences = [
                logprob - row[token]
                for row, reported in zip(expected, answer.logprobs, strict=True)
                for token, logprob in reported.top.items()
            ]
            errors.append(np.sqrt(np.mean(np.square(differences))) / logit_std)
            chosen = expected[np.arange(len(expected)), answer.token_ids]
            wrong_tokens += int(np.sum(expected.max(1) - chosen > _NEAR_TIE * logit_std))
        generated = sum(len(answer.token_ids) for answer in answers)
        return Agreement(float(np.max(errors)), generated, wrong_tokens)


def _generate(runner: Runner, prompts: list[list[int]]) -> list[Completion]:
    """Answers all the prompts at once, through the scheduler. Raises whatever fails a step."""
    params = SamplingParams(
        max_tokens=_ANSWER_LENGTH, temperature=0, ignore_eos=True, logprobs=MAX_LOGPROBS
    )
    with _step_failures() as failures:
        client = LocalClient([loop.EngineLoop(runner, ByteTokenizer(runner.layout.model.vocab))])
        try:
            answers = Answers(client.input_processor.admit(Query(prompts, params)))
            completions = answers.new_completions()
            for delta in client.generate(answers):
                completions[delta.answer].add(delta)
        except JetllamaError as error:
            raise (failures[0] if failures else error) from None
        finally:
            client.close()
    return completions


@contextmanager
def _step_failures() -> Iterator[list[BaseException]]:
    """Collects the exceptions that the engine would log. Requests get only a generic error."""
    failures: list[BaseException] = []

    def should_log(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            failures.append(record.exc_info[1])
            return False
        return True

    loop.logger.addFilter(should_log)
    try:
        yield failures
    finally:
        loop.logger.removeFilter(should_log)
