"""Draws under top-k and top-p, exactly and without a sort.

A token's weight is its probability over that of the likeliest, so it lies in [0, 1]. Its noisy score
is the logarithm of that plus Gumbel noise, so the best noisy score of any set of tokens is a fair
draw from the set. Tokens of equal weight are kept or dropped together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jetllama.engine.sampling.vocab_shard import VocabShard, max_with_labels, token_or_none

_WEIGHT_BITS = 30  # The first two bits of a float in [0, 1] are zero.
# A digit of b bits takes 2 ** b - 1 counts. An accelerator makes them in one pass, and with two
# bits that takes as long as its all-reduce. The CPU makes a pass for each count.
_DIGIT_BITS = 2
_CPU_DIGIT_BITS = 1
TOP_K_PASSES = _WEIGHT_BITS // _DIGIT_BITS


def top_k_threshold(shard: VocabShard, weights: jax.Array, k: jax.Array) -> jax.Array:
    """Each row's k-th largest weight, or 0 if k is 0 or more than there are tokens."""
    threshold: jax.Array = lax.platform_dependent(
        cpu=lambda: kth_largest(shard, weights, k, _CPU_DIGIT_BITS),
        default=lambda: kth_largest(shard, weights, k, _DIGIT_BITS),
    )
    return threshold


@jax.named_scope("top_k")
def kth_largest(shard: VocabShard, weights: jax.Array, k: jax.Array, digit_bits: int) -> jax.Array:
    """Finds `top_k_threshold` a digit at a time, since floats in [0, 1] order as their bits do.

    Each pass counts the weights at or above every value that the next digit could give.
    """
    passes = _WEIGHT_BITS // digit_bits
    # The loop gets its own array: XLA would move one that is read afterwards out of VMEM.
    ranked = jnp.where(k[:, None] > 0, weights, 0)

    def find_digit(step: jax.Array, bits: jax.Array) -> jax.Array:
        shift = digit_bits * (passes - 1 - step)
        trials = [(bits | digit << shift).view(jnp.float32) for digit in range(1, 1 << digit_bits)]
        counts = [jnp.where(ranked >= trial[:, None], 1.0, 0.0).sum(1) for trial in trials]
        digit = (shard.sum(jnp.stack(counts)) >= k).sum(0)
        return bits | digit << shift

    iterations = jnp.where((k > 0).any(), passes, 0)
    bits: jax.Array = lax.fori_loop(0, iterations, find_digit, jnp.zeros_like(k))
    return jnp.where(k > 0, bits.view(jnp.float32), 0)


class _Winner(NamedTuple):
    """For each row, the token with the best noisy score of some set."""

    token: jax.Array
    weight: jax.Array  # If several tie for that score, the least of their weights.


@jax.named_scope("top_p")
def draw_from_nucleus(
    shard: VocabShard, weights: jax.Array, noisy: jax.Array, threshold: jax.Array, p: jax.Array
) -> jax.Array:
    """The token with the best noisy score in the nucleus of weights at or above `threshold`.

    A token is in the nucleus if the heavier ones hold less than p of the mass. So this takes the
    winner and tests it. If it fails, so would any lighter token, and the next to try is the winner
    among the heavier ones. That ends at the token that cutting to the nucleus first would give.

    Each winner is a fair draw from what is left, so whatever the logits, the number that fail is at
    most Poisson with mean ln(1 / p). Each is heavier than the last, so the loop ends on any input.
    """

    def mass_and_winner(kept: jax.Array) -> tuple[jax.Array, _Winner]:
        """The mass of the kept tokens, and their winner."""
        scores = jnp.where(kept, noisy, -jnp.inf)
        best, token, weight = max_with_labels(scores, shard.ids, weights, axis=1)
        mass = jnp.where(kept, weights, 0).sum(1)
        masses, *winners = shard.exchange(mass, best, token, weight)
        best, token, weight = max_with_labels(*winners, axis=0)
        return masses.sum(0), _Winner(token_or_none(token, best), weight)

    total, first = mass_and_winner(weights >= threshold[:, None])

    def test(state: tuple[_Winner, jax.Array]) -> tuple[_Winner, jax.Array]:
        winner, untested = state
        heavier_mass, heavier = mass_and_winner(weights > winner.weight[:, None])
        failed = untested & (heavier_mass >= p * total) & (heavier.weight > winner.weight)
        return jax.tree.map(lambda new, old: jnp.where(failed, new, old), heavier, winner), failed

    winner, _ = lax.while_loop(lambda state: state[1].any(), test, (first, p < 1))
    return winner.token


def nucleus_threshold(
    shard: VocabShard, weights: jax.Array, threshold: jax.Array, p: jax.Array
) -> jax.Array:
    """The least weight in the nucleus of `draw_from_nucleus`, found a bit at a time.

    Drawing has no need of it, but the logprobs of the distribution that is drawn from do.
    """

    def mass_from(least: jax.Array) -> jax.Array:
        return shard.sum(jnp.where(weights >= least[:, None], weights, 0).sum(1))

    needed = p * mass_from(threshold)

    def find_bit(step: jax.Array, bits: jax.Array) -> jax.Array:
        trial = bits | 1 << (_WEIGHT_BITS - 1 - step)
        return jnp.where(mass_from(trial.view(jnp.float32)) >= needed, trial, bits)

    iterations = jnp.where((p < 1).any(), _WEIGHT_BITS, 0)
    bits: jax.Array = lax.fori_loop(0, iterations, find_bit, jnp.zeros(len(p), jnp.int32))
    return jnp.where(p < 1, jnp.maximum(bits.view(jnp.float32), threshold), threshold)
