import jax
import numpy as np
import pytest
import torch
import transformers

from jetllama.engine import sampling
from jetllama.engine.sampling import Options, Row, SamplerState, StepOutput

pytestmark = pytest.mark.optimized

VOCAB, PADDED, DRAWS = 50, 64, 4000
LOGITS = np.random.default_rng(0).normal(0, 1.5, PADDED).astype(np.float32)
LOGITS[VOCAB:] = 100  # Padding, which must never win.


def run(options, logits=LOGITS):
    rows = sampling.pack_rows(
        [Row(0, i, -1, -1, o.pack()) for i, o in enumerate(options)], len(options)
    )
    state = SamplerState(
        np.zeros(1, np.int32), np.zeros((1, PADDED), np.int32), np.zeros((1, PADDED), "f")
    )
    masks = np.zeros((len(rows), PADDED // 32), np.uint32)
    sample = jax.jit(sampling.sample, static_argnums=4)
    return StepOutput.unpack(sample(np.tile(logits, (len(rows), 1)), rows, masks, state, VOCAB)[0])


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": 1.5},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.0, "top_k": 500},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.7, "min_p": 0.05},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(given):
    scores = torch.tensor(LOGITS[None, :VOCAB])
    for warper in (
        transformers.TemperatureLogitsWarper(given["temperature"]),
        transformers.TopKLogitsWarper(given.get("top_k", VOCAB)),
        transformers.TopPLogitsWarper(given.get("top_p", 1.0)),
        transformers.MinPLogitsWarper(given.get("min_p", 0.0)),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy() * DRAWS
    counts = np.bincount(run([Options(**given)] * DRAWS).tokens, minlength=VOCAB)
    assert len(counts) == VOCAB and not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_rows_with_different_options_do_not_affect_each_other():
    mine = Options(seed_low=7, temperature=1.0)
    others = [
        Options(),
        Options(temperature=3.0, top_k=2),
        Options(temperature=1.0, top_p=0.1),
    ] * 10
    alone = run([mine] * 60).tokens
    mixed = run([each for other in others for each in (mine, other)]).tokens
    assert (alone[::2] == mixed[::2]).all() and len(set(alone)) > 5
    assert (mixed[1::6] == LOGITS[:VOCAB].argmax()).all()


def test_logprobs_are_the_models_own():
    out = run([Options(temperature=5.0, logprobs=True)])
    expected = torch.tensor(LOGITS[:VOCAB]).log_softmax(-1)
    assert out.logprobs[0] == pytest.approx(expected[out.tokens[0]].item(), abs=1e-5)
    assert out.top_tokens[0].tolist() == expected.topk(sampling.TOP_CANDIDATES).indices.tolist()


def test_nan_logits_give_no_token():
    tokens = run([Options(), Options(temperature=1.0)], LOGITS * np.nan).tokens
    assert tokens.tolist() == [sampling.NO_TOKEN] * 2
