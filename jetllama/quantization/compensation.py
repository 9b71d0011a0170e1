"""Rounds a matrix so that its outputs, and not its weights, change least. The method is GPTQ's.

Each row's grid is fixed first. Columns are then rounded one at a time, those with the largest inputs
first, and each makes up for the errors of those before it as far as their inputs are correlated.
The result has the same layout as plain rounding gives.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jetllama.errors import ConfigError
from jetllama.quantization.array import QuantizedArray, pack_nibbles, stack_rows
from jetllama.quantization.rounding import search_int4
from jetllama.quantization.schemes import BLOCK, Scheme
from jetllama.util.arrays import HostArray, pad_to, round_up

# Added to each variance, so that a direction which the text hardly used is not trusted. It follows the
# median, since a few inputs of some layers have thousands of times the variance of the rest.
_DAMPING = 0.1
_OWN_DAMPING = 1e-4  # Of each variance itself, which covers float32's rounding.
_ROWS_AT_ONCE = 4096
_TINY = 1e-30


class Inputs(NamedTuple):
    """What rounding needs to know of the inputs that a matrix will see, padded to whole blocks."""

    variances: jax.Array  # [columns]
    order: jax.Array  # [columns]: in which they are rounded.
    # [k, j]: how much of the j-th rounded column's error the k-th makes up for.
    feedback: jax.Array

    @classmethod
    def of(cls, second_moments: jax.Array) -> "Inputs":
        """From x.T @ x, over any number of rows x."""
        size = round_up(len(second_moments), BLOCK)
        inputs: Inputs = _analyse(pad_to(second_moments, size, size))
        if not jnp.isfinite(inputs.feedback).all():
            raise ConfigError("the model's activations are not numbers; it may be damaged")
        return inputs


@jax.jit
def _analyse(moments: jax.Array) -> Inputs:
    """With moments = U D U.T, where U is upper triangular with ones on its diagonal, feedback is U.T."""
    variances = jnp.diagonal(moments)
    typical = jnp.maximum(jnp.median(variances), _OWN_DAMPING * variances.mean()) + _TINY
    ridge = _DAMPING * typical + _OWN_DAMPING * variances
    backwards = jnp.argsort(variances)
    damped = (moments + jnp.diag(ridge))[backwards][:, backwards] / typical
    upper = lax.linalg.cholesky(damped, symmetrize_input=False)[::-1, ::-1]
    feedback = jnp.tril((upper / jnp.diagonal(upper)).T, -1)
    return Inputs(variances + ridge, backwards[::-1], feedback)


def _grids(weight: jax.Array, variances: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Scales and offsets [blocks, rows], for a weight [columns, rows]."""
    columns, rows = weight.shape
    blocks = weight.reshape(-1, scheme.block or columns, rows)
    if not scheme.has_offsets:
        scales = jnp.maximum(jnp.abs(blocks).max(1) / 127, _TINY)
        kind = ml_dtypes.finfo(scheme.scale_type)
        return lax.reduce_precision(scales, kind.nexp, kind.nmant), jnp.zeros_like(scales)

    def search(block: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """One block of every row at a time, which stays in the processor's cache."""
        weights, importance = block
        _, scales, offsets = search_int4(weights, scheme.scale_type, importance)
        return scales, offsets

    scales, offsets = lax.map(search, (blocks, variances.reshape(-1, BLOCK, 1)))
    return scales, offsets


@partial(jax.jit, static_argnames="scheme")
def _round(rows: jax.Array, inputs: Inputs, scheme: Scheme) -> tuple[jax.Array, ...]:
    """Levels [rows, columns], scales and offsets. Inside, a column of the matrix is a row."""
    weight = rows.T.astype(jnp.float32)
    scales, offsets = _grids(weight, inputs.variances, scheme)
    lowest, highest = (0, 15) if scheme.has_offsets else (-127, 127)
    grid_of = inputs.order // (scheme.block or len(weight))
    weight = weight[inputs.order]

    def round_run(errors: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The errors of earlier runs come in one matmul, and those of this run one by one."""
        feedback = lax.dynamic_slice_in_dim(inputs.feedback, first, BLOCK)
        own_feedback = lax.dynamic_slice_in_dim(feedback, first, BLOCK, axis=1)

        def round_column(
            owed: jax.Array, j: jax.Array
        ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            column, grid = weight[first + j], grid_of[first + j]
            steps = (column + owed[j] - offsets[grid]) / jnp.maximum(scales[grid], _TINY)
            level = jnp.clip(jnp.round(steps), lowest, highest)
            # Without the barrier, XLA works the error out again for each column that it reaches.
            error = lax.optimization_barrier(column - (level * scales[grid] + offsets[grid]))
            return owed + own_feedback[:, j, None] * error, (level.astype(jnp.int8), error)

        _, rounded = lax.scan(round_column, feedback @ errors, jnp.arange(BLOCK))
        levels, own_errors = rounded
        return lax.dynamic_update_slice_in_dim(errors, own_errors, first, 0), levels

    _, levels = lax.scan(round_run, jnp.zeros_like(weight), jnp.arange(0, len(weight), BLOCK))
    return levels.reshape(weight.shape)[jnp.argsort(inputs.order)].T, scales.T, offsets.T


def quantize_compensating(matrix: HostArray, inputs: Inputs, scheme: Scheme) -> QuantizedArray:
    columns = matrix.shape[1]

    def of_rows(rows: HostArray) -> QuantizedArray:
        padded = pad_to(rows, len(rows), len(inputs.order))
        levels, *grids = map(np.asarray, _round(padded, inputs, scheme))
        scales, offsets = (each.astype(scheme.scale_type) for each in grids)
        if scheme.has_offsets:
            return QuantizedArray(
                pack_nibbles(levels.view(np.uint8)), scales, offsets, scheme, columns
            )
        values = levels if scheme.block else levels[:, :columns]
        return QuantizedArray(values, scales, None, scheme, columns)

    starts = range(0, len(matrix), _ROWS_AT_ONCE)
    return stack_rows([of_rows(matrix[start : start + _ROWS_AT_ONCE]) for start in starts])
