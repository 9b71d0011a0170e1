"""Chooses tokens on the device. Every option is data, so any mix of requests is one program.

A stage that no row asks for is skipped, by a conditional or by a loop of no iterations. On TPU a
pass over the logits is several times faster from VMEM, and XLA keeps an array there through a
conditional or a loop only if nothing reads it afterwards. So each stage here is the last to read
its large inputs.

`benchmarks/tpu/step_cycles.py` finds the stages by their named scopes.
"""

import math
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jetllama.engine.sampling.noise import gumbel
from jetllama.engine.sampling.truncation import (
    draw_from_nucleus,
    nucleus_threshold,
    top_k_threshold,
)
from jetllama.engine.sampling.vocab_shard import VocabShard
from jetllama.step import (
    HEADER_WORDS,
    NO_SLOT,
    NO_TARGET,
    OPTIONS_DTYPE,
    PROCESSED_LOGPROBS,
    TOP_CANDIDATES,
    SamplingOptions,
)

MASK_WORD_BITS = 32  # A mask has a bit for each token, in words of this many.
# A slot's count of a token holds two facts, so that one array as large as the logits will do.
IN_PROMPT = 1  # The lowest bit says whether the prompt has the token.
ONE_USE = 2  # The bits above it count the token's uses in the answer.
_PENALTY_BLOCK_ROWS = 8  # With 32, the TPU compiler fetches all counts and bias in every step.

OptionColumns = Any  # A `SamplingOptions` whose every field is an array, [rows, 1].


class SamplerState(struct.PyTreeNode):
    """Per-slot state. Counts and bias are kept up to date only for an `adjusted` request."""

    last: jax.Array  # [slots]: the newest token, which the next step reads without the host.
    counts: jax.Array  # [slots, V]: made of IN_PROMPT and ONE_USE.
    bias: jax.Array  # [slots, V]


def _unpack_options(rows: jax.Array) -> OptionColumns:
    """Reads `OPTIONS_DTYPE` from packed rows, each run of fields of one type at a time."""
    columns: list[Any] = []
    for dtype, names in groupby(SamplingOptions._fields, key=OPTIONS_DTYPE.__getitem__):
        start = HEADER_WORDS + len(columns)
        count = len(list(names))
        words = rows[:, start : start + count]
        columns += jnp.split(words.view(dtype) if dtype == np.float32 else words, count, axis=1)
    return SamplingOptions(*columns)


def _hide_padding(shard: VocabShard, logits: jax.Array, vocab: int) -> jax.Array:
    return jnp.where(shard.ids < vocab, logits, -jnp.inf)


def _mask(
    shard: VocabShard, logits: jax.Array, vocab: int, options: OptionColumns, masks: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns (scores, logits). Scores are -inf for padding and for tokens that a mask forbids.

    Later stages overwrite the scores. The logits are valid only if some row wants logprobs.
    """

    def unpack() -> jax.Array:
        first = shard.start // MASK_WORD_BITS
        words = lax.dynamic_slice_in_dim(masks, first, shard.size // MASK_WORD_BITS, axis=1)
        bits = words[..., None] >> jnp.arange(MASK_WORD_BITS, dtype=jnp.uint32) & 1
        return bits.reshape(logits.shape)

    def keep(allowed: jax.Array, scores: jax.Array) -> jax.Array:
        return jnp.where((allowed > 0) | (options.masked == 0), scores, -jnp.inf)

    def copy_if_needed() -> Any:
        scores = _hide_padding(shard, logits, vocab)

        @jax.named_scope("mask")
        def masked() -> jax.Array:
            # Bits unpack best with rows innermost. Keep that layout from spreading to the logits.
            return keep(with_layout_constraint(unpack(), Layout(major_to_minor=(0, 1))), scores)

        return lax.cond(
            (options.masked | options.logprobs).any(),
            lambda: (masked(), scores),
            lambda: (scores, lax.empty(scores.shape, scores.dtype)),
        )

    def copy_always() -> Any:
        """The CPU compiler copies what a conditional returns, so that copy hides the padding."""
        scores = lax.cond(
            options.masked.any(),
            lambda: keep(unpack(), _hide_padding(shard, logits, vocab)),
            lambda: _hide_padding(shard, logits, vocab),
        )
        return scores, logits

    scores, kept = lax.platform_dependent(tpu=copy_if_needed, default=copy_always)
    return scores, kept


def _penalise(
    logits: jax.Array, options: OptionColumns, counts: jax.Array, bias: jax.Array
) -> jax.Array:
    scores = logits + bias
    uses = counts >> IN_PROMPT.bit_length()
    penalised = jnp.where(
        scores > 0, scores / options.repetition_penalty, scores * options.repetition_penalty
    )
    scores = jnp.where(counts > 0, penalised, scores)
    scores -= options.frequency_penalty * uses + options.presence_penalty * (uses > 0)
    return jnp.where(options.adjusted > 0, scores, logits)


@jax.named_scope("adjust")
def _apply_penalties(
    scores: jax.Array, options: OptionColumns, slots: jax.Array, state: SamplerState
) -> jax.Array:
    """Applies bias and penalties in place, in blocks of rows, up to the last `adjusted` row.

    Counts and bias are each as large as the logits, and a step that has no use for them reads none.
    """
    block_rows = math.gcd(len(scores), _PENALTY_BLOCK_ROWS)
    blocks = jnp.where(
        options.adjusted[:, 0] > 0, jnp.arange(len(scores)) // block_rows + 1, 0
    ).max()

    def adjust_block(block: jax.Array, scores: jax.Array) -> jax.Array:
        start = block * block_rows

        def cut(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, start, block_rows, allow_negative_indices=False)

        # Always true. Without it XLA reads a lone block's counts ahead of the loop, used or not.
        own_slots = jnp.where(block < blocks, cut(slots), 0)
        counts = state.counts[own_slots]
        bias = state.bias[own_slots]
        part = _penalise(cut(scores), jax.tree.map(cut, options), counts, bias)
        return lax.dynamic_update_slice(scores, part, (start, 0), allow_negative_indices=False)

    adjusted: jax.Array = lax.fori_loop(0, blocks, adjust_block, scores)
    return adjusted


@jax.named_scope("draw")
def _draw(
    shard: VocabShard,
    scores: jax.Array,
    best: jax.Array,
    options: OptionColumns,
    positions: jax.Array,
) -> jax.Array:
    """Draws each row's token at its temperature, as the best of the scores with Gumbel noise."""

    def scaled() -> jax.Array:
        """Computed where it is used, so that a step with no truncation does not store it."""
        return (scores - best[:, None]) / jnp.where(options.temperature > 0, options.temperature, 1)

    noisy = scaled() + gumbel(options.seed_high, options.seed_low, positions[:, None], shard.ids)
    noisy = jnp.where(jnp.exp(scaled()) >= options.min_p, noisy, -jnp.inf)

    @jax.named_scope("truncate")
    def truncate() -> jax.Array:
        weights = jnp.exp(scaled())
        threshold = top_k_threshold(shard, weights, options.top_k[:, 0])
        return draw_from_nucleus(shard, weights, noisy, threshold, options.top_p[:, 0])

    truncates = (options.top_k > 0) | (options.top_p < 1)
    tokens: jax.Array = lax.cond(truncates.any(), truncate, lambda: shard.argmax(noisy)[1])
    return tokens


def _choose(
    shard: VocabShard, scores: jax.Array, options: OptionColumns, positions: jax.Array
) -> jax.Array:
    best, likeliest = shard.argmax(scores)
    sampled = options.temperature[:, 0] > 0
    drawn = lax.cond(
        sampled.any(), lambda: _draw(shard, scores, best, options, positions), lambda: likeliest
    )
    return jnp.where(sampled, drawn, likeliest)


def _as_drawn(
    shard: VocabShard, scores: jax.Array, options: OptionColumns, tokens: jax.Array
) -> jax.Array:
    """The scores at their temperature, with -inf for the tokens that could not have been drawn."""
    is_sampled = options.temperature > 0
    scaled = (scores - shard.argmax(scores)[0][:, None]) / jnp.where(
        is_sampled, options.temperature, 1
    )
    weights = jnp.exp(scaled)
    threshold = top_k_threshold(shard, weights, options.top_k[:, 0])
    threshold = nucleus_threshold(shard, weights, threshold, options.top_p[:, 0])
    is_kept = ~is_sampled | (weights >= jnp.maximum(threshold[:, None], options.min_p))
    # At the very edge, rounding could leave out the token that was drawn.
    return jnp.where(is_kept | (shard.ids == tokens[:, None]), scaled, -jnp.inf)


@jax.named_scope("logprobs")
def _logprob_columns(shard: VocabShard, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """The columns of a packed StepOutput after the token: top tokens and logprobs."""
    (peaks,) = shard.exchange(logits.max(1, keepdims=True))
    shifted = logits - peaks.max(0)
    logprobs = shifted - jnp.log(shard.sum(jnp.exp(shifted).sum(1, keepdims=True)))
    chosen = shard.sum(jnp.where(shard.ids == tokens[:, None], logprobs, 0).sum(1))
    top_logprobs, top_tokens = shard.top(logprobs, TOP_CANDIDATES)
    return jnp.column_stack([top_tokens, chosen.view(jnp.int32), top_logprobs.view(jnp.int32)])


def _update_state(
    shard: VocabShard,
    state: SamplerState,
    tokens: jax.Array,
    options: OptionColumns,
    slots: jax.Array,
) -> SamplerState:
    """Writes each token to its row's slot. Indices out of range are dropped."""
    slots = jnp.where(slots > NO_SLOT, slots, len(state.last))
    known = jnp.maximum(tokens, 0)

    @jax.named_scope("count")
    def count(counts: jax.Array) -> jax.Array:
        uses = counts.at[slots, known - shard.start]
        return uses.add(ONE_USE, mode="drop", wrap_negative_indices=False)

    return state.replace(
        last=state.last.at[slots].set(tokens, mode="drop"),
        counts=lax.cond(options.adjusted.any(), count, lambda same: same, state.counts),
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
    _, positions, slots, targets = rows[:, :HEADER_WORDS].T
    options = _unpack_options(rows)
    scores, logits = _mask(shard, logits, vocab, options, masks)
    scores = _apply_penalties(scores, options, slots, state)
    tokens = jnp.where(targets > NO_TARGET, targets, _choose(shard, scores, options, positions))

    def logprobs() -> jax.Array:
        raw = _hide_padding(shard, logits, vocab)
        is_processed = options.logprobs == PROCESSED_LOGPROBS

        def processed() -> jax.Array:
            """Makes the scores again, since keeping them would slow every step."""
            again = _apply_penalties(
                _mask(shard, raw, vocab, options, masks)[0], options, slots, state
            )
            return jnp.where(is_processed, _as_drawn(shard, again, options, tokens), raw)

        return _logprob_columns(shard, lax.cond(is_processed.any(), processed, lambda: raw), tokens)

    logprob_columns = lax.cond(
        options.logprobs.any(),
        logprobs,
        lambda: jnp.zeros((len(rows), 2 * TOP_CANDIDATES + 1), jnp.int32),
    )
    packed = jnp.column_stack([tokens, logprob_columns])
    return packed, _update_state(shard, state, tokens, options, slots)


def sample_natively(
    logits: jax.Array, rows: jax.Array, masks: jax.Array, state: SamplerState, vocab: int
) -> tuple[jax.Array, SamplerState]:
    """As `sample`, in one of the CPU's kernels. The vocabulary must be whole on one device."""
    packed = jax.ShapeDtypeStruct((len(rows), 2 * (1 + TOP_CANDIDATES)), jnp.int32)
    call = jax.ffi.ffi_call(
        "jetllama_sample", (packed, state.last, state.counts), input_output_aliases={4: 1, 5: 2}
    )
    inputs = (logits, rows, masks, state.bias, state.last, state.counts)
    output, last, counts = call(*inputs, vocab=np.int64(vocab))
    return output, state.replace(last=last, counts=counts)
