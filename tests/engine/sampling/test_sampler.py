from functools import cache, partial

import jax
import numpy as np
import pytest
import torch
import transformers
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jetllama.engine.sampling import noise, sampler
from jetllama.engine.sampling.sampler import SamplerState
from jetllama.engine.sampling.truncation import kth_largest
from jetllama.engine.sampling.vocab_shard import VocabShard, top_without_sorting
from jetllama.step import NO_TOKEN, TOP_CANDIDATES, Row, SamplingOptions, StepOutput, pack_rows

pytestmark = pytest.mark.optimized

VOCAB, PADDED, DRAWS = 50, 64, 4000
LOGITS = np.random.default_rng(0).normal(0, 1.5, PADDED).astype(np.float32)
LOGITS[VOCAB:] = 100  # Padding, which must never win.


def run(options, logits=LOGITS):
    """Samples a row for each of `options`, padded to one size so that it is compiled once."""
    rows = pack_rows([Row(0, i, options=o.pack()) for i, o in enumerate(options)], DRAWS)
    state = SamplerState(
        np.zeros(1, np.int32), np.zeros((1, PADDED), np.int32), np.zeros((1, PADDED), "f")
    )
    masks = np.zeros((len(rows), PADDED // 32), np.uint32)
    sample = jax.jit(sampler.sample, static_argnums=4)
    packed, _ = sample(np.tile(logits, (len(rows), 1)), rows, masks, state, VOCAB)
    return StepOutput.unpack(np.asarray(packed)[: len(options)])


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
    counts = np.bincount(run([SamplingOptions(**given)] * DRAWS).tokens, minlength=VOCAB)
    assert len(counts) == VOCAB and not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_rows_with_different_options_do_not_affect_each_other():
    mine = SamplingOptions(seed_low=7, temperature=1.0)
    others = [
        SamplingOptions(),
        SamplingOptions(temperature=3.0, top_k=2),
        SamplingOptions(temperature=1.0, top_p=0.1),
    ] * 10
    alone = run([mine] * 60).tokens
    mixed = run([each for other in others for each in (mine, other)]).tokens
    assert (alone[::2] == mixed[::2]).all() and len(set(alone)) > 5
    assert (mixed[1::6] == LOGITS[:VOCAB].argmax()).all()


def test_logprobs_are_the_models_own():
    out = run([SamplingOptions(temperature=5.0, logprobs=True)])
    expected = torch.tensor(LOGITS[:VOCAB]).log_softmax(-1)
    assert out.logprobs[0] == pytest.approx(expected[out.tokens[0]].item(), abs=1e-5)
    assert out.top_tokens[0].tolist() == expected.topk(TOP_CANDIDATES).indices.tolist()


def test_nan_logits_give_no_token():
    tokens = run([SamplingOptions(), SamplingOptions(temperature=1.0)], LOGITS * np.nan).tokens
    assert tokens.tolist() == [NO_TOKEN] * 2


# What follows compares single tokens with a sort's, on a vocabulary that can be split eight ways.
WIDE_VOCAB, WIDE_PADDED, ROWS = 990, 1024, 48


def as_on_tpu(*operands, default, tpu=None, cpu=None):
    return (tpu or default)(*operands)


@cache
def compiled_sampler(devices, path):
    split = P(None, "model")
    specs = SamplerState(P(), split, split)
    function = jax.shard_map(
        partial(sampler.sample, vocab=WIDE_VOCAB, axis="model"),
        mesh=Mesh(jax.devices()[:devices], ("model",)),
        in_specs=(split, P(), P(), specs),
        out_specs=(P(), specs),
        check_vma=False,
    )
    rows = pack_rows([], ROWS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if path == "tpu":
            monkeypatch.setattr(lax, "platform_dependent", as_on_tpu)
        return jax.jit(function).lower(tied_logits(0), rows, no_masks(), blank_state()).compile()


def no_masks():
    return np.zeros((ROWS, WIDE_PADDED // 32), np.uint32)


def blank_state():
    shape = (ROWS, WIDE_PADDED)
    return SamplerState(np.zeros(ROWS, np.int32), np.zeros(shape, np.int32), np.zeros(shape, "f"))


def tied_logits(seed):
    """Rows from flat to peaked, whose values are so coarse that most have equals."""
    random = np.random.default_rng(seed)
    spread = random.choice([0, 0.3, 1, 4, 30], (ROWS, 1))
    grain = random.choice([1 / 2, 1 / 64, 1 / 1024], (ROWS, 1))
    logits = np.round(random.normal(0, spread, (ROWS, WIDE_PADDED)) / grain) * grain + 0.0
    logits[:, WIDE_VOCAB:] = 1000
    return logits.astype(np.float32)


@pytest.fixture(params=[(1, "cpu"), (8, "cpu"), (1, "tpu"), (8, "tpu")], ids=str)
def sample_wide(request):
    """A sampler on 1 or 8 devices, with the CPU's code path or the TPU's."""

    def sample(logits, options, masks=None, state=None, slots=(-1,) * ROWS):
        rows = [Row(0, i, slots[i], options=o.pack()) for i, o in enumerate(options)]
        packed, state = compiled_sampler(*request.param)(
            logits,
            pack_rows(rows, ROWS),
            no_masks() if masks is None else masks,
            blank_state() if state is None else state,
        )
        return StepOutput.unpack(packed), state

    return sample


@jax.jit
def gumbel_at(words, position):
    key = jax.random.fold_in(jax.random.wrap_key_data(words), position)
    return jax.random.gumbel(key, (WIDE_VOCAB,))


def jax_noise(o, position):
    return np.asarray(gumbel_at(np.array([o.seed_high, o.seed_low], np.uint32), position))


def token_by_sorting(logits, o, position):
    logits = logits[:WIDE_VOCAB].astype(np.float64)
    if o.temperature == 0:
        return logits.argmax()
    scaled = (logits - logits.max()) / o.temperature
    weights = np.exp(scaled)
    ranked = np.sort(weights)[::-1]
    if 0 < o.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[o.top_k - 1]]
    mass = ranked.cumsum()
    floor = ranked[np.searchsorted(mass, np.float32(o.top_p) * mass[-1])]
    kept = weights >= max(floor, o.min_p)
    return np.where(kept, scaled + jax_noise(o, position), -np.inf).argmax()


def test_the_noise_is_jaxs():
    o = SamplingOptions(seed_low=2**32 - 3, seed_high=123456789)
    words = np.array([[o.seed_high], [o.seed_low], [77]], np.uint32)
    ours = jax.jit(noise.gumbel)(*words, np.arange(WIDE_VOCAB, dtype=np.int32))
    np.testing.assert_array_equal(ours, jax_noise(o, 77))


@pytest.mark.parametrize(
    ("ks", "ps"),
    [
        ([0], [1]),
        ([0, 1, 2, 7, 50, 600, WIDE_VOCAB, 2**31 - 1], [1]),
        ([0], [1e-9, 0.02, 0.3, 0.9, 1]),
        ([0, 1, 2, 7, 50, 600, 5000], [1e-9, 0.02, 0.3, 0.9, 1]),
    ],
    ids=["neither", "top_k", "top_p", "both"],
)
def test_each_token_is_the_one_that_a_sort_gives(sample_wide, ks, ps):
    for seed in range(4):
        random, logits = np.random.default_rng(seed), tied_logits(seed)
        options = [
            SamplingOptions(
                seed_low=random.integers(2**32),
                seed_high=random.integers(2**32),
                temperature=random.choice([0, 0.5, 1, 1, 4]),
                top_k=random.choice(ks),
                top_p=random.choice(ps),
                min_p=random.choice([0, 0, 0.1]),
            )
            for _ in range(ROWS)
        ]
        expected = [token_by_sorting(logits[i], o, i) for i, o in enumerate(options)]
        assert sample_wide(logits, options)[0].tokens.tolist() == expected


@pytest.mark.parametrize("digit_bits", [1, 2])
def test_the_kth_largest_weight_is_exact_to_the_last_bit(digit_bits):
    random, one = np.random.default_rng(0), np.float32(1).view(np.int32)
    spans = random.choice([5, 1000, 2**23, 100 * 2**23], (ROWS, 1))
    weights = (one - random.integers(0, spans, (ROWS, 200))).astype(np.int32).view(np.float32)
    k = np.array([0, 1, 200, 201, *random.integers(1, 200, ROWS - 4)], np.int32)
    found = jax.jit(partial(kth_largest, VocabShard(200), digit_bits=digit_bits))(weights, k)
    expected = [np.sort(row)[-n] if 0 < n <= 200 else 0 for row, n in zip(weights, k, strict=True)]
    assert found.tolist() == expected


def test_a_row_without_numbers_ends_and_leaves_the_others_alone(sample_wide):
    logits = tied_logits(0)
    logits[0], logits[1], logits[2, 500], logits[3, 500] = np.nan, -np.inf, np.inf, np.nan
    o = SamplingOptions(temperature=1.0, top_k=40, top_p=0.3, logprobs=True)
    out, _ = sample_wide(logits, [o] * ROWS)
    logits[3, 500] = -np.inf  # Whether a maximum skips one NaN depends on the compiler.
    expected = [token_by_sorting(logits[i], o, i) for i in range(3, ROWS)]
    assert out.tokens[:3].tolist() == [NO_TOKEN] * 3
    assert out.tokens[3] in (NO_TOKEN, expected[0])
    assert out.tokens[4:].tolist() == expected[1:]
    assert out.top_tokens.min() >= 0 and out.top_tokens.max() < WIDE_PADDED


def test_top_logprobs_put_the_first_of_equals_first(sample_wide):
    logits = tied_logits(1)
    out, _ = sample_wide(logits, [SamplingOptions(temperature=2.0, logprobs=True)] * ROWS)
    expected = torch.tensor(logits[:, :WIDE_VOCAB]).double().log_softmax(-1).numpy()
    order = np.argsort(-expected, axis=1, kind="stable")[:, :TOP_CANDIDATES]
    np.testing.assert_array_equal(out.top_tokens, order)
    assert out.top_logprobs == pytest.approx(np.take_along_axis(expected, order, 1), abs=1e-5)
    assert out.logprobs == pytest.approx(expected[np.arange(ROWS), out.tokens], abs=1e-5)


@pytest.mark.parametrize("size", [32, 4096, 4100, 16128])
def test_the_top_without_sorting_is_that_of_lax(size):
    random = np.random.default_rng(size)
    scores = np.round(random.normal(0, [[0], [0.3], [1], [9], [9], [9], [1e6], [1]], (8, size)))
    scores[3, 5:] = -np.inf
    scores[4].sort()  # All of the best are in one chunk.
    scores[5, ::128] = 100  # Every chunk has one of the best.
    scores[7, 3] = np.nan
    scores = scores.astype(np.float32)
    found = jax.jit(top_without_sorting, static_argnums=1)(scores, 32)
    for ours, theirs in zip(found, lax.top_k(scores, 32), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_masks_and_penalties_change_the_choice_and_not_the_logprobs(sample_wide):
    random, logits = np.random.default_rng(2), tied_logits(2)
    adjusted = (random.random(ROWS) < 0.5) & (np.arange(ROWS) < ROWS - 11)
    masked = random.random(ROWS) < 0.5
    allowed = random.random(logits.shape) < 0.1
    slots = random.permutation(ROWS)
    state = blank_state().replace(
        counts=random.integers(0, 6, logits.shape, np.int32),
        bias=random.integers(-3, 4, logits.shape).astype(np.float32),
    )
    o = SamplingOptions(
        logprobs=True, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25
    )
    options = [o._replace(adjusted=int(adjusted[i]), masked=int(masked[i])) for i in range(ROWS)]
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.uint32)
    out, after = sample_wide(logits, options, masks, state, slots)

    counts, scores = state.counts[slots], logits + state.bias[slots]
    scores = np.where(counts > 0, np.where(scores > 0, scores / 2, scores * 2), scores)
    scores -= 0.25 * (counts // 2) + 0.5 * (counts >= 2)
    scores = np.where(adjusted[:, None], scores, logits)
    scores = np.where(allowed | ~masked[:, None], scores, -np.inf)
    np.testing.assert_array_equal(out.tokens, scores[:, :WIDE_VOCAB].argmax(1))
    logprobs = torch.tensor(logits[:, :WIDE_VOCAB]).double().log_softmax(-1).numpy()
    assert out.logprobs == pytest.approx(logprobs[np.arange(ROWS), out.tokens], abs=1e-5)

    counts[np.arange(ROWS), out.tokens] += 2
    np.testing.assert_array_equal(np.asarray(after.counts)[slots[adjusted]], counts[adjusted])
    np.testing.assert_array_equal(np.asarray(after.last)[slots], out.tokens)
