"""Reductions over a vocabulary that is split between devices.

An all-reduce of a few numbers a row takes as long as a pass over the logits. So each device reduces
its own share first, and all that the devices must tell each other goes in one all-reduce.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jetllama.step import NO_TOKEN

_CHUNK = 128  # The number of lanes in a TPU's vector registers.
_INT32 = np.iinfo(jnp.int32)


@dataclass(frozen=True)
class VocabShard:
    """One device's range of token ids. Methods take its shard of each row, [rows, size]."""

    size: int
    axis: str | None = None  # The mesh axis of the enclosing `shard_map`, if there is one.

    @property
    def devices(self) -> int:
        return 1 if self.axis is None else lax.axis_size(self.axis)

    @property
    def device(self) -> jax.Array | int:
        return 0 if self.axis is None or self.devices == 1 else lax.axis_index(self.axis)

    @property
    def start(self) -> jax.Array | int:
        return self.device * self.size

    @property
    def ids(self) -> jax.Array:
        return self.start + jnp.arange(self.size)

    def sum(self, x: jax.Array) -> jax.Array:
        """Adds up each device's x."""
        return x if self.devices == 1 else lax.psum(x, self.axis)

    def exchange(self, *arrays: jax.Array) -> list[jax.Array]:
        """Gathers each array from all devices, as [devices, ...]. All are 32-bit, of one shape."""
        if self.devices == 1:
            return [array[None] for array in arrays]
        words = jnp.stack([array.view(jnp.int32) for array in arrays])
        is_mine = jnp.arange(self.devices).reshape(-1, *[1] * arrays[0].ndim) == self.device
        words = self.sum(jnp.where(is_mine, words[:, None], 0))
        return [each.view(array.dtype) for each, array in zip(words, arrays, strict=True)]

    def argmax(self, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each row's best score and the first token that has it, or NO_TOKEN for NaN and -inf."""
        best, token = max_with_labels(scores, self.ids, axis=1)
        best, token = max_with_labels(*self.exchange(best, token), axis=0)
        return best, token_or_none(token, best)

    def top(self, scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """What `lax.top_k` gives for the whole rows: scores and tokens, [rows, count]."""
        best, index = _top(scores, count)
        if self.devices == 1:
            return best, index
        best, tokens = map(jnp.hstack, self.exchange(best, self.start + index))
        best, index = _top(best, count)
        return best, _take_along_rows(tokens, index)


def max_with_labels(scores: jax.Array, *labels: jax.Array, axis: int) -> list[jax.Array]:
    """The best score, and for each array of labels the smallest label that has that score.

    These are separate reductions, and labels are compared as floats, which are exact up to 2 ** 24.
    The CPU compiler vectorizes neither a reduction of tuples nor one of integers.
    """
    best = scores.max(axis, keepdims=True)
    least = [
        jnp.where(scores == best, each, jnp.inf).min(axis).astype(each.dtype) for each in labels
    ]
    return [best.squeeze(axis), *least]


def token_or_none(token: jax.Array, score: jax.Array) -> jax.Array:
    """The token, or NO_TOKEN where its score is NaN or -inf."""
    return jnp.where(score > -jnp.inf, token, NO_TOKEN)


def _top(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    best, index = lax.platform_dependent(
        scores,
        tpu=lambda scores: top_without_sorting(scores, count),
        default=lambda scores: tuple(lax.top_k(scores, count)),
    )
    return best, index


def top_without_sorting(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Equal to `lax.top_k`, ties included, which on TPU sorts each row and is slow to compile.

    The best `count` scores lie in the `count` chunks with the best maxima, so only those chunks are
    searched, one score at a time.
    """
    rows, size = scores.shape
    keys = _flip_negatives(scores.view(jnp.int32))
    if size > count * _CHUNK and size % _CHUNK == 0:
        chunks = keys.reshape(rows, -1, _CHUNK)
        chosen = _take_best(chunks.max(2), count)[1].sort(1)  # Sorted, so ties go to the first.
        searched = jnp.take_along_axis(chunks, chosen[..., None], 1, mode="promise_in_bounds")
        keys, index = _take_best(searched.reshape(rows, -1), count)
        index = _take_along_rows(chosen, index // _CHUNK) * _CHUNK + index % _CHUNK
    else:
        keys, index = _take_best(keys, count)
    return _flip_negatives(keys).view(jnp.float32), index


def _flip_negatives(bits: jax.Array) -> jax.Array:
    """Turns floats' bits into integers that order as the floats do, and back."""
    return jnp.where(bits < 0, bits ^ _INT32.max, bits)


def _take_best(keys: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` for integers, by taking the best of what is left `count` times."""
    indices = jnp.arange(keys.shape[1])

    def take(remaining: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        best, index = max_with_labels(remaining, indices, axis=1)
        return jnp.where(indices == index[:, None], _INT32.min, remaining), (best, index)

    _, (best, index) = lax.scan(take, keys, length=count)
    return best.T, index.T


def _take_along_rows(values: jax.Array, index: jax.Array) -> jax.Array:
    """`take_along_axis` for short rows of integers, which a TPU would gather one by one."""
    return jnp.where(index[..., None] == jnp.arange(values.shape[1]), values[:, None], 0).sum(2)
