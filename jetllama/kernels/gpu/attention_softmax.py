"""The online softmax of a tile, in registers. Scores are in base 2, which the hardware has."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jetllama.kernels.gpu.attention_plan import ROWS

MATRIX_LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT = MATRIX_LAYOUT.reduce(1)  # One number for each row of a matrix.
# Finite stand-ins for -inf and 0, so that a row which sees nothing gives zeros and not NaN.
_LOWEST, _TINY = -1e30, 1e-30


class Softmax(NamedTuple):
    row_max: jax.Array  # [ROWS]
    row_sum: jax.Array  # [ROWS]: the sum of 2 ** (score - row_max).
    out: jax.Array  # [ROWS, columns]: the values, summed with those weights.

    @classmethod
    def empty(cls, columns: int) -> "Softmax":
        return cls(
            plgpu.layout_cast(jnp.full((ROWS,), _LOWEST, jnp.float32), ROW_LAYOUT),
            plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), ROW_LAYOUT),
            plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX_LAYOUT),
        )

    def add_scores(self, scores: jax.Array) -> tuple["Softmax", jax.Array]:
        """Also returns the scores' weights, with which the caller adds their values to `out`."""
        row_max, row_sum, out = self._rescaled(scores.max(axis=1))
        weights = jnp.exp2(scores - _spread(row_max, scores))
        return Softmax(row_max, row_sum + weights.sum(axis=1), out), weights

    def add_partial(self, result: jax.Array, log_sum: jax.Array) -> "Softmax":
        """Merges the `result` and `log_sum` of a softmax over other slots."""
        row_max, row_sum, out = self._rescaled(log_sum)
        weight = jnp.exp2(log_sum - row_max)
        return Softmax(row_max, row_sum + weight, out + result * _spread(weight, out))

    def result(self) -> jax.Array:
        return self.out * _spread(1 / jnp.maximum(self.row_sum, _TINY), self.out)

    def log_sum(self) -> jax.Array:
        return self.row_max + jnp.log2(jnp.maximum(self.row_sum, _TINY))

    def _rescaled(self, new_max: jax.Array) -> "Softmax":
        row_max = jnp.maximum(self.row_max, new_max)
        rescale = jnp.exp2(self.row_max - row_max)
        return Softmax(row_max, self.row_sum * rescale, self.out * _spread(rescale, self.out))


def _spread(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, (0,))
