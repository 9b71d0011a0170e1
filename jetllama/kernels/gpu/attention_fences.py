"""Every fence and wait of the attention kernels, since the interpreter cannot check them.

Threads reach shared memory in one way, and the copy engine (TMA) and tensor cores in another,
asynchronous one. `commit_smem` orders the first before the second, and then joins the four warps.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jetllama.kernels.gpu.attention_plan import ROWS

Ref: TypeAlias = Any
_load: Any = plgpu.load
if "idx" in inspect.signature(_load).parameters:  # JAX 0.10 requires an index.
    _load = partial(_load, idx=...)


def store_operands(stores: Iterable[tuple[Ref, jax.Array]]) -> None:
    """Stores each value in shared memory, where the next asynchronous operation will see it."""
    for smem, value in stores:
        smem[...] = value
    plgpu.commit_smem()


def start_loads(copies: Sequence[tuple[Ref, Ref]], barrier: Ref) -> None:
    """Starts each copy from global to shared memory. The barrier must expect one arrival for each.

    The fence comes first because threads may just have read what the copies will overwrite.
    """
    plgpu.commit_smem()
    for source, destination in copies:
        plgpu.copy_gmem_to_smem(source, destination, barrier)


def wait_for_loads(barrier: Ref) -> None:
    """Call this exactly once for each `start_loads`, since a barrier tracks only its parity."""
    plgpu.barrier_wait(barrier)


def matmul(a: Ref, b: Ref) -> Any:
    """a @ b in float32. Reading the accumulator waits, so both operands are free afterwards."""

    def multiply(accumulator: Ref) -> Any:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.WGMMAAccumulatorRef((a.shape[0], b.shape[1]), jnp.float32))


def add_matmul(total: jax.Array, a: jax.Array, b: Ref) -> Any:
    """total + a @ b, in total's registers. Leaving `run_state` waits, so b is free afterwards."""
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(
        plgpu.WGMMAAccumulatorRef.init(total)
    )


def staging_type(columns: int, dtype: Any) -> Any:
    """Shared memory for `write_tokens`. It is row-major, so a copy can start at any row."""
    if not hasattr(plgpu, "store"):  # JAX 0.10 does not swizzle it unasked.
        return plgpu.SMEM((ROWS, columns), dtype)
    return plgpu.SMEM((ROWS, columns), dtype, transforms=(plgpu.TilingTransform((1, columns)),))


def _store_with_bank_conflicts(smem: Ref, value: jax.Array) -> None:
    """JAX 0.12 otherwise searches, for many minutes, for a layout that has none."""
    if hasattr(plgpu, "store"):
        plgpu.store(smem, value, optimized=False)
    else:
        smem[...] = value


def write_tokens(
    rows: jax.Array, staging: Ref, token_count: jax.Array, destination: Callable[[Any], Ref]
) -> None:
    """Writes the rows of a tile's token t to destination(t), and leaves its unused rows behind."""
    _store_with_bank_conflicts(staging, rows.astype(staging.dtype))
    plgpu.commit_smem()

    @pl.loop(0, token_count)
    def _(token: Any) -> None:
        target = destination(token)
        group = target.shape[0]
        plgpu.copy_smem_to_gmem(staging.at[pl.ds(token * group, group)], target)

    plgpu.wait_smem_to_gmem(0)  # A block's shared memory must outlive the copies from it.


def load(gmem: Ref, layout: Any = plgpu.Layout.WGMMA) -> Any:
    """Reads global memory straight into registers, from any row. This needs no fence."""
    return _load(gmem, layout=layout, optimized=False)  # A warp's addresses need not be adjacent.
