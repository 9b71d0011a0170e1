"""Chooses tokens on the device. Every option is data, so any mix of requests is one program.

A stage that no row asks for is skipped, by a conditional or by a loop of no trips. On TPU a pass over
the logits is several times faster from VMEM, and XLA keeps an array there through a conditional or a
loop only if nothing reads it afterwards. So each stage here is the last to read its large inputs.
`benchmarks/tpu_cycles.py` finds the stages by their named scopes.
"""

import math
import struct as binary
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jetllama.arrays import Array
from jetllama.engine.noise import gumbel
from jetllama.engine.truncation import draw_from_nucleus, top_k_floor
from jetllama.engine.vocab_shard import NO_TOKEN as NO_TOKEN
from jetllama.engine.vocab_shard import VocabShard

TOP_CANDIDATES = 32
SAMPLING_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, -1, 2**31 - 1),
    "top_p": (Real, 0, 1),
}
_GREEDY_BELOW = 1e-5
_ADJUSTED_AT_ONCE = 8  # Rows. With 32, the TPU compiler fetches all counts and bias in every step.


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
    """A slot's counts and bias are kept up only while its request is `adjusted`."""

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


def _hide_padding(shard: VocabShard, logits: jax.Array, vocab: int) -> jax.Array:
    return jnp.where(shard.ids < vocab, logits, -jnp.inf)


def _mask(
    shard: VocabShard, logits: jax.Array, vocab: int, o: Any, masks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns scores, with -inf for padding and what a `masked` row does not allow, and the logits.

    Later stages overwrite the scores. The logits are valid only if some row wants logprobs.
    """

    def unpack() -> jax.Array:
        words = lax.dynamic_slice_in_dim(masks, shard.start // 32, shard.size // 32, axis=1)
        return (words[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(logits.shape)

    def keep(allowed: jax.Array, scores: jax.Array) -> jax.Array:
        return jnp.where((allowed > 0) | (o.masked == 0), scores, -jnp.inf)

    def copy_if_needed() -> Any:
        scores = _hide_padding(shard, logits, vocab)

        @jax.named_scope("mask")
        def masked() -> jax.Array:
            # Bits unpack best with the rows innermost. XLA would turn every step's logits so too.
            return keep(with_layout_constraint(unpack(), Layout(major_to_minor=(0, 1))), scores)

        return lax.cond(
            (o.masked | o.logprobs).any(),
            lambda: (masked(), scores),
            lambda: (scores, lax.empty(scores.shape, scores.dtype)),
        )

    def copy_always() -> Any:
        """The CPU compiler copies what a conditional returns, so that copy hides the padding."""
        scores = lax.cond(
            o.masked.any(),
            lambda: keep(unpack(), _hide_padding(shard, logits, vocab)),
            lambda: _hide_padding(shard, logits, vocab),
        )
        return scores, logits

    scores, kept = lax.platform_dependent(tpu=copy_if_needed, default=copy_always)
    return scores, kept


def _penalise(logits: jax.Array, o: Any, counts: jax.Array, bias: jax.Array) -> jax.Array:
    scores, uses = logits + bias, counts >> 1
    penalised = jnp.where(scores > 0, scores / o.repetition_penalty, scores * o.repetition_penalty)
    scores = jnp.where(counts > 0, penalised, scores)
    scores -= o.frequency_penalty * uses + o.presence_penalty * (uses > 0)
    return jnp.where(o.adjusted > 0, scores, logits)


@jax.named_scope("adjust")
def _adjust(scores: jax.Array, o: Any, slots: jax.Array, state: SamplerState) -> jax.Array:
    """Applies bias and penalties in place, a block of rows at a time, up to the last that has any.

    Counts and bias are each as large as the logits, and a step that has no use for them reads none.
    """
    height = math.gcd(len(scores), _ADJUSTED_AT_ONCE)
    blocks = jnp.where(o.adjusted[:, 0] > 0, jnp.arange(len(scores)) // height + 1, 0).max()

    def adjust_block(block: jax.Array, scores: jax.Array) -> jax.Array:
        start = block * height

        def cut(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, start, height, allow_negative_indices=False)

        # Always true. Without it XLA reads a lone block's counts ahead of the loop, used or not.
        own_slots = jnp.where(block < blocks, cut(slots), 0)
        counts, bias = state.counts[own_slots], state.bias[own_slots]
        part = _penalise(cut(scores), jax.tree.map(cut, o), counts, bias)
        return lax.dynamic_update_slice(scores, part, (start, 0), allow_negative_indices=False)

    adjusted: jax.Array = lax.fori_loop(0, blocks, adjust_block, scores)
    return adjusted


@jax.named_scope("draw")
def _draw(
    shard: VocabShard, scores: jax.Array, best: jax.Array, o: Any, positions: jax.Array
) -> jax.Array:
    """Draws each row's token at its temperature, as the best of the scores with Gumbel noise."""

    def scaled() -> jax.Array:
        """Worked out where it is used, so that a step with no truncation does not store it."""
        return (scores - best[:, None]) / jnp.where(o.temperature > 0, o.temperature, 1)

    noisy = scaled() + gumbel(o.seed_high, o.seed_low, positions[:, None], shard.ids)
    noisy = jnp.where(jnp.exp(scaled()) >= o.min_p, noisy, -jnp.inf)

    @jax.named_scope("truncate")
    def truncate() -> jax.Array:
        weights = jnp.exp(scaled())
        floor = top_k_floor(shard, weights, o.top_k[:, 0])
        return draw_from_nucleus(shard, weights, noisy, floor, o.top_p[:, 0])

    truncates = (o.top_k > 0) | (o.top_p < 1)
    tokens: jax.Array = lax.cond(truncates.any(), truncate, lambda: shard.argmax(noisy)[1])
    return tokens


def _choose(shard: VocabShard, scores: jax.Array, o: Any, positions: jax.Array) -> jax.Array:
    best, likeliest = shard.argmax(scores)
    sampled = o.temperature[:, 0] > 0
    drawn = lax.cond(
        sampled.any(), lambda: _draw(shard, scores, best, o, positions), lambda: likeliest
    )
    return jnp.where(sampled, drawn, likeliest)


@jax.named_scope("logprobs")
def _report(shard: VocabShard, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """All of a packed StepOutput but its tokens."""
    (peaks,) = shard.exchange(logits.max(1, keepdims=True))
    shifted = logits - peaks.max(0)
    logprobs = shifted - jnp.log(shard.sum(jnp.exp(shifted).sum(1, keepdims=True)))
    chosen = shard.sum(jnp.where(shard.ids == tokens[:, None], logprobs, 0).sum(1))
    top_logprobs, top_tokens = shard.top(logprobs, TOP_CANDIDATES)
    return jnp.column_stack([top_tokens, chosen.view(jnp.int32), top_logprobs.view(jnp.int32)])


def _remember(
    shard: VocabShard, state: SamplerState, tokens: jax.Array, o: Any, slots: jax.Array
) -> SamplerState:
    """Writes each token to its row's slot. Indices out of range are dropped."""
    slots = jnp.where(slots >= 0, slots, len(state.last))
    known = jnp.maximum(tokens, 0)

    @jax.named_scope("count")
    def count(counts: jax.Array) -> jax.Array:
        uses = counts.at[slots, known - shard.start]
        return uses.add(2, mode="drop", wrap_negative_indices=False)

    return state.replace(
        last=state.last.at[slots].set(known, mode="drop"),
        counts=lax.cond(o.adjusted.any(), count, lambda same: same, state.counts),
    )


def sample(
    logits: jax.Array,
    rows: jax.Array,
    masks: jax.Array,
    state: SamplerState,
    vocab: int,
    axis: str | None = None,
) -> tuple[jax.Array, SamplerState]:
    """Chooses a token for each row. Returns a packed StepOutput, and the new state.

    `masks` is uint32 [rows, V / 32], a bit for each allowed token. In a `shard_map`, `axis` is the
    one over which the logits, the counts and the bias are split; the rest is whole on each device.
    """
    shard = VocabShard(logits.shape[1], axis)
    _, positions, slots, targets = rows[:, :4].T
    columns: Any = jnp.split(rows[:, 4:10], 6, 1) + jnp.split(rows[:, 10:].view(jnp.float32), 6, 1)
    o: Any = Options(*columns)
    scores, logits = _mask(shard, logits, vocab, o, masks)
    scores = _adjust(scores, o, slots, state)
    tokens = jnp.where(targets >= 0, targets, _choose(shard, scores, o, positions))
    report = lax.cond(
        o.logprobs.any(),
        lambda: _report(shard, _hide_padding(shard, logits, vocab), tokens),
        lambda: jnp.zeros((len(rows), 2 * TOP_CANDIDATES + 1), jnp.int32),
    )
    return jnp.column_stack([tokens, report]), _remember(shard, state, tokens, o, slots)
