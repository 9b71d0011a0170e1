"""Turns a batch into the kernels' lists of work.

This is plain XLA on the batch alone, so the compiler runs it once a step for all layers. It
compares and sums where other code would index, because a TPU gathers one element at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jetllama.kernels.batch import Batch

# A sequence with at most this many new tokens, such as draft tokens, goes to the decode kernel.
MAX_DECODE_QUERY_LEN = 8


class TokenInfo(NamedTuple):
    """The batch's per-token metadata, as [T] arrays. For padding, all but `index` are zero."""

    index: jax.Array  # type: ignore[assignment]
    position: jax.Array
    first: jax.Array  # The index of the sequence's first token in this batch.
    query_len: jax.Array  # How many tokens the sequence has in this batch.
    table_offset: jax.Array  # Where the sequence's pages begin, in the flattened page table.

    @classmethod
    def of(cls, batch: Batch, size: int) -> "TokenInfo":
        index, starts, ends = jnp.arange(size), batch.starts[:-1], batch.starts[1:]
        owns = (starts[:, None] <= index) & (index < ends[:, None])  # [S, T]

        def per_token(values: jax.Array) -> jax.Array:
            return jnp.where(owns, values, 0).sum(0)

        return cls(
            index=index,
            position=per_token((batch.lengths - ends)[:, None] + index),
            first=per_token(starts[:, None]),
            query_len=per_token((ends - starts)[:, None]),
            table_offset=per_token(jnp.arange(batch.sequences)[:, None] * batch.table.shape[1]),
        )

    @property
    def is_decode(self) -> jax.Array:
        return (self.query_len > 0) & (self.query_len <= MAX_DECODE_QUERY_LEN)

    @property
    def is_prefill(self) -> jax.Array:
        return self.query_len > MAX_DECODE_QUERY_LEN

    @property
    def remaining(self) -> jax.Array:
        """How many tokens the sequence has in this batch from this token on."""
        return self.first + self.query_len - self.index


def compact(mask: jax.Array, capacity: int, *columns: jax.Array) -> list[jax.Array]:
    """Each column's `mask` entries in order, followed by zeros up to `capacity`."""
    destination = jnp.cumsum(mask) - 1
    one_hot = mask[:, None] & (destination[:, None] == jnp.arange(capacity))  # [T, room]
    return [jnp.where(one_hot, column[:, None], 0).sum(0) for column in columns]


def sum_by_tile(values: jax.Array, tile: int) -> jax.Array:
    return values.astype(jnp.int32).reshape(-1, tile).sum(1)


def bounds_by_tile(mask: jax.Array, tile: int) -> jax.Array:
    """In a compacted list, tile i's entries are those from bounds[i] up to bounds[i + 1]."""
    edges = jnp.arange(0, len(mask) + 1, tile)
    return (mask & (jnp.arange(len(mask)) < edges[:, None])).sum(1)
