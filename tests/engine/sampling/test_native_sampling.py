"""The CPU's sampling kernel, against the JAX sampler, which is tested against transformers."""

import jax
import numpy as np
import pytest

from jetllama.engine.sampling import sampler
from jetllama.engine.sampling.sampler import SamplerState
from jetllama.kernels.cpu import library
from jetllama.step import NO_TOKEN, OPTIONS_DTYPE, Row, SamplingOptions, StepOutput, pack_rows

ROWS, VOCAB, WIDTH = 512, 1001, 1024


def both(logits, rows, masks, state):
    assert library.load()
    arguments = (logits, pack_rows(rows, len(logits)), masks, state, VOCAB)
    kinds = (sampler.sample, sampler.sample_natively)
    results = [jax.jit(kind, static_argnums=4)(*arguments) for kind in kinds]
    return [(StepOutput.unpack(packed), new_state) for packed, new_state in results]


def random_case(seed):
    random = np.random.default_rng(seed)
    pick = random.choice
    logits = random.normal(0, pick([0.5, 3, 30], (ROWS, 1)), (ROWS, WIDTH)).astype(np.float32)
    logits[::3] = logits[::3].round()  # Ties.
    logits[:, VOCAB:] = 200  # Padding, which must never win.
    rows = []
    for slot in range(ROWS):
        options = SamplingOptions(
            *random.integers(2**32, size=2),
            top_k=pick([0, 0, 1, 7, 100, 5000]),
            logprobs=True,
            adjusted=pick(2),
            masked=pick(2),
            temperature=pick([0, 0.3, 1, 4]),
            top_p=pick([1, 1, 0.93, 0.31, 1e-9]),
            min_p=pick([0, 0, 0.07, 1]),
            repetition_penalty=pick([1, 1.3]),
            presence_penalty=pick([0, 0.5]),
            frequency_penalty=pick([0, -0.25]),
        )
        rows.append(Row(0, random.integers(5000), slot, pick([-1] * 9 + [5]), options.pack()))
    masks = random.integers(2**32, size=(ROWS, WIDTH // 32), dtype=np.uint32)
    counts = pick([0, 0, 0, 1, 2, 7], (ROWS, WIDTH)).astype(np.int32)
    bias = pick([0, 0, 0, 2, -100], (ROWS, WIDTH)).astype(np.float32)
    return logits, rows, masks, SamplerState(np.zeros(ROWS, np.int32), counts, bias)


@pytest.mark.parametrize("seed", range(3))
def test_every_mix_of_options_gives_the_same_token_and_logprobs(seed):
    logits, rows, masks, state = random_case(seed)
    (expected, expected_state), (actual, actual_state) = both(logits, rows, masks, state)
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_array_equal(actual_state.last, expected_state.last)
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-4)
    np.testing.assert_allclose(actual.top_logprobs, expected.top_logprobs, atol=1e-4)
    best = np.argsort(-logits[:, :VOCAB], kind="stable")[:, :32]
    np.testing.assert_array_equal(actual.top_tokens, best)
    adjusted = [np.frombuffer(row.options, OPTIONS_DTYPE)["adjusted"][0] > 0 for row in rows]
    np.testing.assert_array_equal(
        np.array(actual_state.counts)[adjusted], np.array(expected_state.counts)[adjusted]
    )


def test_a_row_of_nans_or_nothing_allowed_has_no_token():
    logits, _, masks, state = random_case(0)
    options = [SamplingOptions(), SamplingOptions(temperature=1.0, top_k=5, top_p=0.5)]
    rows = [
        Row(0, options=each._replace(masked=masked).pack()) for masked in (0, 1) for each in options
    ]
    logits[:2] = np.nan
    masks[2:4] = 0
    for output, _ in both(logits, rows, masks, state):
        assert output.tokens[:4].tolist() == [NO_TOKEN] * 4
