"""`--dtype=auto`."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from jetllama import ConfigError, EngineConfig
from jetllama.engine.dtypes import choose_dtype
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.models.families import find_family
from tests import checkpoints as ck
from tests.checkpoint_convert import gguf_files
from tests.converting import convert
from tests.processes import ROOT


@pytest.mark.parametrize(
    ("family", "stored", "quantized", "on_cpu_gpu_and_tpu"),
    [
        ("llama", "bfloat16", False, "bfloat16 bfloat16 bfloat16"),
        ("llama", "float16", False, "float16 float16 bfloat16"),  # Llama 2 never doubles.
        ("llama", "float32", False, "float32 float32 float32"),
        ("llama", "float32", True, "bfloat16 bfloat16 bfloat16"),
        ("gemma3_text", "float16", False, "float16 bfloat16 bfloat16"),
        ("gpt_neox", "float16", False, "float16 float16 float32"),
        ("gpt_neox", "bfloat16", True, "float16 float16 float32"),
    ],
)
def test_the_choice_on_each_kind_of_device(family, stored, quantized, on_cpu_gpu_and_tpu):
    chosen = [
        choose_dtype(EngineConfig(), find_family(family), platform, stored, quantized)
        for platform in ("cpu", "gpu", "tpu")
    ]
    assert chosen == on_cpu_gpu_and_tpu.split()


def test_a_tpu_refuses_float16():
    with pytest.raises(ConfigError, match="no float16"):
        choose_dtype(EngineConfig(dtype="float16"), find_family("llama"), "tpu", "float16", False)


@pytest.fixture(scope="module")
def half(tiny, tmp_path_factory):
    """A checkpoint whose tensors are float16, though its config says bfloat16."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("half")
    transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float16).save_pretrained(
        folder
    )
    ck.write_tokenizer(folder)
    return ck.edited_copy(folder, tmp_path_factory.mktemp("mislabelled"), dtype="bfloat16")


def test_the_type_is_that_of_the_tensors_in_each_format(half, tiny, tmp_path):
    gguf_files.write(tiny, tmp_path / "m.gguf", kind_of=lambda name: Kind.F16)
    for path in (half, convert(half, tmp_path / "stored"), tmp_path / "m.gguf"):
        assert (
            ModelLoader.open(ck.small_config(path, dtype="auto")).layout().backend.dtype
            == np.float16
        )


@pytest.mark.parametrize("portable", [False, True])
def test_float16_is_nearer_the_oracle_than_bfloat16(half, portable):
    ids = ck.random_ids(45)
    expected = ck.oracle_logits(half, ids)
    auto, bfloat16 = (
        np.abs(ck.our_logits(half, ids, dtype=dtype, portable_kernels=portable) - expected).mean()
        for dtype in ("auto", "bfloat16")
    )
    assert auto < bfloat16 / 4


@pytest.mark.slow
@pytest.mark.optimized
def test_pythia_keeps_its_float32_perplexity_on_default_flags():
    folder = ck.download("EleutherAI/pythia-160m")
    with ck.LLM(folder, tensor_parallel=1) as llm:
        ids = llm.tokenizer.encode((ROOT / "LICENSE").read_text())[:1024]
        (result,) = llm.generate(ids, ck.SamplingParams(max_tokens=0, prompt_logprobs=0))
    logits = ck.oracle_logits(folder, ids)[:-1].astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    expected = logits[np.arange(len(ids) - 1), ids[1:]] - np.log(np.exp(logits).sum(1))
    ours = np.mean([each.logprob for each in result.prompt_logprobs])
    assert np.exp(expected.mean() - ours) == pytest.approx(1, abs=0.005)
