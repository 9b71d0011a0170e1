"""Chooses tokens on the device. Every option is data, so any mix of requests is one program."""

import struct as binary
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jetllama.arrays import Array

TOP_CANDIDATES = 32
NO_TOKEN = -1  # Chosen when no score is a number.
SAMPLING_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
}
_GREEDY_BELOW = 1e-5


class Options(NamedTuple):
    """A request's options: six integers, then six floats. As a batch, each field is a column."""

    seed_low: int = 0
    seed_high: int = 0
    top_k: int = 0  # 0 keeps all.
    logprobs: int = 0
    adjusted: int = 0  # Whether the slot's counts and bias apply.
    masked: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @classmethod
    def sampling(cls, temperature: float, top_k: int, top_p: float) -> "Options":
        if temperature < _GREEDY_BELOW:
            return cls()
        return cls(temperature=temperature, top_k=max(top_k, 0), top_p=max(top_p, 1e-9))

    def pack(self) -> bytes:
        return binary.pack("=2I4i6f", *self)


class Row(NamedTuple):
    """One token to choose."""

    hidden: int  # Its row of the step's hidden states; -1 is padding.
    position: int  # With the seed, this fixes the noise, whatever else is in the batch.
    slot: int  # Where the choice is remembered; -1 is nowhere.
    target: int  # Unless -1, the token is given, and only its logprob is wanted.
    options: bytes


_PLACE = binary.Struct("=4i")
_PADDING = Row(-1, 0, -1, -1, Options().pack())
ROW_WORDS = 4 + len(Options._fields)


def pack_rows(rows: Sequence[Row], size: int) -> Array:
    pack, padded = _PLACE.pack, [*rows, *[_PADDING] * (size - len(rows))]
    data = b"".join([pack(a, b, c, d) + options for a, b, c, d, options in padded])
    return np.frombuffer(data, np.int32).reshape(size, ROW_WORDS)


class SamplerState(struct.PyTreeNode):
    last: Array  # [slots]: the newest token, which the next step reads without the host.
    counts: Array  # [slots, V]: twice the uses in the answer, plus one if it is in the prompt.
    bias: Array  # [slots, V]


class StepOutput(NamedTuple):
    """Logprobs are the model's own, before penalties, masks and temperature."""

    tokens: Array  # [rows]
    logprobs: Array  # [rows]
    top_tokens: Array  # [rows, TOP_CANDIDATES], best first
    top_logprobs: Array

    @classmethod
    def unpack(cls, packed: Array) -> "StepOutput":
        tokens, logprobs = np.split(np.asarray(packed), 2, axis=1)
        logprobs = logprobs.view(np.float32)
        return cls(tokens[:, 0], logprobs[:, 0], tokens[:, 1:], logprobs[:, 1:])


def _argmax(scores: jax.Array) -> jax.Array:
    """As two plain reductions, which vectorize on CPU and shard on TPU."""
    size, best = scores.shape[1], scores.max(1, keepdims=True)
    first = jnp.where((scores == best) & (best > -jnp.inf), jnp.arange(size), size).min(1)
    return jnp.where(first < size, first, NO_TOKEN)


def _cutoff(weights: jax.Array, shares: jax.Array, needed: jax.Array) -> jax.Array:
    """The largest c at which the shares of the weights >= c still add up to `needed`.

    Floats in [0, 1] order as their bits do, so this settles one bit at a time and never sorts.
    """

    def settle(step: jax.Array, bits: jax.Array) -> jax.Array:
        trial = bits | (1 << (29 - step))
        kept = jnp.where(weights >= trial.view(jnp.float32), shares, 0).sum(1, keepdims=True)
        return jnp.where(kept >= needed, trial, bits)

    bits: jax.Array = lax.fori_loop(0, 30, settle, jnp.zeros(needed.shape, jnp.int32))
    return bits.view(jnp.float32)


def _draw(scores: jax.Array, o: Any, positions: jax.Array) -> jax.Array:
    scaled = (scores - scores.max(1, keepdims=True)) / jnp.where(
        o.temperature > 0, o.temperature, 1
    )
    weights = jnp.exp(scaled)

    def top_k(floor: jax.Array) -> jax.Array:
        cutoff = _cutoff(weights, jnp.ones(()), o.top_k)
        return jnp.where(o.top_k > 0, jnp.maximum(floor, cutoff), floor)

    def top_p(floor: jax.Array) -> jax.Array:
        shares = jnp.where(weights >= floor, weights, 0)
        cutoff = _cutoff(weights, shares, o.top_p * shares.sum(1, keepdims=True))
        return jnp.where(o.top_p < 1, jnp.maximum(floor, cutoff), floor)

    def noise(seed: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(seed.view(jnp.uint32), impl="threefry2x32")
        return jax.random.gumbel(jax.random.fold_in(key, position), scores.shape[1:])

    floor = lax.cond((o.top_k > 0).any(), top_k, lambda same: same, jnp.zeros_like(o.min_p))
    floor = lax.cond((o.top_p < 1).any(), top_p, lambda same: same, floor)
    gumbel = jax.vmap(noise)(jnp.concatenate([o.seed_high, o.seed_low], axis=1), positions)
    noisy = jnp.where(weights >= jnp.maximum(floor, o.min_p), scaled + gumbel, -jnp.inf)
    return _argmax(jnp.where(o.temperature > 0, noisy, scores))


def _adjust(logits: jax.Array, o: Any, counts: jax.Array, bias: jax.Array) -> jax.Array:
    scores, uses = logits + bias, counts >> 1
    penalised = jnp.where(scores > 0, scores / o.repetition_penalty, scores * o.repetition_penalty)
    scores = jnp.where(counts > 0, penalised, scores)
    scores -= o.frequency_penalty * uses + o.presence_penalty * (uses > 0)
    return jnp.where(o.adjusted > 0, scores, logits)


def sample(
    logits: jax.Array, rows: jax.Array, masks: jax.Array, state: SamplerState, vocab: int
) -> tuple[jax.Array, SamplerState]:
    """`masks` is uint32 [rows, V / 32], a bit for each allowed token. Returns a packed StepOutput."""
    _, positions, slots, targets = rows[:, :4].T
    columns: Any = jnp.split(rows[:, 4:10], 6, 1) + jnp.split(rows[:, 10:].view(jnp.float32), 6, 1)
    o: Any = Options(*columns)
    ids = jnp.arange(logits.shape[1])
    logits = jnp.where(ids < vocab, logits, -jnp.inf)

    def choose(scores: jax.Array) -> Any:
        sampled = (o.temperature > 0).any()
        return lax.cond(sampled, lambda: _draw(scores, o, positions), lambda: _argmax(scores))

    def constrain() -> jax.Array:
        allowed = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(logits.shape)
        scores = _adjust(logits, o, state.counts[slots], state.bias[slots])
        return jnp.where((allowed > 0) | (o.masked == 0), scores, -jnp.inf)

    tokens = choose(lax.cond((o.adjusted | o.masked).any(), constrain, lambda: logits))
    tokens = jnp.where(targets >= 0, targets, tokens)

    def report() -> tuple[jax.Array, jax.Array]:
        logprobs = jax.nn.log_softmax(logits)
        top_logprobs, top_tokens = lax.top_k(logprobs, TOP_CANDIDATES)
        chosen = jnp.where(ids == tokens[:, None], logprobs, 0).sum(1, keepdims=True)
        return top_tokens, jnp.concatenate([chosen, top_logprobs], axis=1)

    blank = (
        jnp.zeros((len(rows), TOP_CANDIDATES), jnp.int32),
        jnp.zeros((len(rows), TOP_CANDIDATES + 1)),
    )
    top_tokens, logprobs = lax.cond(o.logprobs.any(), report, lambda: blank)

    slots, known = jnp.where(slots >= 0, slots, len(state.last)), jnp.maximum(tokens, 0)
    state = state.replace(
        last=state.last.at[slots].set(known, mode="drop"),
        counts=state.counts.at[slots, known].add(2, mode="drop"),
    )
    return jnp.concatenate([tokens[:, None], top_tokens, logprobs.view(jnp.int32)], axis=1), state
