"""A small model through all of the GPU's kernels, beside the portable backend."""

import numpy as np
import pytest

from jetllama import LLM, SamplingParams
from jetllama.engine import layout
from jetllama.engine.loading import model_loader
from jetllama.kernels.gpu.backend import GpuBackend
from tests.kernels.gpu.interpreter import needs_kernels
from tests.small_models import write_small_llama

pytestmark = needs_kernels
# The second prompt is split over steps beside the first's decoding, and its answer starts a page.
PROMPTS = [[5, 9, 200, 17], np.random.default_rng(0).integers(0, 256, 63).tolist()]
PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=2)
FLAGS = {"batch_size": 2, "max_batch_tokens": 64, "max_cache_length": 128, "dtype": "bfloat16"}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, {"quantize_weights": True, "quantize_kv_cache": True}),
        (EXPERTS, {"quantize_type": "int4_blockwise"}),
    ],
)
def test_it_gives_the_same_tokens(tmp_path, monkeypatch, interpret, changes, flags):
    folder = write_small_llama(tmp_path, **changes)
    flags = FLAGS | flags | {"tensor_parallel": 1, "compile_cache_dir": ""}
    with LLM(folder, **flags, portable_kernels=True) as llm:
        expected = llm.generate(PROMPTS, PARAMS)

    monkeypatch.setattr(layout, "backend_for", lambda _, dtype, __: GpuBackend(dtype, interpret))
    # The self-test would hide a wrong kernel, by replacing it.
    monkeypatch.setattr(model_loader, "with_proven_kernels", lambda layout, _: layout)
    with LLM(folder, **flags) as llm:
        assert llm.layout.backend.name == "gpu"
        results = llm.generate(PROMPTS, PARAMS)
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        logprobs = [[step.logprob for step in each.outputs[0].logprobs] for each in (ours, theirs)]
        np.testing.assert_allclose(*logprobs, atol=0.15)
