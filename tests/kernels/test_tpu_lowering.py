"""Whole steps at real widths, lowered for a TPU. This needs no libtpu.

Lowering checks each kernel's blocks and operations, which the interpreter does not. Only libtpu can
go on to check layouts and memory, as tests/analysis/test_plan.py has it do.
"""

import re
from dataclasses import replace

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from jetllama import EngineConfig
from jetllama.engine import programs
from jetllama.engine.layout import Layout
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.presets import find_preset
from jetllama.quantization import schemes

pytestmark = pytest.mark.slow
V5E = AbstractDevice("TPU v5 lite", num_cores=1, platform="tpu")
ATTENTION_KERNELS = {"write_pages", "decode_attention", "prefill_attention"}


@pytest.fixture(autouse=True)
def lower_for_tpu(monkeypatch):
    def lower(function, arguments, *_):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))

    monkeypatch.setattr(programs, "_lower", lower)
    monkeypatch.setattr(programs, "_alternating", lambda layout: None)


def one_layer(model, size):
    return replace(find_preset(model, size), layers=1)


def on_v5e_8(model, imported=None, **flags):
    config = EngineConfig(batch_size=64, max_cache_length=2048, quantize_kv_cache=True, **flags)
    layout = Layout.of(config, model, None, jax.devices(), imported)
    mesh = AbstractMesh((layout.partition.devices,), layout.mesh.axis_names, abstract_device=V5E)
    return replace(layout, mesh=mesh, backend=TpuBackend(layout.backend.dtype), page_size=128)


def kernels_of(layout, tokens):
    """The names of the Pallas kernels in a step."""
    step = programs.lower_forward(layout, tokens).as_text()
    step += programs.lower_sample(layout, layout.sample_rows).as_text()
    return set(re.findall(r'kernel_name = "(\w+)"', step))


@pytest.mark.parametrize(("model", "size"), [("gemma-3", "4b"), ("gpt-j", "6b")])
def test_other_families(model, size):
    layout = on_v5e_8(one_layer(model, size), quantize_weights=True)
    assert kernels_of(layout, 64) == ATTENTION_KERNELS


def test_experts():
    layout = on_v5e_8(one_layer("mixtral", "8x7b"), quantize_type=schemes.INT4_BLOCKWISE.name)
    assert kernels_of(layout, 512) == ATTENTION_KERNELS | {"blockwise_matmul", "grouped_matmul"}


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
