"""Experts that files hold in one tensor or in many, and gpt-oss's in MXFP4."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jetllama import ConfigError
from jetllama.engine.loading.model_loader import ModelLoader
from tests import checkpoints as ck
from tests.converting import convert
from tests.models import families

IDS = ck.random_ids(45)
FILE = "model.safetensors"


def unstacked(label, stacked, transposed):
    experts, name = label.rsplit(".", 1)
    for index, matrix in enumerate(stacked.swapaxes(1, 2) if transposed else stacked):
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for each, part in zip(names, np.split(matrix, len(names))):
            yield f"{experts}.{index}.{each}.weight", np.ascontiguousarray(part)


@pytest.mark.parametrize("case", ["llama4_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("stacked", [True, False])
def test_experts_load_stacked_or_apart(tmp_path, case, stacked):
    folder = families.write(tmp_path, case)
    expected = families.oracle_logits(folder, IDS)
    tensors = {}
    for label, tensor in ck.oracle(folder).state_dict().items():
        if ".experts." in label and not stacked:
            tensors.update(unstacked(label, tensor.numpy(), transposed=case == "llama4_text"))
        else:
            tensors[label] = tensor.numpy().copy()
    ck.oracle.cache_clear()
    save_file(tensors, folder / FILE)
    assert np.abs(ck.our_logits(folder, IDS) - expected).max() < 1e-3


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A checkpoint as gpt-oss is published, and the same with the weights that `transformers` reads."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    root, rng = tmp_path_factory.mktemp("mxfp4"), np.random.default_rng(0)
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 4}
    plain = families.write(root / "plain", "gpt_oss", **sizes)
    packed = shutil.copytree(plain, root / "packed")
    floats, nibbles = load_file(plain / FILE), load_file(plain / FILE)
    for label in [each for each in floats if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = nibbles.pop(label).shape
        blocks = rng.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
        scales = rng.integers(120, 124, blocks.shape[:3], np.uint8)
        nibbles |= {f"{label}_blocks": blocks, f"{label}_scales": scales}
        pair = map(torch.tensor, (blocks, scales))
        floats[label] = convert_moe_packed_tensors(*pair, dtype=torch.float32).numpy()
    save_file(floats, plain / FILE, {"format": "pt"})
    save_file(nibbles, packed / FILE)
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


@pytest.mark.parametrize(
    "flags", [{}, {"tensor_parallel": 2}, {"tensor_parallel": 2, "portable_kernels": True}], ids=str
)
def test_mxfp4_gives_the_logits_of_transformers(mxfp4, flags):
    packed, plain = mxfp4
    ours = ck.our_logits(packed, IDS, **flags)
    assert np.abs(ours - families.oracle_logits(plain, IDS)).max() < 1e-3


def test_mxfp4_keeps_its_four_bits_when_converted_and_served(mxfp4, tmp_path):
    packed, plain = mxfp4
    stored = convert(packed, tmp_path)
    formats = ModelLoader.open(ck.small_config(stored)).formats()
    assert formats["1.gate_3"].scheme.name == "mxfp4" and formats["1.query"].scheme is None
    ours = ck.our_logits(stored, IDS, dtype="bfloat16")
    assert ck.mean_kl(families.oracle_logits(plain, IDS), ours) < 0.02


def test_a_scale_that_is_not_a_number_is_refused(mxfp4, tmp_path):
    damaged = shutil.copytree(mxfp4[0], tmp_path / "damaged")
    tensors = load_file(damaged / FILE)
    tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 5, 1] = 255
    save_file(tensors, damaged / FILE)
    with pytest.raises(ConfigError, match="down_proj has scales that are not numbers"):
        ck.our_logits(damaged, IDS)
