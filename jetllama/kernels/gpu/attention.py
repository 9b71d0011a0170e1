"""Ragged paged attention on Hopper. Pages are [pages, K, 2, 64, D], and scales [pages, K, 2, 64].

attention_plan.py divides the batch into work items, attention_kernel.py attends for each, and
attention_merge.py joins the items that share a long sequence.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jetllama.kernels.batch import Batch, Pages
from jetllama.kernels.gpu import attention_fences, attention_kernel, attention_merge, attention_plan
from jetllama.kernels.gpu.attention_plan import ROWS, Plan

PAGE_SIZE = attention_plan.PAGE_SIZE


def supports(head_dim: int, group: int, dtype: Any) -> bool:
    """`group` is the query heads for each KV head. `dtype` is the queries', even with int8 pages."""
    is_16_bit = jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)
    return is_16_bit and head_dim in (64, 128, 256) and 1 <= group <= ROWS


def attend(
    q: jax.Array,
    pages: Pages,
    batch: Batch,
    *,
    window: int | None,
    softcap: float | None,
    interpret: Any,
) -> jax.Array:
    """Attends with rotated q [T, H, D], as `Backend.attend` does once the pages are written."""
    size, heads, head_dim = q.shape
    kv_heads = pages.values.shape[1]
    group = heads // kv_heads
    plan = attention_plan.plan_work(batch, kv_heads, group, window)
    item_count = len(plan.items.sequence)

    # A tile's rows are consecutive here. ROWS of them are always read, hence the padding.
    queries = q.reshape(size, kv_heads, group, head_dim).swapaxes(0, 1)
    queries = jnp.pad(queries.reshape(kv_heads, -1, head_dim), ((0, 0), (0, ROWS), (0, 0)))
    out, partials, log_sums = _kernel(
        "paged_attention",
        partial(attention_kernel.paged_attention, window=window, softcap=softcap),
        out_type=(
            jax.ShapeDtypeStruct((size, kv_heads, group, head_dim), q.dtype),
            jax.ShapeDtypeStruct((kv_heads, plan.max_partials * group + ROWS, head_dim), q.dtype),
            jax.ShapeDtypeStruct((item_count, kv_heads, ROWS), jnp.float32),
        ),
        scratch_types=attention_kernel.scratch_types(head_dim, q.dtype, pages.scales is not None),
        grid={"item": item_count, "head": kv_heads},
        interpret=interpret,
    )(queries, pages, _page_table(batch, pages), plan.items)
    if len(plan.merges):
        out = _merge(plan, partials, log_sums, out, interpret)
    return jnp.reshape(out, q.shape)


def _page_table(batch: Batch, pages: Pages) -> jax.Array:
    """A copy of the table, made once in a step, in which no entry is outside the cache.

    Given the table itself, XLA would hand the kernel an unaligned pointer into the batch's buffer.
    """
    return jnp.clip(batch.table, 0, len(pages.values) - 1)


def _merge(
    plan: Plan, partials: jax.Array, log_sums: jax.Array, out: jax.Array, interpret: Any
) -> jax.Array:
    """Fills in the tokens of `out` whose tiles were split, in place."""
    _, kv_heads, _, head_dim = out.shape
    columns = attention_merge.COLUMNS
    out_ref = jax.new_ref(out)
    _kernel(
        "merge_attention",
        attention_merge.merge_attention,
        out_type=(),
        scratch_types=attention_fences.staging_type(columns, out.dtype),
        grid={"merge": len(plan.merges), "head": kv_heads, "band": head_dim // columns},
        interpret=interpret,
    )(plan.merges, plan.items, partials, log_sums, out_ref)
    return jax.freeze(out_ref)


def _kernel(
    name: str,
    body: Callable[..., None],
    *,
    out_type: Any,
    scratch_types: Any,
    grid: dict[str, int],
    interpret: Any,
) -> Any:
    """Like `plgpu.kernel`, which in JAX 0.10 cannot take refs. The scratch is body's last argument."""

    def with_scratch(*refs: Any) -> None:
        pl.run_scoped(partial(body, *refs), scratch_types)

    return pl.kernel(
        with_scratch,
        out_type=out_type,
        mesh=plgpu.Mesh(grid=tuple(grid.values()), grid_names=tuple(grid), kernel_name=name),
        name=name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )
