"""Whole steps at real widths, compiled for H100s by XLA and `ptxas`. This needs no card."""

import json
import re
from dataclasses import fields, replace
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest

from jetllama import EngineConfig
from jetllama.analysis.chips import h100_devices
from jetllama.analysis.compiled import inspect
from jetllama.analysis.plan import SlicePlan, compile_and_inspect
from jetllama.engine import page_programs, programs
from jetllama.engine.layout import Layout
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.models.presets import find_preset
from tests.processes import jetllama

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs jetllama[gpu-compiler]"),
]
INT8 = {"quantize_weights": True, "quantize_kv_cache": True}
INT4 = {"quantize_type": "int4_blockwise"}


def layout_of(model, size, cards, **flags):
    """One layer of each kind that the model has."""
    preset = find_preset(model, size)
    windows = tuple(dict.fromkeys(preset.windows))
    cut = replace(preset, layers=max(len(windows), 1), windows=windows)
    config = EngineConfig(batch_size=64, max_cache_length=2048, **flags)
    return Layout.of(config, cut, None, h100_devices(cards))


@pytest.fixture
def spilled_bytes(tmp_path, monkeypatch):
    """What `ptxas` says of each Mosaic kernel that has been compiled."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    return lambda: [
        int(count)
        for report in tmp_path.glob("*.ptxas")
        for count in re.findall(r"(\d+) bytes spill stores", report.read_text())
    ]


@pytest.mark.parametrize(
    ("model", "size", "cards", "flags", "kernels_in_a_layer"),
    [
        ("llama-3", "8b", 1, {}, 3),
        ("llama-3", "8b", 1, INT8, 7),
        ("llama-3", "8b", 1, INT4, 7),
        ("llama-3.3", "70b", 8, INT8, 7),
        ("gemma-3", "4b", 1, {}, 3),
        ("mixtral", "8x7b", 2, INT4, 7),
    ],
)
def test_decode_and_prefill_compile_clean(
    spilled_bytes, capfd, model, size, cards, flags, kernels_in_a_layer
):
    layout = layout_of(model, size, cards, **flags)
    assert (layout.backend.name, layout.partition.devices) == ("gpu", cards)
    for tokens in (64, layout.token_buckets[-1]):
        found = compile_and_inspect(layout, programs.lower_forward, tokens)
        assert (found.cache_copies, found.dequantized_weights, found.all_gathers) == (0, 0, 0)
        assert found.pallas_calls == kernels_in_a_layer * layout.model.layers
        assert found.temp_bytes < 256 << 20
    assert compile_and_inspect(layout, programs.lower_sample, 64).dequantized_weights == 0
    assert set(spilled_bytes()) == {0}
    assert "are spilled" not in capfd.readouterr().err  # XLA logs this of its own kernels.


def test_a_page_goes_to_the_host_and_back_with_no_copy_of_the_cache():
    layout = layout_of("gemma-3", "4b", 2, **INT8)
    for lowering in (page_programs.lower_read_page, page_programs.lower_write_page):
        found = compile_and_inspect(layout, lowering, 1)
        assert (found.cache_copies, found.all_gathers) == (0, 0) and found.temp_bytes < 1 << 20


def test_the_inspection_can_see_each_fault():
    layout = layout_of("llama-3", "8b", 1, **INT4)
    layer, pages = layout.abstract_weights.layers[0], layout.abstract_kv_cache[0]

    def wasteful(weight, pages):
        levels = weight.levels.astype(jnp.bfloat16)
        return levels * 2, pages.values.at[0].set(0)  # The pages are not donated.

    found = inspect(jax.jit(wasteful).lower(layer.attention.qkv.weight, pages).compile(), layout)
    assert found.cache_copies >= 1 and found.dequantized_weights == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA stores the dequantized weight")
def test_the_portable_backend_copies_no_cache_and_stores_no_weight_either():
    layout = layout_of("llama-3", "8b", 1, **INT4, quantize_kv_cache=True, portable_kernels=True)
    assert type(layout.backend) is PortableBackend
    found = compile_and_inspect(layout, programs.lower_forward, 64)
    assert (found.cache_copies, found.dequantized_weights, found.pallas_calls) == (0, 0, 0)


def test_plan_compiles_a_whole_model_from_the_command_line():
    done = jetllama("plan", "--model=llama-3.2", "--size=1b", "--topology=h100-2", "--json")
    assert done.returncode == 0, done.stderr
    plan = json.loads(done.stdout)
    assert plan.keys() == {field.name for field in fields(SlicePlan)}
    assert (plan["fits"], plan["chips"], plan["missing"]) == (True, 2, None)
    assert (plan["cache_copies"], plan["pallas_calls"], plan["all_reduces"]) == (0, 3 * 16, 33)
    assert "Traceback" not in done.stderr
