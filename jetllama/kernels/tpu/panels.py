"""The arithmetic of decode attention: one token's queries against a *panel* of strips.

A token has few queries for a KV head, often four, and the MXU is up to 256 lanes wide. So a panel
puts strips side by side until they fill 256 lanes, and the queries go down a diagonal. With heads
of 128 there are two *lane groups*:

    queries [8, 256]      keys [128, 256]       scores [8, 128]
    | qa  0 |             | a    b |            | qa with a |
    | 0  qb |                                   | qb with b |

One matmul then scores both, and the softmax works on full registers. Where it can, a panel takes a
and b from two KV heads. With one head they are consecutive strips, and qb is qa again. Each lane
group keeps its own online softmax, and a head's softmaxes are merged when the token is finished.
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
    join_lanes,
    lane_index,
    reciprocal,
    repeat_lanes,
    row_index,
    split_lanes,
)
from jetllama.kernels.tpu.heads import pick_halves, swap_halves
from jetllama.util.arrays import round_up

_MXU_LANES = 256
_KEYS, _VALUES = 0, 1


class OnlineSoftmax(NamedTuple):
    """An online softmax of the slots so far. `row_sum` and `acc` are divided by 2 ** row_max."""

    row_max: jax.Array  # [rows, 128], equal along the lanes.
    row_sum: jax.Array  # [rows, 128]. Its lanes are added up only at the end.
    acc: jax.Array  # [rows, register_lanes]: the weighted sum of values.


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

    def empty(self) -> OnlineSoftmax:
        zeros = jnp.zeros((self.rows, LANES), jnp.float32)
        return OnlineSoftmax(
            zeros + MASKED, zeros, repeat_lanes(zeros, self.geometry.register_lanes)
        )

    def score(self, queries: jax.Array, strips: list[Pages], offset: Scalar) -> jax.Array:
        """The masked scores of `queries` [rows, register_lanes] against the panel's keys.

        `strips` has a ref for each lane group. The token lies `offset` positions after the panel's
        first slot.
        """
        keys = self._join_strips(strips, _KEYS, offset)
        diagonal = jnp.where(self._on_diagonal(), repeat_lanes(queries, keys.shape[1]), 0)
        scores = self._scaled(self.geometry.dot_keys(diagonal, keys), strips, _KEYS)
        return jnp.where(self._visible(offset), self.geometry.apply_softcap(scores), MASKED)

    def accumulate(
        self, old: OnlineSoftmax, scores: jax.Array, strips: list[Pages], offset: Scalar
    ) -> OnlineSoftmax:
        """Adds the panel's values, weighted by `scores`, to a running softmax."""
        row_max = jnp.maximum(old.row_max, scores.max(1, keepdims=True))
        weights, rescale = jnp.exp2(scores - row_max), jnp.exp2(old.row_max - row_max)
        scaled = jnp.where(self._visible(offset), self._scaled(weights, strips, _VALUES), 0)
        products = self.geometry.dot_values(scaled, self._join_strips(strips, _VALUES, offset))
        own = split_lanes(jnp.where(self._on_diagonal(), products, 0), self.geometry.register_lanes)
        acc = old.acc * repeat_lanes(rescale, old.acc.shape[1]) + reduce(jnp.add, own)
        return OnlineSoftmax(row_max, old.row_sum * rescale + weights, acc)

    def finish(self, parts: list[OnlineSoftmax]) -> jax.Array:
        """One query head's result, from its softmax in each lane group. Rows are now tokens.

        A group that has seen nothing still has a `row_max` of MASKED, and so counts for nothing.
        """
        _, row_sum, acc = reduce(_merged, parts)
        if self.geometry.narrow:  # Even groups accumulate in the low lanes, and odd in the high.
            acc += swap_halves(acc)
        return acc * reciprocal(row_sum.sum(1, keepdims=True))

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

    def _visible(self, offset: Scalar) -> jax.Array:
        firsts = self._by_rows(self._first_slots)
        return self.geometry.visible(offset - (firsts + lane_index(firsts.shape)))

    def _scaled(self, x: jax.Array, strips: list[Pages], half: int) -> jax.Array:
        scales = [strip.scales[pl.ds(half, 1)] for strip in strips if strip.scales is not None]
        return x * self._by_rows(scales) if scales else x

    def _join_strips(self, strips: list[Pages], half: int, offset: Scalar) -> jax.Array:
        """The strips' keys or their values, as [128, groups * head_lanes]."""
        geometry = self.geometry
        lanes = (
            slice(None)
            if geometry.narrow
            else pl.ds(half * geometry.head_lanes, geometry.head_lanes)
        )
        parts = [strip.values[:, lanes] for strip in strips]
        if not geometry.quantized:  # A stale NaN would survive the zeros that it is multiplied by.
            offsets = [offset - first for first in self._first_slots]
            parts = [self._zero_masked_rows(part, each) for part, each in zip(parts, offsets)]
        if geometry.narrow:
            parts = [_join_narrow_halves(a, b, half) for a, b in zip(parts[::2], parts[1::2])]
        return join_lanes(parts)

    def _zero_masked_rows(self, rows: jax.Array, offset: Scalar) -> jax.Array:
        """Zeros masked rows. A 32-bit word holds two bfloat16 rows, the even in its low half."""
        if rows.dtype == jnp.float32:
            return jnp.where(self.geometry.visible(offset - row_index(rows.shape)), rows, 0)
        words = pltpu.bitcast(rows, jnp.int32)
        even = 2 * row_index((len(words), LANES))
        low = jnp.where(self.geometry.visible(offset - even), 0xFFFF, 0)
        kept = jnp.where(self.geometry.visible(offset - 1 - even), low | ~0xFFFF, low)
        return jnp.asarray(pltpu.bitcast(words & repeat_lanes(kept, words.shape[1]), rows.dtype))


def _merged(first: OnlineSoftmax, second: OnlineSoftmax) -> OnlineSoftmax:
    row_max, lanes = jnp.maximum(first.row_max, second.row_max), first.acc.shape[1]
    first_scale = jnp.exp2(first.row_max - row_max)
    second_scale = jnp.exp2(second.row_max - row_max)
    row_sum = first.row_sum * first_scale + second.row_sum * second_scale
    acc = first.acc * repeat_lanes(first_scale, lanes)
    acc += second.acc * repeat_lanes(second_scale, lanes)
    return OnlineSoftmax(row_max, row_sum, acc)


def _join_narrow_halves(first: jax.Array, second: jax.Array, half: int) -> jax.Array:
    """Joins two strips' keys, or their values, where each row holds a narrow key and its value.

    The rows are moved while still packed in 32-bit words, which takes fewer registers.
    """
    low, high = pltpu.bitcast(first, jnp.int32), pltpu.bitcast(second, jnp.int32)
    if half == _KEYS:
        return jnp.asarray(pltpu.bitcast(pick_halves(low, swap_halves(high)), first.dtype))
    return jnp.asarray(pltpu.bitcast(pick_halves(swap_halves(low), high), first.dtype))
