"""The Pallas kernels' numbers, in Pallas's TPU interpreter. Their legality is in tests/analysis."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from jax.experimental.pallas import tpu as pltpu

from jetllama.engine.source import Source
from jetllama.kernels.backend import Backend
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.scheduler.loop import EngineLoop
from tests import checkpoints as ck
from tests.kernels import cases

pytestmark = pytest.mark.slow
F32, BF16 = np.dtype("float32"), np.dtype("bfloat16")
# Fresh memory is NaN, a DMA lands only when it is waited for, and a stray index raises.
STRICT = pltpu.InterpretParams(uninitialized_memory="nan", dma_execution_mode="on_wait")


@settings(max_examples=10)
@given(cases.ragged(edges=(0, 1, 31, 32, 127, 128, 129), head_dims=(64, 128, 16)))
@example(cases.Ragged([127, 0, 511, 600], [1, 0, 2, 1], 4, 1, 128, F32, True, 0))
@example(cases.Ragged([512, 100], [1, 131], 2, 2, 64, BF16, False, 0))
def test_attention_matches_portable(case):
    ours = case.run(TpuBackend(case.dtype, STRICT))
    assert cases.relative_error(ours, case.run(Backend(case.dtype))) < cases.tolerance(case.dtype)


def test_pages_grow_until_the_table_fits_in_scalar_memory():
    backend = TpuBackend(BF16)
    assert (backend.page_size(256, 2048), backend.page_size(256, 131072)) == (128, 512)


def test_a_whole_model_generates_the_same_tokens(tiny):
    source = Source.open(ck.small_config(tiny, max_batch_tokens=64))
    layout = replace(source.layout(), backend=TpuBackend(F32, STRICT), page_size=128, pages=8)
    loop = EngineLoop(source.load(layout), source.tokenizer())
    prompts = [ck.random_ids(5), ck.random_ids(125)]
    for prompt, tokens in zip(prompts, ck.run_on(loop, prompts, ck.greedy(6))):
        assert tokens == ck.oracle_greedy(tiny, prompt, 6)
