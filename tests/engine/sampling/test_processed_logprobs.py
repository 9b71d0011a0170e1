"""The logprobs of the distribution that was drawn from, against a NumPy reference that sorts."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax, softmax

from jetllama import SamplingParams
from jetllama.engine.sampling import sampler
from jetllama.engine.sampling.sampler import SamplerState
from jetllama.kernels.cpu import library
from jetllama.step import (
    OPTIONS_DTYPE,
    PROCESSED_LOGPROBS,
    RAW_LOGPROBS,
    SamplingOptions,
    StepOutput,
    pack_rows,
)
from tests import checkpoints as ck
from tests.engine.sampling.test_native_sampling import VOCAB, random_case


def reference(logits, options, counts, bias=0, allowed=True):
    scores = logits.astype(np.float64)
    if options.adjusted:
        scores, penalty, uses = scores + bias, options.repetition_penalty, counts // 2
        scores = np.where(
            counts > 0, np.where(scores > 0, scores / penalty, scores * penalty), scores
        )
        scores -= options.frequency_penalty * uses + options.presence_penalty * (uses > 0)
    scores = np.where(allowed, scores, -np.inf)
    if not options.temperature:
        return log_softmax(scores)
    scores /= options.temperature
    if 0 < options.top_k < len(scores):
        scores[scores < np.sort(scores)[-options.top_k]] = -np.inf
    if options.top_p < 1:
        ranked = np.sort(scores)[::-1]
        scores[scores < ranked[np.searchsorted(softmax(ranked).cumsum(), options.top_p)]] = -np.inf
    scores[np.exp(scores - scores.max()) < options.min_p] = -np.inf
    return log_softmax(scores)


def on_four_devices(logits, rows, masks, state, vocab):
    split = P(None, "x")
    specs = SamplerState(P(), split, split)
    return jax.shard_map(
        partial(sampler.sample, vocab=vocab, axis="x"),
        mesh=Mesh(np.array(jax.devices()[:4]), ("x",)),
        in_specs=(split, P(), P(), specs),
        out_specs=(P(), specs),
        check_vma=False,
    )(logits, rows, masks, state)


@pytest.mark.parametrize("sample", [sampler.sample, on_four_devices, sampler.sample_natively])
def test_every_mix_of_options(sample):
    assert library.load()
    logits, rows, masks, state = random_case(0)
    options = [
        SamplingOptions(*np.frombuffer(row.options, OPTIONS_DTYPE)[0].item()) for row in rows
    ]
    options = [
        each._replace(logprobs=PROCESSED_LOGPROBS if n % 5 else RAW_LOGPROBS)
        for n, each in enumerate(options)
    ]
    rows = [row._replace(target=-1, options=each.pack()) for row, each in zip(rows, options)]
    packed, _ = jax.jit(sample, static_argnums=4)(
        logits, pack_rows(rows, len(rows)), masks, state, VOCAB
    )
    output = StepOutput.unpack(packed)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, :VOCAB]
    for n, each in enumerate(options):
        own, allowed = logits[n, :VOCAB], bits[n] | (not each.masked)
        expected = reference(own, each, state.counts[n, :VOCAB], state.bias[n, :VOCAB], allowed)
        expected = log_softmax(own) if each.logprobs == RAW_LOGPROBS else expected
        assert output.logprobs[n] == pytest.approx(expected[output.tokens[n]], abs=1e-4), each
        top = np.exp(np.sort(expected)[::-1][:32])
        np.testing.assert_allclose(
            np.exp(output.top_logprobs[n]), top, atol=1e-4, err_msg=str(each)
        )


@pytest.mark.one_size_of_step
@pytest.mark.parametrize("flags", [{}, {"portable_kernels": True, "tensor_parallel": 2}])
def test_an_engine_gives_them_for_an_answer_and_tempers_a_prompts(tiny, flags):
    params = SamplingParams(
        max_tokens=8,
        temperature=0.6,
        top_k=9,
        top_p=0.8,
        repetition_penalty=1.4,
        frequency_penalty=0.5,
        ignore_eos=True,
        seed=0,
        logprobs=20,
        prompt_logprobs=0,
        logprobs_mode="processed",
    )
    prompt = ck.random_ids(12)
    with ck.small_llm(tiny, **flags) as llm:
        (result,) = llm.generate(prompt, params)
    logits = ck.oracle_logits(tiny, prompt + result.token_ids)
    counts = np.isin(np.arange(logits.shape[1]), prompt).astype(int)
    for row, found in zip(logits[len(prompt) - 1 :], result.outputs[0].logprobs):
        expected = reference(row, params.options(), counts)
        assert found.top == pytest.approx(
            {n: each for n, each in enumerate(expected) if each > -np.inf}, abs=1e-3
        )
        assert found.logprob == found.top[found.token]
        counts[found.token] += 2
    tempered = log_softmax(logits / 0.6, axis=1)[np.arange(11), prompt[1:]]
    assert [each.logprob for each in result.prompt_logprobs] == pytest.approx(tempered, abs=1e-3)
