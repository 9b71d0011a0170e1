"""On CPU, tokens and logprobs are identical alone, in any batch or chunks, and when cached."""

import json
import os
import subprocess
import sys

import pytest

from jetllama.kernels.cpu import library
from tests import lora_files
from tests.models import families

pytestmark = [pytest.mark.slow, pytest.mark.optimized]
CASES = {
    "llama": {"quantize_weights": True, "quantize_kv_cache": True},
    "qwen3_moe": {"dtype": "bfloat16"},
    "gpt_neox": {"dtype": "float16"},
    "gemma2": {"quantize_type": "int4_blockwise"},
    "qwen3_5_moe_text": {"quantize_weights": True},
}
# XLA adds up a row in another order once an array has 4,096 elements.
SIZES = {"qwen3_moe": {"num_local_experts": 130}, "gpt_neox": {"hidden_size": 288}}


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("invariance")
    folder = families.write(root / "base", request.param, **SIZES.get(request.param, {}))
    targets = ["q_proj", "v_proj", "o_proj"] if "moe" in request.param else "all-linear"
    adapters = {
        f"rank {rank}": str(
            lora_files.write(folder, root / str(rank), r=rank, target_modules=targets)
        )
        for rank in (3, 16)
    }
    return folder, CASES[request.param] | {"lora": adapters}


@pytest.mark.parametrize("instruction_set", library.instruction_sets())
def test_an_answer_does_not_depend_on_its_batch(model, instruction_set):
    folder, flags = model
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.batch_invariance", folder, json.dumps(flags)],
        env=os.environ | {"JETLLAMA_CPU_ISA": instruction_set, "JETLLAMA_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert report["instruction_set"] == instruction_set and report["hits"] > 0
