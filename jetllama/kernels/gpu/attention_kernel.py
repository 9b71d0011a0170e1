"""Flash attention over the pages of one work item and one KV head, by one warpgroup."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jetllama.kernels.batch import Pages
from jetllama.kernels.gpu import attention_fences as fences
from jetllama.kernels.gpu.attention_fences import Ref
from jetllama.kernels.gpu.attention_plan import PAGE_SIZE, ROWS, WorkItems
from jetllama.kernels.gpu.attention_softmax import MATRIX_LAYOUT, Softmax

_STAGES = 2  # Pages in shared memory. With a third, a multiprocessor would hold only one block.
_KEYS, _VALUES = 0, 1
_BAND = 64  # Columns that pass through registers at once.
_LOG2_E = math.log2(math.e)


class Scratch(NamedTuple):
    queries: Ref
    keys: Ref  # A page for each stage: the one in use, and the one on its way.
    values: Ref
    arrived: Ref  # A barrier for each stage.
    staging: Ref  # Results on their way out.
    scales: Ref = None  # The rest are for int8 pages.
    wide_keys: Ref = None
    wide_values: Ref = None


def scratch_types(head_dim: int, dtype: Any, int8: bool) -> Scratch:
    stages = _swizzled((_STAGES, PAGE_SIZE, head_dim), jnp.int8 if int8 else dtype)
    types = Scratch(
        queries=_swizzled((ROWS, head_dim), dtype),
        keys=stages,
        values=stages,
        arrived=plgpu.Barrier(num_arrivals=3 if int8 else 2, num_barriers=_STAGES),
        staging=fences.staging_type(head_dim, dtype),
    )
    if not int8:
        return types
    return types._replace(
        scales=plgpu.SMEM((_STAGES, 2, PAGE_SIZE), jnp.float32),
        wide_keys=_swizzled((PAGE_SIZE, head_dim), dtype),
        # The weights that meet these include the values' scales, which would underflow float16.
        wide_values=_swizzled((PAGE_SIZE, head_dim), jnp.bfloat16),
    )


def _swizzled(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the layout that tensor cores read."""
    swizzle = _BAND * jnp.dtype(dtype).itemsize
    tiling = plgpu.TilingTransform((8, _BAND))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def paged_attention(
    queries: Ref,  # [K, T * group + ROWS, D]
    pages: Pages,
    table: Ref,
    items: WorkItems,
    out: Ref,  # [T, K, group, D]: the results of tiles that are not split.
    partials: Ref,  # [K, partial tokens * group + ROWS, D]: each split's normalized result.
    log_sums: Ref,  # [items, K, ROWS]: the base-2 logarithm of each split's softmax denominator.
    scratch: Scratch,
    *,
    window: int | None,
    softcap: float | None,
) -> None:
    index, head = lax.axis_index("item"), lax.axis_index("head")
    _, _, group, head_dim = out.shape

    def read_item() -> WorkItems:
        return WorkItems(*(field[index] for field in items))

    item = read_item()

    def fetch(step: Any) -> None:
        @pl.when(step < item.page_count)
        def _() -> None:
            _start_page(pages, table[item.sequence, item.first_page + step], head, step, scratch)

    def add_page(step: jax.Array, softmax: Softmax) -> Softmax:
        fences.wait_for_loads(scratch.arrived.at[_stage(step)])
        softmax = _attend_to_page(softmax, item, step, scratch, group, window, softcap)
        fetch(step + _STAGES)
        return softmax

    def write_out(softmax: Softmax) -> None:
        item = read_item()  # Again, since heads of 256 leave no registers to keep it in.
        write = partial(fences.write_tokens, softmax.result(), scratch.staging, item.token_count)

        @pl.when(item.split_count == 1)
        def write_result() -> None:
            write(lambda token: out.at[item.first_token + token, head])

        @pl.when(item.split_count > 1)
        def write_partial() -> None:
            own = partials.at[head]
            write(lambda token: own.at[pl.ds((item.first_partial + token) * group, group)])
            log_sums[index, head] = softmax.log_sum()

    @pl.when(item.token_count > 0)
    def attend() -> None:
        for step in range(_STAGES):
            fetch(jnp.int32(step))
        # Rows beyond the tile's own belong to later tokens. Their results are never written.
        rows = fences.load(queries.at[head, pl.ds(item.first_token * group, ROWS)])
        fences.store_operands([(scratch.queries, rows)])
        softmax = lax.fori_loop(0, item.page_count, add_page, Softmax.empty(head_dim))
        write_out(softmax)


def _stage(step: jax.Array) -> jax.Array:
    return lax.rem(step, _STAGES)


def _start_page(pages: Any, page: jax.Array, head: Any, step: jax.Array, scratch: Scratch) -> None:
    stage = _stage(step)
    copies = [
        (pages.values.at[page, head, _KEYS], scratch.keys.at[stage]),
        (pages.values.at[page, head, _VALUES], scratch.values.at[stage]),
    ]
    if pages.scales is not None:
        copies.append((pages.scales.at[page, head], scratch.scales.at[stage]))
    fences.start_loads(copies, scratch.arrived.at[stage])


def _attend_to_page(
    softmax: Softmax,
    item: WorkItems,
    step: jax.Array,
    scratch: Scratch,
    group: int,
    window: int | None,
    softcap: float | None,
) -> Softmax:
    stage, page_start = _stage(step), (item.first_page + step) * PAGE_SIZE
    keys, values = scratch.keys.at[stage], scratch.values.at[stage]
    int8 = scratch.scales is not None
    if int8:
        _widen([(keys, scratch.wide_keys), (values, scratch.wide_values)])
        keys, values = scratch.wide_keys, scratch.wide_values
    else:
        _zero_stale_values(values, page_start, item, window)

    scores = fences.matmul(scratch.queries, keys.transpose((1, 0)))
    if int8:
        scores *= _for_each_row(scratch.scales[stage, _KEYS])
    scale = keys.shape[1] ** -0.5
    if softcap is None:
        scores *= scale * _LOG2_E
    else:
        scores = jnp.tanh(scores * (scale / softcap)) * (softcap * _LOG2_E)

    slots = page_start + _iota(scores.shape, 1)
    positions = item.first_position + lax.div(_iota(scores.shape, 0), group)
    visible = slots <= positions
    if window is not None:
        visible &= slots > positions - window
    scores = jnp.where(visible, scores, -jnp.inf)

    softmax, weights = softmax.add_scores(scores)
    if int8:  # A stale int8 value is finite, but its scale may not be.
        scales = _for_each_row(scratch.scales[stage, _VALUES])
        weights = jnp.where(weights == 0, 0.0, weights * scales)
    return softmax._replace(
        out=fences.add_matmul(softmax.out, weights.astype(values.dtype), values)
    )


def _widen(pairs: list[tuple[Ref, Ref]]) -> None:
    """Converts each int8 matrix to the 16-bit floats beside it, which hold it exactly."""
    fences.store_operands(
        (wide_band, plgpu.layout_cast(narrow_band[...], MATRIX_LAYOUT).astype(wide.dtype))
        for narrow, wide in pairs
        for narrow_band, wide_band in zip(_bands(narrow), _bands(wide))
    )


def _bands(matrix: Ref) -> list[Ref]:
    """Slices of columns, to be rewritten one at a time. A whole head of 256 would spill registers."""
    return [matrix.at[:, pl.ds(start, _BAND)] for start in range(0, matrix.shape[1], _BAND)]


def _zero_stale_values(
    values: Ref, page_start: jax.Array, item: WorkItems, window: int | None
) -> None:
    """Clears the slots that no token of the tile sees, since a NaN survives a weight of zero."""
    start = 0 if window is None else item.first_position - window + 1
    end = item.first_position + item.token_count

    @pl.when((page_start < start) | (page_start + PAGE_SIZE > end))
    def _() -> None:
        slots = page_start + _iota((PAGE_SIZE, _BAND), 0)
        seen, zero = (start <= slots) & (slots < end), jnp.zeros((), values.dtype)
        fences.store_operands((band, jnp.where(seen, band[...], zero)) for band in _bands(values))


def _iota(shape: tuple[int, ...], axis: int) -> Any:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), MATRIX_LAYOUT)


def _for_each_row(scales: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(scales, (ROWS, PAGE_SIZE), (1,))
