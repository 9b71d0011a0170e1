"""What the kernels know of the chip, and how those for attention are called."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jetllama.kernels.batch import Pages
from jetllama.kernels.tpu.geometry import SUBLANES
from jetllama.util.arrays import round_up

_MIN_VMEM = 16 << 20  # The VMEM of v4, which the interpreter is also given.
_INTERPRETED_BANDWIDTH = 200 * 10**9  # Low, so that even small tests take several loop trips.
_MAX_RESULT_BYTES = 1 << 20
_MAX_VMEM = 64 << 20  # XLA keeps the rest, to fetch the next matmul's weights into.
# A batch larger than this is padded to a multiple of it, so that a tile of useful size divides it.
_TILE_UNIT = 64


def padded_tokens(tokens: int) -> int:
    return round_up(tokens, _TILE_UNIT if tokens > _TILE_UNIT else SUBLANES)


def tile_size(tokens: int, limit: int) -> int:
    """The largest tile of whole registers that divides `tokens`."""
    tiles = range(SUBLANES, max(limit, SUBLANES) + 1, SUBLANES)
    return max(tile for tile in tiles if tokens % tile == 0)


@dataclass(frozen=True)
class Launch:
    interpret: Any  # False, or Pallas's InterpretParams.
    bounds_checks: bool

    @property
    def cores(self) -> int:
        """Cores per chip: two on v4 and v5p, which split the steps of a grid's `parallel` axis."""
        if self.interpret:
            return int(self.interpret.num_cores_per_device)
        return int(pltpu.get_tpu_info().num_cores)

    @property
    def vmem_bytes(self) -> int:
        """The VMEM that a kernel may use on each core."""
        if self.interpret:
            return _MIN_VMEM
        capacity = int(pltpu.get_tpu_info().vmem_capacity_bytes)
        return capacity if capacity <= _MIN_VMEM else min(capacity * 3 // 4, _MAX_VMEM)

    @property
    def bandwidth(self) -> int:
        """The HBM bandwidth of each core, in bytes per second."""
        if self.interpret:
            return _INTERPRETED_BANDWIDTH
        return int(pltpu.get_tpu_info().mem_bw_bytes_per_second)

    def in_hbm(self, kv_cache: Pages) -> Pages:
        """Pins the cache to HBM. XLA would copy all of a layer's scales to VMEM to read a few."""
        if self.interpret:
            return kv_cache
        pinned: Pages = jax.tree.map(
            lambda array: pltpu.with_memory_space_constraint(array, pltpu.HBM), kv_cache
        )
        return pinned

    def result_in_hbm(self, kv_cache: Pages) -> Pages:
        kind = jax.ShapeDtypeStruct if self.interpret else pltpu.HBM
        shapes: Pages = jax.tree.map(lambda array: kind(array.shape, array.dtype), kv_cache)
        return shapes

    def result(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """An `out_shape` that keeps a small result in VMEM. XLA would pass it on through HBM."""
        is_small = math.prod(shape) * np.dtype(dtype).itemsize <= _MAX_RESULT_BYTES
        has_room = self.vmem_bytes == _MAX_VMEM
        return (pltpu.VMEM if is_small and has_room else jax.ShapeDtypeStruct)(shape, dtype)

    def call(
        self,
        kernel: Callable[..., None],
        *,
        name: str,
        grid: tuple[Any, ...],
        semantics: tuple[str, ...],
        in_specs: list[Any],
        out_specs: Any,
        out_shape: Any,
        scratch: Any,
        aliases: dict[int, int] | None = None,
    ) -> Callable[..., Any]:
        """The kernel is given its work in scalar memory, its inputs, its result and its scratch."""
        return pl.pallas_call(
            kernel,
            out_shape,
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=grid,
                in_specs=in_specs,
                out_specs=out_specs,
                scratch_shapes=[scratch],
            ),
            input_output_aliases=aliases or {},
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=semantics,  # type: ignore[arg-type]
                disable_bounds_checks=not self.bounds_checks,
                vmem_limit_bytes=self.vmem_bytes,
            ),
            interpret=self.interpret,
            name=name,
        )


def manual_dma_specs(kv_cache: Pages) -> Any:
    """The block specs of a KV cache that the kernel reaches by its own DMAs."""
    return jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), kv_cache)
