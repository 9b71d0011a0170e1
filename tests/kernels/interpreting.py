"""Whole models on the TPU's kernels, in Pallas's interpreter."""

from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.pallas import tpu as pltpu

from jetllama.checkpoint_convert.placement import load_model
from jetllama.engine.runner import Runner
from jetllama.kernels.tpu.backend import TpuBackend
from tests import checkpoints as ck

SETTINGS = np.dtype("float32"), pltpu.InterpretParams(uninitialized_memory="nan")


@cache
def _attention(**options):
    return jax.jit(partial(TpuBackend(*SETTINGS).attend, **options))


class SharedAttentionBackend(TpuBackend):
    """Calls attention as a program of its own, which layers and models of one shape then share.

    Compiling attention for the interpreter takes several times as long as all the rest of a step.
    """

    def attend(self, qkv, rotation, pages, batch, *, sinks=None, **options):
        count, _, head_dim = qkv.shape
        heads = qkv.shape[1] - 2 * pages.values.shape[1]
        results = jax.ShapeDtypeStruct((count, heads, head_dim), qkv.dtype), pages
        # The callbacks are ordered, since the interpreter runs one kernel at a time.
        attend = _attention(**options)
        return io_callback(attend, results, qkv, rotation, pages, batch, sinks=sinks, ordered=True)


def load(loader, backend_class=SharedAttentionBackend):
    layout = ck.with_one_size_of_step(loader.layout(jax.devices()[:1]))
    pages = 2 * layout.sequences
    backend = backend_class(*SETTINGS)
    layout = replace(layout, backend=backend, page_size=128, pages=pages)
    # Not through `loader.load`, whose self-test would replace a kernel that is wrong.
    model = load_model(loader.checkpoint, layout.partition, layout.mesh, backend, layout.formats)
    return Runner(layout, model)
