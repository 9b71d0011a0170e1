"""Whole steps at real widths, lowered for a TPU. This needs no libtpu.

Lowering checks each kernel's blocks and operations, which the interpreter does not, and shows which
buffers are updated in place. Only libtpu can go on to check layouts and memory, as
tests/analysis/test_plan.py has it do.
"""

import re
from dataclasses import replace

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh
from transformers import AutoModel

from jetllama import EngineConfig
from jetllama.engine import page_programs, programs
from jetllama.engine.layout import Layout
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.families.gemma3 import GEMMA3
from jetllama.models.presets import find_preset
from jetllama.quantization import schemes
from tests.models import families
from tests.presets import one_period

pytestmark = pytest.mark.slow
V5E = AbstractDevice("TPU v5 lite", num_cores=1, platform="tpu")
ATTENTION_KERNELS = {"write_pages", "decode_attention", "prefill_attention"}


@pytest.fixture(autouse=True)
def lower_for_tpu(monkeypatch):
    """Changes the target platform, and leaves the programs' donation and shardings as they are."""
    lower = jax.stages.Traced.lower
    monkeypatch.setattr(
        jax.stages.Traced, "lower", lambda traced: lower(traced, lowering_platforms=("tpu",))
    )
    # Choosing compiler options takes real devices, and lowering does not use the options.
    monkeypatch.setattr(programs, "_tpu_compiler_options", lambda layout: None)


def one_layer(model, size):
    return replace(find_preset(model, size), layers=1)


def on_v5e_8(model, imported=None, **flags):
    flags = {"quantize_kv_cache": True, **flags}
    config = EngineConfig(batch_size=64, max_cache_length=2048, **flags)
    layout = Layout.of(config, model, None, jax.devices(), imported)
    mesh = AbstractMesh((layout.partition.devices,), layout.mesh.axis_names, abstract_device=V5E)
    return replace(layout, mesh=mesh, backend=TpuBackend(layout.backend.dtype), page_size=128)


def kernels_of(layout, tokens):
    """The names of the Pallas kernels in a step."""
    step = programs.lower_forward(layout, tokens).as_text()
    step += programs.lower_sample(layout, layout.sample_rows).as_text()
    return set(re.findall(r'kernel_name = "(\w+)"', step))


def aliased_results(lowered):
    """The indices of the results that reuse a donated argument's buffer, in argument order."""
    return [int(index) for index in re.findall(r"tf\.aliasing_output = (\d+)", lowered.as_text())]


@pytest.mark.parametrize("int8", [False, True], ids=["bf16", "int8"])
def test_the_forward_pass_updates_the_kv_cache_in_place(int8):
    layout = on_v5e_8(replace(find_preset("llama-3", "8b"), layers=2), quantize_kv_cache=int8)
    lowered = programs.lower_forward(layout, 64)
    arrays_per_layer = 2 if int8 else 1  # An int8 cache has scales too.

    (weights, kv_cache, *_), _ = lowered.args_info
    assert [leaf.donated for leaf in jax.tree.leaves(kv_cache)] == [True] * 2 * arrays_per_layer
    assert not any(leaf.donated for leaf in weights)
    # The results are each layer's KV cache, and then the hidden states.
    assert aliased_results(lowered) == list(range(2 * arrays_per_layer + 1))

    # The layers share one write kernel. Its results must alias its last operands, the KV cache.
    (write,) = [line for line in lowered.as_text().splitlines() if '"write_pages"' in line]
    operands = re.search(r"@tpu_custom_call\((.*?)\)", write)[1].split(",")
    aliased = [int(index) for index in re.findall(r"operand_index = (\d+)", write)]
    assert aliased == list(range(len(operands)))[-arrays_per_layer:]


@pytest.mark.parametrize(
    "lowering", [page_programs.lower_copy_page, page_programs.lower_write_page]
)
def test_moving_a_page_updates_the_kv_cache_in_place(lowering):
    lowered = lowering(on_v5e_8(one_layer("llama-3", "8b")), 0)
    assert aliased_results(lowered) == [0, 1]  # The int8 values, and their scales.


@pytest.mark.parametrize(("model", "size"), [("gemma-3", "4b"), ("gpt-j", "6b")])
def test_other_families(model, size):
    layout = on_v5e_8(one_layer(model, size), quantize_weights=True)
    assert kernels_of(layout, 64) == ATTENTION_KERNELS


@pytest.mark.parametrize(
    ("model", "size", "kernels"),
    [
        ("phi-4", "mini", ATTENTION_KERNELS),
        ("olmo-3", "7b", ATTENTION_KERNELS),
        ("llama-4", "scout", ATTENTION_KERNELS | {"grouped_matmul"}),
        ("qwen3.5", "0.8b", ATTENTION_KERNELS),
        ("gemma-4", "e2b", ATTENTION_KERNELS),
        ("gpt-oss", "20b", {"write_pages"}),  # Sinks and MXFP4 experts are left to XLA.
    ],
)
def test_each_kind_of_layer_updates_its_cache_in_place(model, size, kernels):
    cut = one_period(model, size)
    layout = on_v5e_8(cut, cut.formats(cut.family.published_scheme))
    lowered = programs.lower_forward(layout, 64)
    assert set(re.findall(r'kernel_name = "(\w+)"', lowered.as_text())) == kernels
    cache_arrays = len(jax.tree.leaves(layout.abstract_kv_cache))
    assert aliased_results(lowered) == list(range(cache_arrays + 1))


def test_experts():
    layout = on_v5e_8(one_layer("mixtral", "8x7b"), quantize_type=schemes.INT4_BLOCKWISE.name)
    assert kernels_of(layout, 512) == ATTENTION_KERNELS | {"blockwise_matmul", "grouped_matmul"}


def test_an_encoder_and_its_pooling(tmp_path):
    model = ModelLoader.open(
        EngineConfig(str(families.write(tmp_path, "modernbert", AutoModel)))
    ).checkpoint.config
    layout = on_v5e_8(replace(model, max_length=2048), quantize_kv_cache=False)
    step = programs.lower_forward(layout, 64).as_text()
    assert set(re.findall(r'kernel_name = "(\w+)"', step)) == {
        "write_pages"
    }  # XLA attends both ways.
    assert programs.lower_pool(layout, 8).out_info.shape == (8, model.embed)


def test_a_vision_tower_and_a_step_with_its_tiles():
    vision = GEMMA3.parse_vision(
        {"vision_config": {"image_size": 896, "patch_size": 14, "num_hidden_layers": 1}}, {}
    )
    layout = on_v5e_8(replace(one_layer("gemma-3", "4b"), vision=vision))
    assert aliased_results(programs.lower_encode_tile(layout, 0)) == [0]
    assert aliased_results(
        programs.lower_forward_with_images(layout, layout.token_buckets[-1])
    ) == [0, 1, 2]


def test_adapters():
    layout = on_v5e_8(one_layer("llama-3", "8b"), quantize_weights=True, max_loras=8)
    assert layout.abstract_adapters and kernels_of(layout, 64) == ATTENTION_KERNELS


@pytest.mark.parametrize(
    ("scheme", "tokens"),
    [(schemes.INT4_BLOCKS_F16, 8), (schemes.INT8_BLOCKS_F16, 512), (schemes.FP8_BLOCKS, 8)],
    ids=lambda each: getattr(each, "name", each),
)
def test_imported_weights_with_reordered_columns_and_a_tied_head(scheme, tokens):
    model = one_layer("llama-3.2", "1b")
    imported = {
        name: schemes.Format(scheme, order="shuffled" if tensor.in_layer else None)
        for name, tensor in model.tensors.items()
        if len(tensor.axes) == 2
    }
    layout = on_v5e_8(model, {**model.formats(None), **imported})
    assert kernels_of(layout, tokens) == ATTENTION_KERNELS | {"blockwise_matmul"}
