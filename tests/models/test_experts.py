"""Expert parallelism: when devices hold whole experts, and that the model is then the same."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jetllama import EngineConfig
from jetllama.analysis.floors import matmul_work
from jetllama.checkpoint_convert.placement import load_model
from jetllama.engine.layout import Layout, nbytes
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.config import Experts
from jetllama.models.presets import find_preset
from jetllama.models.sharding import choose_partition
from jetllama.quantization.schemes import INT4_BLOCKWISE, SCHEMES
from tests import checkpoints as ck
from tests.checkpoint_convert import quantized_files
from tests.converting import convert
from tests.models import families

IDS = ck.random_ids(45)
QWEN = find_preset("qwen3", "30b-a3b")
MIXTRAL = find_preset("mixtral", "8x7b")
SIZES = {
    "num_local_experts": 8,
    "num_attention_heads": 4,
    "hidden_size": 128,
    "intermediate_size": 128,
    "initializer_range": 0.05,
}


@pytest.mark.parametrize(
    ("model", "devices", "scheme", "whole"),
    [
        (QWEN, 1, INT4_BLOCKWISE, False),
        (QWEN, 2, INT4_BLOCKWISE, False),
        (QWEN, 4, None, False),
        (QWEN, 4, INT4_BLOCKWISE, True),
        (QWEN, 8, None, True),
        (QWEN, 16, INT4_BLOCKWISE, True),  # Slices of 48 columns would cut through blocks.
        (replace(QWEN, experts=Experts(60, 4, 768)), 8, INT4_BLOCKWISE, False),
        (replace(QWEN, experts=Experts(64, 4, 1376)), 2, INT4_BLOCKWISE, True),  # 43 blocks.
        (MIXTRAL, 8, None, False),
        (MIXTRAL, 8, INT4_BLOCKWISE, False),
    ],
)
def test_experts_stay_whole_if_they_divide_and_slices_would_not_suit(model, devices, scheme, whole):
    partition = choose_partition(model, devices, None, scheme)
    assert (partition.devices, partition.expert_parallel) == (devices, whole)


def logits_of_whole_experts(source, devices, **flags):
    flags["tensor_parallel"] = devices
    assert ModelLoader.open(ck.small_config(source, **flags)).layout().partition.expert_parallel
    return ck.our_logits(source, IDS, **flags)


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "granitemoe"])
def test_logits_are_those_of_transformers_before_and_after_conversion(tmp_path, case):
    folder = families.write(tmp_path / "in", case, **SIZES | {"initializer_range": 0.15})
    expected = families.oracle_logits(folder, IDS)
    direct = logits_of_whole_experts(folder, 4, portable_kernels=True)
    stored = logits_of_whole_experts(convert(folder, tmp_path / "out"), 2)
    assert np.abs(direct - expected).max() < 1e-3
    assert np.abs(stored - expected).max() < 1e-3


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("mixtral"), "mixtral", **SIZES)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_logits_of_one_device(mixtral, tmp_path, scheme):
    stored = convert(mixtral, tmp_path, quantize_type=scheme)
    expected = ck.our_logits(stored, IDS)
    for source in (mixtral, stored):
        ours = logits_of_whole_experts(source, 2, quantize_type=scheme)
        assert np.abs(ours - expected).max() < 1e-3


def test_an_imported_checkpoint_gives_the_logits_of_transformers(mixtral, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64}
    imported, reference = quantized_files.write(mixtral, tmp_path, quantized_files.gptq(), settings)
    ours = logits_of_whole_experts(imported, 4)
    assert ck.mean_kl(families.oracle_logits(reference, IDS), ours) < 1e-5


def test_each_device_holds_the_bytes_that_were_planned_for_a_tpu(mixtral):
    loader = ModelLoader.open(
        ck.small_config(mixtral, tensor_parallel=4, quantize_type=INT4_BLOCKWISE.name)
    )
    layout = with_tpu_backend(loader.layout())
    model = load_model(
        loader.checkpoint, layout.partition, layout.mesh, layout.backend, layout.formats
    )
    held = np.zeros(4)
    for leaf in jax.tree.leaves(model):
        for shard in leaf.addressable_shards:
            held[shard.device.id] += shard.data.nbytes
    assert layout.partition.expert_parallel and (held == layout.weight_bytes).all()
    assert jax.tree.structure(model) == jax.tree.structure(layout.abstract_weights)


def with_tpu_backend(layout):
    return replace(layout, backend=TpuBackend(layout.backend.dtype))


def qwen_layer_on_8_chips():
    config = EngineConfig(quantize_type=INT4_BLOCKWISE.name, dtype="bfloat16")
    return with_tpu_backend(Layout.of(config, replace(QWEN, layers=1), None, jax.devices()))


def test_qwens_experts_have_no_padding_on_8_chips():
    mlp = qwen_layer_on_8_chips().abstract_weights.layers[0].mlp
    bytes_per_weight = 1 / 2 + (2 + 2) / 32  # A scale and an offset for each block.
    assert nbytes((mlp.gate_and_up, mlp.down)) == 128 * 3 * 768 * 2048 * bytes_per_weight


def test_the_floors_charge_a_chip_for_its_share_of_the_experts():
    layout = qwen_layer_on_8_chips()
    attention = 2048 * 128 * (4 + 1 + 1 + 4)  # The heads of queries, keys, values and outputs.
    router, expert = 128 * 2048, 3 * 768 * 2048
    one_token = matmul_work(layout, 1)
    assert one_token.flops == 2 * (attention + router + expert)  # 8 chosen experts on 8 chips.
    held = nbytes(layout.abstract_weights.layers) / 8
    share_read = (attention + router + expert) / (attention + router + 16 * expert)
    assert one_token.bytes_read == pytest.approx(held * share_read)
    assert matmul_work(layout, 4096).bytes_read == pytest.approx(held)
