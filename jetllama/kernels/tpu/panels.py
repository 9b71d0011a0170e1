"""The arithmetic of decode attention: one token's queries against a *panel* of strips.

A token has few queries for a KV head, often four, and the MXU is up to 256 lanes wide. So a panel
puts consecutive strips side by side until they fill 256 lanes, and repeats the queries down a
diagonal. With heads of 128:

    queries [8, 256]      keys [128, 256]            scores [8, 128]
    | q  0 |              | strip a   strip b |      | q with strip a |
    | 0  q |                                         | q with strip b |

One matmul then scores both strips, and the softmax works on full registers. Each *lane group*, with
the rows that belong to it, keeps a softmax of its own. They are merged when the token is finished.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.arrays import round_up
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
    row_index,
    split_lanes,
    widen,
)
from jetllama.kernels.tpu.heads import pick_halves, swap_halves

_MXU_LANES = 256
_KEYS, _VALUES = 0, 1


class Softmax(NamedTuple):
    """Of the slots seen so far. `total` and `sums` are divided by 2 ** peak."""

    peak: jax.Array  # [rows, 128], equal along the lanes.
    total: jax.Array  # [rows, 128]. Its lanes are added up only at the end.
    sums: jax.Array  # [rows, register_lanes]


@dataclass(frozen=True)
class Panel:
    geometry: Geometry

    @property
    def strips(self) -> int:
        return max(_MXU_LANES // self.geometry.head_lanes, 1)

    @property
    def rows_per_strip(self) -> int:
        return round_up(self.geometry.group, SUBLANES // self.strips)

    @property
    def rows(self) -> int:
        return self.strips * self.rows_per_strip

    def empty(self) -> Softmax:
        zeros = jnp.zeros((self.rows, LANES), jnp.float32)
        return Softmax(zeros + MASKED, zeros, widen(zeros, self.geometry.register_lanes))

    def score(self, queries: jax.Array, strips: list[Pages], ahead: Scalar) -> jax.Array:
        """`queries` are [rows, register_lanes], and `strips` are refs to one head of each.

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
        lanes = self.geometry.register_lanes
        peak = reduce(jnp.maximum, [part.peak for part in parts])
        shares = [jnp.exp2(part.peak - peak) for part in parts]
        total = reduce(jnp.add, [part.total * share for part, share in zip(parts, shares)])
        sums = reduce(jnp.add, [p.sums * widen(share, lanes) for p, share in zip(parts, shares)])
        if self.geometry.narrow:  # Even groups have theirs in the low lanes, and odd in the high.
            sums += swap_halves(sums)
        return jnp.asarray(sums / total.sum(1, keepdims=True))

    def _by_rows(self, each: list[jax.Array] | list[int], lanes: int = LANES) -> jax.Array:
        """[rows, lanes], in which the rows of strip n hold each[n]."""
        row = row_index((self.rows, lanes))
        result = jnp.broadcast_to(each[0], row.shape)
        for n in range(1, self.strips):
            result = jnp.where(row >= n * self.rows_per_strip, each[n], result)
        return result

    def _on_diagonal(self) -> jax.Array:
        head_lanes = self.geometry.head_lanes
        firsts = self._by_rows(
            [n * head_lanes for n in range(self.strips)], self.strips * head_lanes
        )
        lane = lane_index(firsts.shape)
        return (lane >= firsts) & (lane < firsts + head_lanes)

    def _visible(self, ahead: Scalar) -> jax.Array:
        firsts = self._by_rows([n * STRIP for n in range(self.strips)])
        return self.geometry.visible(ahead - (firsts + lane_index(firsts.shape)))

    def _scaled(self, x: jax.Array, strips: list[Pages], half: int) -> jax.Array:
        scales = [strip.scales[pl.ds(half, 1)] for strip in strips if strip.scales is not None]
        return x * self._by_rows(scales) if scales else x

    def _side_by_side(self, strips: list[Pages], half: int, ahead: Scalar) -> jax.Array:
        """The strips' keys or their values, as [128, strips * head_lanes]."""
        geometry = self.geometry
        lanes = (
            slice(None)
            if geometry.narrow
            else pl.ds(half * geometry.head_lanes, geometry.head_lanes)
        )
        parts = [strip.values[:, lanes] for strip in strips]
        if not geometry.quantized:  # A stale NaN would survive the zeros that it is multiplied by.
            slot = row_index(parts[0].shape)
            seen = [geometry.visible(ahead - n * STRIP - slot) for n in range(len(parts))]
            parts = [jnp.where(mask, part, 0) for mask, part in zip(seen, parts)]
        if geometry.narrow:
            parts = [_halves_of_two(a, b, half) for a, b in zip(parts[::2], parts[1::2])]
        return join_lanes(parts)


def _halves_of_two(first: jax.Array, second: jax.Array, half: int) -> jax.Array:
    """From rows that hold a narrow key and its value, two strips' keys or their values.

    The rows are moved while still packed in 32-bit words, which is fewer registers.
    """
    low, high = pltpu.bitcast(first, jnp.int32), pltpu.bitcast(second, jnp.int32)
    if half == _KEYS:
        return jnp.asarray(pltpu.bitcast(pick_halves(low, swap_halves(high)), first.dtype))
    return jnp.asarray(pltpu.bitcast(pick_halves(swap_halves(low), high), first.dtype))
