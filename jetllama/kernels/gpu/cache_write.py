"""Writes a step's keys and values into their pages in place, with a thread block for each token.

It uses plain loads and stores and no shared memory, so it needs no fence.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jetllama.kernels.batch import Batch, Pages
from jetllama.quantization.vectors import quantize_vectors

_NO_PAGE = -1
_THREADS = 128  # In a warpgroup.


def supports(head_dim: int, dtype: Any) -> bool:
    """`dtype` is that of the new keys and values, even with int8 pages."""
    return jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16) and head_dim in (64, 128, 256)


def write(kv: jax.Array, pages: Pages, batch: Batch, *, interpret: Any) -> Pages:
    """Caches rotated kv [T, K, 2, D]. Padding rows write nothing."""
    page_size = pages.values.shape[3]
    positions = batch.positions
    page_ids = jnp.asarray(batch.table)[batch.sequence_ids, positions // page_size]
    new = Pages(kv, None) if pages.scales is None else Pages(*quantize_vectors(kv))
    refs = jax.tree.map(jax.new_ref, pages)
    pl.kernel(  # JAX 0.10's `plgpu.kernel` cannot take refs.
        _write_token,
        mesh=plgpu.Mesh(grid=(len(kv),), grid_names=("token",), kernel_name="write_pages"),
        name="write_pages",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret,
    )(jnp.where(batch.live, page_ids, _NO_PAGE), positions % page_size, new, refs)
    written: Pages = jax.tree.map(jax.freeze, refs)
    return written


def _write_token(page_ids: Any, slots: Any, new: Any, pages: Any) -> None:
    token = lax.axis_index("token")
    page, slot = page_ids[token], slots[token]

    @pl.when(page != _NO_PAGE)
    def _() -> None:
        values = new.values[token]
        # The threads share out each head alike. Left to infer it, JAX fails for 3 heads of 64.
        layout = plgpu.Layout.WG_STRIDED(values.shape, vec_size=2 * values.shape[-1] // _THREADS)
        pages.values[page, :, :, slot] = plgpu.layout_cast(values, layout)
        if pages.scales is not None:
            # All are loaded before any is stored, so that the loads overlap.
            scales = {
                index: new.scales[token, *index] for index in np.ndindex(new.scales.shape[1:])
            }
            for index, scale in scales.items():
                pages.scales[page, *index, slot] = scale
