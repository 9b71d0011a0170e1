"""The arithmetic of decode attention: one token's queries against a *panel* of strips.

A token has few queries for a KV head, often four, and the MXU is up to 256 lanes wide. So a panel
puts strips side by side until they fill 256 lanes, and the queries go down a diagonal. With heads of
128 there are two *lane groups*:

    queries [8, 256]      keys [128, 256]       scores [8, 128]
    | qa  0 |             | a    b |            | qa with a |
    | 0  qb |                                   | qb with b |

One matmul then scores both, and the softmax works on full registers. Where it can, a panel takes a
and b from two KV heads. With one head they are consecutive strips, and qb is qa again. Each lane group
keeps a softmax of its own, and those of one head are merged when the token is finished.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Pages
from jetllama.kernels.tpu.geometry import (
    LANES,
    MASKED,
    STRIP,
    SUBLANES,
    Geometry,
    Scalar,
    inverse,
    join_lanes,
    lane_index,
    row_index,
    split_lanes,
    widen,
)
from jetllama.kernels.tpu.heads import pick_halves, swap_halves
from jetllama.util.arrays import round_up

_MXU_LANES = 256
_KEYS, _VALUES = 0, 1


class Softmax(NamedTuple):
    """Of the slots seen so far. `total` and `sums` are divided by 2 ** peak."""

    peak: jax.Array  # [rows, 128], equal along the lanes.
    total: jax.Array  # [rows, 128]. Its lanes are added up only at the end.
    sums: jax.Array  # [rows, register_lanes]


@dataclass(frozen=True)
class Panel:
    """Lane group n holds head n % heads of strip n // heads."""

    geometry: Geometry
    heads: int
    strips: int

    @classmethod
    def of(cls, geometry: Geometry, kv_heads: int) -> "Panel":
        groups = max(_MXU_LANES // geometry.head_lanes, 1)
        heads = math.gcd(groups, kv_heads)
        return cls(geometry, heads, groups // heads)

    @property
    def groups(self) -> int:
        return self.heads * self.strips

    @property
    def rows_per_group(self) -> int:
        return round_up(self.geometry.group, SUBLANES // self.groups)

    @property
    def rows(self) -> int:
        return self.groups * self.rows_per_group

    def rows_of(self, head: int, member: int) -> range:
        """The rows that hold one query: the `member`-th of one of the panel's KV heads."""
        return range(
            head * self.rows_per_group + member, self.rows, self.heads * self.rows_per_group
        )

    def empty(self) -> Softmax:
        zeros = jnp.zeros((self.rows, LANES), jnp.float32)
        return Softmax(zeros + MASKED, zeros, widen(zeros, self.geometry.register_lanes))

    def score(self, queries: jax.Array, strips: list[Pages], ahead: Scalar) -> jax.Array:
        """`queries` are [rows, register_lanes], and `strips` are refs, one for each lane group.

        The token lies `ahead` positions after the panel's first slot.
        """
        keys = self._side_by_side(strips, _KEYS, ahead)
        diagonal = jnp.where(self._on_diagonal(), widen(queries, keys.shape[1]), 0)
        scores = self._scaled(self.geometry.score(diagonal, keys), strips, _KEYS)
        return jnp.where(self._visible(ahead), self.geometry.capped(scores), MASKED)

    def mix(self, old: Softmax, scores: jax.Array, strips: list[Pages], ahead: Scalar) -> Softmax:
        """Adds the panel's values, weighted by `scores`, to a running softmax."""
        peak = jnp.maximum(old.peak, scores.max(1, keepdims=True))
        weights, decay = jnp.exp2(scores - peak), jnp.exp2(old.peak - peak)
        scaled = jnp.where(self._visible(ahead), self._scaled(weights, strips, _VALUES), 0)
        mixed = self.geometry.mix(scaled, self._side_by_side(strips, _VALUES, ahead))
        own = split_lanes(jnp.where(self._on_diagonal(), mixed, 0), self.geometry.register_lanes)
        sums = old.sums * widen(decay, old.sums.shape[1]) + reduce(jnp.add, own)
        return Softmax(peak, old.total * decay + weights, sums)

    def finish(self, parts: list[Softmax]) -> jax.Array:
        """One query head's result, from its softmax in each lane group. Rows are now tokens.

        A group that has seen nothing still has a peak of MASKED, and so counts for nothing.
        """
        _, total, sums = reduce(_merged, parts)
        if self.geometry.narrow:  # Even groups have theirs in the low lanes, and odd in the high.
            sums += swap_halves(sums)
        return sums * inverse(total.sum(1, keepdims=True))

    def _by_rows(self, each: list[jax.Array] | list[int], lanes: int = LANES) -> jax.Array:
        """[rows, lanes], in which the rows of lane group n hold each[n]."""
        row = row_index((self.rows, lanes))
        result = jnp.broadcast_to(each[0], row.shape)
        for n in range(1, self.groups):
            result = jnp.where(row >= n * self.rows_per_group, each[n], result)
        return result

    def _on_diagonal(self) -> jax.Array:
        head_lanes = self.geometry.head_lanes
        lanes = self.groups * head_lanes
        firsts = self._by_rows(list(range(0, lanes, head_lanes)), lanes)
        lane = lane_index(firsts.shape)
        return (lane >= firsts) & (lane < firsts + head_lanes)

    @property
    def _first_slots(self) -> list[int]:
        return [n // self.heads * STRIP for n in range(self.groups)]

    def _visible(self, ahead: Scalar) -> jax.Array:
        firsts = self._by_rows(self._first_slots)
        return self.geometry.visible(ahead - (firsts + lane_index(firsts.shape)))

    def _scaled(self, x: jax.Array, strips: list[Pages], half: int) -> jax.Array:
        scales = [strip.scales[pl.ds(half, 1)] for strip in strips if strip.scales is not None]
        return x * self._by_rows(scales) if scales else x

    def _side_by_side(self, strips: list[Pages], half: int, ahead: Scalar) -> jax.Array:
        """The strips' keys or their values, as [128, groups * head_lanes]."""
        geometry = self.geometry
        lanes = (
            slice(None)
            if geometry.narrow
            else pl.ds(half * geometry.head_lanes, geometry.head_lanes)
        )
        parts = [strip.values[:, lanes] for strip in strips]
        if not geometry.quantized:  # A stale NaN would survive the zeros that it is multiplied by.
            aheads = [ahead - first for first in self._first_slots]
            parts = [self._only_visible(part, each) for part, each in zip(parts, aheads)]
        if geometry.narrow:
            parts = [_halves_of_two(a, b, half) for a, b in zip(parts[::2], parts[1::2])]
        return join_lanes(parts)

    def _only_visible(self, rows: jax.Array, ahead: Scalar) -> jax.Array:
        """Zeros the other rows. A 32-bit word holds two bfloat16 rows, the even one in its low half."""
        if rows.dtype == jnp.float32:
            return jnp.where(self.geometry.visible(ahead - row_index(rows.shape)), rows, 0)
        words = pltpu.bitcast(rows, jnp.int32)
        even = 2 * row_index((len(words), LANES))
        low = jnp.where(self.geometry.visible(ahead - even), 0xFFFF, 0)
        kept = jnp.where(self.geometry.visible(ahead - 1 - even), low | ~0xFFFF, low)
        return jnp.asarray(pltpu.bitcast(words & widen(kept, words.shape[1]), rows.dtype))


def _merged(first: Softmax, second: Softmax) -> Softmax:
    peak, lanes = jnp.maximum(first.peak, second.peak), first.sums.shape[1]
    of_first, of_second = jnp.exp2(first.peak - peak), jnp.exp2(second.peak - peak)
    total = first.total * of_first + second.total * of_second
    sums = first.sums * widen(of_first, lanes) + second.sums * widen(of_second, lanes)
    return Softmax(peak, total, sums)


def _halves_of_two(first: jax.Array, second: jax.Array, half: int) -> jax.Array:
    """From rows that hold a narrow key and its value, two strips' keys or their values.

    The rows are moved while still packed in 32-bit words, which is fewer registers.
    """
    low, high = pltpu.bitcast(first, jnp.int32), pltpu.bitcast(second, jnp.int32)
    if half == _KEYS:
        return jnp.asarray(pltpu.bitcast(pick_halves(low, swap_halves(high)), first.dtype))
    return jnp.asarray(pltpu.bitcast(pick_halves(swap_halves(low), high), first.dtype))
