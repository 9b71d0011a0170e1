"""Turns a batch into the kernels' lists of work.

This is plain XLA on the batch alone, so the compiler runs it once a step for all layers. It compares
and sums where other code would index, because a TPU gathers one element at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jetllama.kernels.batch import Batch

# A sequence that adds up to this many tokens, as one with drafts does, is decoded a token at a time.
LONGEST_DECODED = 8


class Tokens(NamedTuple):
    """Each field is [T]. For padding, all but `index` are zero."""

    index: jax.Array  # type: ignore[assignment]
    position: jax.Array
    first: jax.Array  # The index of its sequence's first token in this batch.
    added: jax.Array  # How many tokens its sequence has in this batch.
    table_row: jax.Array  # Where its sequence's pages begin, in the flattened table.

    @classmethod
    def of(cls, batch: Batch, size: int) -> "Tokens":
        index, starts, ends = jnp.arange(size), batch.starts[:-1], batch.starts[1:]
        owns = (starts[:, None] <= index) & (index < ends[:, None])  # [S, T]

        def per_token(values: jax.Array) -> jax.Array:
            return jnp.where(owns, values, 0).sum(0)

        return cls(
            index=index,
            position=per_token((batch.lengths - ends)[:, None] + index),
            first=per_token(starts[:, None]),
            added=per_token((ends - starts)[:, None]),
            table_row=per_token(jnp.arange(batch.sequences)[:, None] * batch.table.shape[1]),
        )

    @property
    def decoded(self) -> jax.Array:
        return (self.added > 0) & (self.added <= LONGEST_DECODED)

    @property
    def prefilled(self) -> jax.Array:
        return self.added > LONGEST_DECODED

    @property
    def left(self) -> jax.Array:
        """How many of its sequence's tokens there are from this one on."""
        return self.first + self.added - self.index


def compact(chosen: jax.Array, room: int, *columns: jax.Array) -> list[jax.Array]:
    """Each column's `chosen` entries in order, followed by zeros up to `room`."""
    place = jnp.cumsum(chosen) - 1
    lands = chosen[:, None] & (place[:, None] == jnp.arange(room))  # [T, room]
    return [jnp.where(lands, column[:, None], 0).sum(0) for column in columns]


def sum_by_tile(values: jax.Array, tile: int) -> jax.Array:
    return values.astype(jnp.int32).reshape(-1, tile).sum(1)


def bounds_by_tile(chosen: jax.Array, tile: int) -> jax.Array:
    """In a compacted list, tile i's entries are those from bounds[i] up to bounds[i + 1]."""
    edges = jnp.arange(0, len(chosen) + 1, tile)
    return (chosen & (jnp.arange(len(chosen)) < edges[:, None])).sum(1)
