"""Merges the partial results of one split tile, for one KV head and a band of its columns."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jetllama.kernels.gpu import attention_fences as fences
from jetllama.kernels.gpu.attention_fences import Ref
from jetllama.kernels.gpu.attention_plan import ROWS, WorkItems
from jetllama.kernels.gpu.attention_softmax import ROW_LAYOUT, Softmax

COLUMNS = 64
_SPLITS_PER_STEP = 4  # Their loads overlap, and a merge's time is mostly their latency.


def merge_attention(
    merges: Ref, items: WorkItems, partials: Ref, log_sums: Ref, out: Ref, staging: Ref
) -> None:
    first_item, head = merges[lax.axis_index("merge")], lax.axis_index("head")
    columns = pl.ds(lax.axis_index("band") * COLUMNS, COLUMNS)
    group = out.shape[2]

    @pl.when(first_item >= 0)
    def _() -> None:
        item = WorkItems(*(field[first_item] for field in items))

        def load_split(split: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Beyond the last split, this gives the last again with no weight."""
            clamped = jnp.minimum(split, item.split_count - 1)
            rows = pl.ds((item.first_partial + clamped * item.token_count) * group, ROWS)
            result = fences.load(partials.at[head, rows, columns])
            log_sum = fences.load(log_sums.at[first_item + clamped, head], ROW_LAYOUT)
            return result, log_sum + jnp.where(split == clamped, 0.0, -jnp.inf)

        def add_splits(step: jax.Array, softmax: Softmax) -> Softmax:
            splits = [load_split(step * _SPLITS_PER_STEP + i) for i in range(_SPLITS_PER_STEP)]
            for result, log_sum in splits:
                softmax = softmax.add_partial(result.astype(jnp.float32), log_sum)
            return softmax

        steps = lax.div(item.split_count + _SPLITS_PER_STEP - 1, _SPLITS_PER_STEP)
        softmax = lax.fori_loop(0, steps, add_splits, Softmax.empty(COLUMNS))
        fences.write_tokens(
            softmax.result(),
            staging,
            item.token_count,
            lambda token: out.at[item.first_token + token, head, :, columns],
        )
