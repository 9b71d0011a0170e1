"""Safetensors that other tools have quantized."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jetllama import ConfigError
from jetllama.analysis.check.reference import dequantize
from jetllama.engine.loading.model_loader import ModelLoader
from tests import checkpoints as ck
from tests import lora_files
from tests.checkpoint_convert import quantized_files as files
from tests.converting import convert
from tests.models import families

IDS = ck.random_ids(45)
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
GROUPS = {"strategy": "group", "group_size": 32}
FLOAT = {"num_bits": 8, "type": "float"}
CASES = {  # A writer and its settings, and our scheme for them.
    "awq": (files.awq, AWQ, "int4_blocks_f16"),
    "gptq": (files.gptq(), GPTQ, "int4_blocks_f16"),
    "gptq, act-order": (files.gptq(shuffled=True), GPTQ | {"desc_act": True}, "int4_blocks_f16"),
    "gptq, by row": (files.gptq(size=None), GPTQ | {"group_size": -1}, "int4_blocks_f16"),
    "gptq, 8 bits": (files.gptq(bits=8), GPTQ | {"bits": 8}, "int8_blocks_f16"),
    "gptq 2": (
        files.gptq(zero_point_offset=0),
        GPTQ | {"checkpoint_format": "gptq_v2"},
        "int4_blocks_f16",
    ),
    "Meta's fp8": (files.fp8(), {"quant_method": "fbgemm_fp8"}, "fp8_e4m3"),
    "fp8 tiles": (
        files.fp8((16, 64)),
        {"quant_method": "fp8", "weight_block_size": [16, 64]},
        "fp8_blocks_f32",
    ),
    "w4a16": (*files.compressed_tensors("pack-quantized", num_bits=4, **GROUPS), "int4_blocks_f16"),
    "w4a16, zeros": (
        *files.compressed_tensors("pack-quantized", num_bits=4, symmetric=False, **GROUPS),
        "int4_blocks_f16",
    ),
    "w8a16": (*files.compressed_tensors("pack-quantized", strategy="channel"), "int8_per_channel"),
    "w8a8": (*files.compressed_tensors("int-quantized", strategy="channel"), "int8_per_channel"),
    "fp8 tensor": (
        *files.compressed_tensors("float-quantized", strategy="tensor", **FLOAT),
        "fp8_e4m3",
    ),
    "fp8 block": (
        *files.compressed_tensors(
            "float-quantized", strategy="block", block_structure=[32, 64], **FLOAT
        ),
        "fp8_blocks_f32",
    ),
}


def open_checkpoint(folder):
    checkpoint = ModelLoader.open(ck.small_config(folder)).checkpoint
    checkpoint.open_weights()
    return checkpoint


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_the_tools_own_to_float16s_precision(tiny, tmp_path, case):
    *how, scheme = CASES[case]
    quantized, reference = files.write(tiny, tmp_path, *how)
    checkpoint, dequantized = open_checkpoint(quantized), load_file(reference / "model.safetensors")
    assert checkpoint.scheme == scheme
    for name in ("0.query", "1.value", "1.down"):
        expected = dequantized[checkpoint.config.tensors[name].label].numpy()
        if checkpoint.stored_formats()[name].order:
            expected = expected[:, checkpoint.column_order(name)]
        for index in (checkpoint.whole(name), (slice(3, 29), slice(32, 96))):
            ours = checkpoint.read(name, index)
            assert ours.scheme.name == scheme
            assert (
                np.abs(dequantize(ours) - expected[index]).max() <= 2**-10 * np.abs(expected).max()
            )


@pytest.mark.parametrize("case", ["awq", "gptq, act-order", "w8a8", "fp8 block"])
def test_they_run_shard_and_convert(tiny, tmp_path, case):
    quantized, reference = files.write(tiny, tmp_path, *CASES[case][:2])
    direct = ck.our_logits(quantized, IDS)
    assert ck.mean_kl(ck.oracle_logits(reference, IDS), direct) < 1e-5
    for source, flags in (
        (quantized, {"tensor_parallel": 4, "portable_kernels": True}),
        (convert(quantized, tmp_path / "out"), {"tensor_parallel": 2}),
    ):
        assert np.abs(ck.our_logits(source, IDS, **flags) - direct).max() < 1e-3


def test_an_adapter_runs_over_reordered_columns(tiny, tmp_path):
    quantized, reference = files.write(tiny, tmp_path, *CASES["gptq, act-order"][:2])
    adapter = lora_files.write(reference, tmp_path / "adapter")
    ours = ck.our_logits(quantized, IDS, adapter, tensor_parallel=2)
    assert ck.mean_kl(lora_files.logits(reference, adapter, IDS), ours) < 1e-5


@pytest.mark.parametrize("case", ["gpt_neox", "mixtral"])
def test_fused_tensors_and_experts_are_read(tmp_path, case):
    sizes = {"hidden_size": 192, "intermediate_size": 128, "initializer_range": 0.05}
    base = families.write(tmp_path / "base", case, **sizes)
    quantized, reference = files.write(base, tmp_path, files.awq, AWQ)
    ours = ck.our_logits(quantized, IDS, tensor_parallel=2)
    assert ck.mean_kl(families.oracle_logits(reference, IDS), ours) < 1e-5


def test_quantize_weights_takes_in_what_the_tool_left_out(tiny, tmp_path):
    quantized, _ = files.write(tiny, tmp_path, files.awq, AWQ)
    for wanted, scheme in ((None, None), (True, "int8_per_channel")):
        head = (
            ModelLoader.open(ck.small_config(quantized, quantize_weights=wanted))
            .layout()
            .formats["head"]
        )
        assert (head.scheme and head.scheme.name) == scheme
    logits = ck.our_logits(quantized, IDS, quantize_weights=True)
    assert 0 < ck.mean_kl(ck.our_logits(quantized, IDS), logits) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method=bitsandbytes"),
        (AWQ | {"version": "gemv"}, "version=gemv"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format=marlin"),
        (GPTQ | {"group_size": 16}, "group_size=16"),
        (GPTQ | {"group_size": 32}, r"q_proj has qzeros as I32 \(2, 16\)"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "fp8"}, "no tensor is quantized so"),
    ],
)
def test_what_cannot_be_read_is_named(tiny, tmp_path, settings, message):
    quantized, _ = files.write(tiny, tmp_path, files.gptq(), settings)
    with pytest.raises(ConfigError, match=message):
        open_checkpoint(quantized)


def test_a_bias_of_zeros_is_passed_over_and_false_groups_are_refused(tiny, tmp_path):
    quantized, _ = files.write(tiny, tmp_path, files.gptq(), GPTQ)
    file, module = quantized / "model.safetensors", "model.layers.0.mlp.up_proj"
    tensors = {label: each.clone() for label, each in load_file(file).items()}
    save_file(tensors | {f"{module}.bias": torch.zeros(256)}, file)
    open_checkpoint(quantized)
    save_file(tensors | {f"{module}.g_idx": torch.zeros(128, dtype=torch.int32)}, file)
    with pytest.raises(ConfigError, match="g_idx"):
        open_checkpoint(quantized)
