"""A real server whose kernels are broken, on each accelerator's backend in its interpreter."""

import json
from urllib.request import Request, urlopen

import pytest

from jetllama import LLM, SamplingParams
from tests.kernels.gpu.interpreter import needs_interpreter
from tests.processes import ROOT, launched
from tests.small_models import write_small_llama

pytestmark = pytest.mark.slow
PROMPT = [5, 9, 200, 17, 33, 71, 8, 150, 41, 99, 12]
FLAGS = {"quantize_type": "int8_blockwise", "batch_size": 1, "max_batch_tokens": 8}
FLAGS |= {"max_cache_length": 64, "dtype": "bfloat16", "tensor_parallel": 1}


@pytest.mark.parametrize("backend", ["tpu", pytest.param("gpu", marks=needs_interpreter)])
def test_the_server_replaces_only_the_broken_kernels_and_gives_the_right_tokens(
    backend, tmp_path, monkeypatch
):
    folder = write_small_llama(tmp_path)
    with LLM(folder, **FLAGS, portable_kernels=True) as llm:
        (expected,) = llm.generate(PROMPT, SamplingParams(max_tokens=3, temperature=0, logprobs=2))
    margins = [
        max(each.top.values()) - min(each.top.values()) for each in expected.outputs[0].logprobs
    ]
    assert min(margins) > 0.1, "rounding must not be able to change a token"

    monkeypatch.chdir(ROOT)
    flags = [f"--{name}={value}" for name, value in FLAGS.items()]
    flags += [folder, "--port=0", "--http_port=0", "--compile_cache_dir="]
    with launched("-m", "tests.engine.self_test.broken_server", backend, *flags) as server:
        server.wait()
        body = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "return_token_ids": True}
        with urlopen(Request(f"{server.url}/v1/completions", json.dumps(body).encode())) as reply:
            assert json.load(reply)["choices"][0]["token_ids"] == expected.token_ids
        with urlopen(f"{server.url}/metrics") as reply:
            metrics = reply.read().decode().splitlines()
        log = server.log
    assert [line for line in metrics if line.startswith("jetllama_kernel_replaced")] == [
        'jetllama_kernel_replaced{kernel="cache_write"} 1.0',
        'jetllama_kernel_replaced{kernel="matmul"} 1.0',
    ]
    wrong, raised = (line for line in log.splitlines() if "failed its test" in line)
    assert f"{backend} cache_write kernel" in wrong and "differ from plain XLA's" in wrong
    assert (
        f"{backend} matmul kernel" in raised and "RuntimeError: Mosaic failed to compile." in raised
    )
    assert f"{backend} kernels on 1 device" in log and "Traceback" not in log
