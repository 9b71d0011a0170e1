"""GPTQ: rounds a matrix so that its outputs, rather than its weights, change least.

Each row's grid is fixed first. Columns are then rounded one at a time, those with the largest
inputs first, and each compensates for the errors of earlier ones as far as their inputs are
correlated. The result has the same layout as round-to-nearest gives.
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

# The damping added to each variance, so that a direction which the text hardly used is not trusted.
# It is a fraction of the median, since a few inputs of some layers have thousands of times the
# variance of the rest.
_DAMPING = 0.1
_RELATIVE_DAMPING = 1e-4  # A fraction of each variance itself, to cover float32's rounding.
_ROWS_AT_ONCE = 4096
_TINY = 1e-30


class InputStatistics(NamedTuple):
    """What GPTQ needs to know of a matrix's inputs, padded to whole blocks."""

    variances: jax.Array  # [columns]
    order: jax.Array  # [columns]: the order in which the columns are rounded.
    # [k, j]: how much of the j-th rounded column's error the k-th compensates for.
    feedback: jax.Array

    @classmethod
    def from_hessian(cls, hessian: jax.Array) -> "InputStatistics":
        """`hessian` is x.T @ x, over any number of input rows x."""
        size = round_up(len(hessian), BLOCK)
        inputs: InputStatistics = _factorize(pad_to(hessian, size, size))
        if not jnp.isfinite(inputs.feedback).all():
            raise ConfigError("the model's activations are not numbers; it may be damaged")
        return inputs


@jax.jit
def _factorize(hessian: jax.Array) -> InputStatistics:
    """Factors the damped Hessian as U D U.T, with U unit upper triangular. `feedback` is U.T."""
    variances = jnp.diagonal(hessian)
    typical = jnp.maximum(jnp.median(variances), _RELATIVE_DAMPING * variances.mean()) + _TINY
    ridge = _DAMPING * typical + _RELATIVE_DAMPING * variances
    ascending = jnp.argsort(variances)
    damped = (hessian + jnp.diag(ridge))[ascending][:, ascending] / typical
    upper = lax.linalg.cholesky(damped, symmetrize_input=False)[::-1, ::-1]
    feedback = jnp.tril((upper / jnp.diagonal(upper)).T, -1)
    return InputStatistics(variances + ridge, ascending[::-1], feedback)


def _grids(weight: jax.Array, variances: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Scales and offsets [blocks, rows], for a weight [columns, rows]."""
    columns, rows = weight.shape
    blocks = weight.reshape(-1, scheme.block or columns, rows)
    if not scheme.has_offsets:
        scales = jnp.maximum(jnp.abs(blocks).max(1) / 127, _TINY)
        kind = ml_dtypes.finfo(scheme.scale_type)
        return lax.reduce_precision(scales, kind.nexp, kind.nmant), jnp.zeros_like(scales)

    def search(block: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Searches one block of every row at a time, which stays in the processor's cache."""
        weights, importance = block
        _, scales, offsets = search_int4(weights, scheme.scale_type, importance)
        return scales, offsets

    scales, offsets = lax.map(search, (blocks, variances.reshape(-1, BLOCK, 1)))
    return scales, offsets


@partial(jax.jit, static_argnames="scheme")
def _round(rows: jax.Array, inputs: InputStatistics, scheme: Scheme) -> tuple[jax.Array, ...]:
    """Returns levels [rows, columns], scales and offsets. It works on the transpose."""
    weight = rows.T.astype(jnp.float32)
    scales, offsets = _grids(weight, inputs.variances, scheme)
    lowest, highest = (0, 15) if scheme.has_offsets else (-127, 127)
    grid_of = inputs.order // (scheme.block or len(weight))
    weight = weight[inputs.order]

    def round_block(errors: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Rounds BLOCK columns. Earlier errors come in one matmul, and their own one by one."""
        feedback = lax.dynamic_slice_in_dim(inputs.feedback, first, BLOCK)
        own_feedback = lax.dynamic_slice_in_dim(feedback, first, BLOCK, axis=1)

        def round_column(
            correction: jax.Array, j: jax.Array
        ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            column, grid = weight[first + j], grid_of[first + j]
            steps = (column + correction[j] - offsets[grid]) / jnp.maximum(scales[grid], _TINY)
            level = jnp.clip(jnp.round(steps), lowest, highest)
            # Without the barrier, XLA recomputes the error for each column that it reaches.
            error = lax.optimization_barrier(column - (level * scales[grid] + offsets[grid]))
            return correction + own_feedback[:, j, None] * error, (level.astype(jnp.int8), error)

        _, rounded = lax.scan(round_column, feedback @ errors, jnp.arange(BLOCK))
        levels, own_errors = rounded
        return lax.dynamic_update_slice_in_dim(errors, own_errors, first, 0), levels

    _, levels = lax.scan(round_block, jnp.zeros_like(weight), jnp.arange(0, len(weight), BLOCK))
    return levels.reshape(weight.shape)[jnp.argsort(inputs.order)].T, scales.T, offsets.T


def quantize_gptq(matrix: HostArray, inputs: InputStatistics, scheme: Scheme) -> QuantizedArray:
    columns = matrix.shape[1]

    def quantize_rows(rows: HostArray) -> QuantizedArray:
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
    return stack_rows([quantize_rows(matrix[start : start + _ROWS_AT_ONCE]) for start in starts])
