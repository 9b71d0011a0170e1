"""The real TPU compiler, with no TPU."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.tpu.plans import CONFIGURATIONS
from jetllama import EngineConfig
from jetllama.analysis.chips import find_topology
from jetllama.analysis.compiled import inspect
from jetllama.analysis.plan import compile_and_inspect
from jetllama.engine import page_programs, programs
from jetllama.engine.layout import Layout
from jetllama.engine.loading.memory import fits_full_batch
from jetllama.kernels.batch import Batch
from jetllama.kernels.tpu.backend import TpuBackend
from jetllama.models.presets import find_preset
from tests.compiling import needs_libtpu
from tests.processes import jetllama

pytestmark = [
    pytest.mark.optimized,
    pytest.mark.slow,
    needs_libtpu,
]


def two_layers(model, size, topology, batch, int8, **flags):
    flags = {"quantize_weights": int8, "quantize_kv_cache": int8, "max_cache_length": 2048, **flags}
    cut = replace(find_preset(model, size), layers=2)
    return Layout.of(EngineConfig(batch_size=batch, **flags), cut, None, find_topology(topology)[1])


def assert_clean(found):
    assert (found.cache_copies, found.dequantized_weights, found.all_gathers) == (0, 0, 0)
    assert (
        found.all_reduces <= 2 * 2 + 4 and found.temp_bytes < 512 << 20 and found.pallas_calls >= 4
    )


@pytest.mark.parametrize("configuration", CONFIGURATIONS, ids=str)
def test_decode_and_prefill_compile_clean(configuration):
    layout = two_layers(*configuration)
    decode = layout.token_buckets[[n >= layout.sequences for n in layout.token_buckets].index(True)]
    for size in (decode, layout.token_buckets[-1]):
        compiled = programs.lower_forward(layout, size).compile()
        assert_clean(inspect(compiled, layout))
    model, each = (
        layout.model,
        layout.model.head_dim + 4 if layout.int8_cache else 2 * layout.model.head_dim,
    )
    bare = (
        2
        * model.layers
        * model.kv_heads
        * layout.sequences
        * 2048
        * each
        / layout.partition.devices
    )
    hidden = size * model.embed * 2
    assert bare <= compiled.memory_analysis().alias_size_in_bytes - hidden <= 1.02 * bare


@pytest.mark.parametrize(
    ("lowering", "size"), [(page_programs.lower_insert, 4), (page_programs.lower_copy_page, 0)]
)
def test_page_copies_update_the_kv_cache_in_place(lowering, size):
    found = compile_and_inspect(two_layers("llama-3", "8b", "v5e-8", 256, True), lowering, size)
    assert found.cache_copies == 0 and found.temp_bytes < 1 << 20


@pytest.mark.parametrize(
    ("scheme", "topology", "size"),
    [
        ("int8_blockwise", "v5e-8", 512),
        ("int4_blockwise", "v5e-8", 8),
        ("int4_blockwise", "v4-8", 512),
        ("fp8_e4m3", "v5e-8", 8),
        ("fp8_e5m2", "v6e-8", 512),
    ],
)
def test_no_scheme_is_dequantized_in_hbm(scheme, topology, size):
    layout = two_layers("llama-3", "8b", topology, 64, True, quantize_type=scheme)
    assert_clean(compile_and_inspect(layout, programs.lower_forward, size))


@pytest.mark.parametrize("topology", ["v4-8", "v5p-8", "v7x-8"])
@pytest.mark.parametrize("int8", [False, True])
def test_the_step_compiles_for_the_larger_chips(topology, int8):
    layout = two_layers("llama-3", "8b", topology, 128, int8)
    assert_clean(compile_and_inspect(layout, programs.lower_forward, 512))


@pytest.mark.parametrize(
    ("topology", "heads", "kv_heads", "head_dim", "dtype", "int8", "page_size"),
    [
        ("v4-8", 16, 8, 256, "bfloat16", True, 128),
        ("v4-8", 40, 40, 128, "float32", False, 128),
        ("v5e-1", 9, 3, 64, "bfloat16", False, 512),
        ("v6e-1", 28, 4, 128, "bfloat16", True, 512),
        ("v7x-8", 32, 1, 96, "bfloat16", True, 128),
    ],
)
def test_attention_compiles_with_a_window_and_a_cap(
    topology, heads, kv_heads, head_dim, dtype, int8, page_size
):
    """On one chip, where it has the most heads to fit in VMEM."""
    backend, mesh = TpuBackend(np.dtype(dtype)), Mesh(find_topology(topology)[1][:1], ("chip",))
    attend = partial(backend.attend, window=1000, softcap=50.0)
    on_chip = jax.shard_map(attend, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    arguments = (
        jax.ShapeDtypeStruct((320, heads + 2 * kv_heads, head_dim), dtype),
        jax.ShapeDtypeStruct((320, head_dim), "float32"),
        backend.page_shapes(256, kv_heads, page_size, head_dim, int8),
        Batch.pack([], 320, 64, 8),
    )
    placed = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(mesh, P())),
        arguments,
    )
    compiled = jax.jit(on_chip, donate_argnums=2).lower(*placed).compile()
    assert compiled.as_text().count("tpu_custom_call") == 3


def test_the_step_is_clean_with_drafts_on():
    """Beams, drafts and masks are data: they add only the page copy to the programs."""
    layout = two_layers("llama-3", "8b", "v5e-8", 4, True, speculative_tokens=7)
    assert_clean(compile_and_inspect(layout, programs.lower_forward, layout.sample_rows))
    assert compile_and_inspect(layout, programs.lower_sample, layout.sample_rows).cache_copies == 0


def test_405b_compiles_for_a_slice_of_several_hosts_that_it_fits():
    chip, devices, _ = find_topology("v5p-16")
    cut = two_layers("llama-3.1", "405b", "v5p-16", 128, True)
    whole = replace(cut, partition=replace(cut.partition, config=find_preset("llama-3.1", "405b")))
    assert len({device.process_index for device in devices}) == 2 and fits_full_batch(
        whole, chip.memory
    )
    assert_clean(compile_and_inspect(cut, programs.lower_forward, 128))


def test_the_inspection_can_see_each_fault():
    layout = two_layers("llama-3", "8b", "v5e-1", 64, True)

    def wasteful(weight, pages):
        return weight.dequantize(), pages.values + 1

    arguments = layout.abstract_weights.layers[0].mlp.down.weight, layout.abstract_kv_cache[0]
    found = inspect(jax.jit(wasteful).lower(*arguments).compile(), layout)
    assert (found.cache_copies, found.dequantized_weights) == (1, 1)


def test_a_full_model_from_the_command_line():
    flags = "--model=llama-3 --size=8b --topology=v5e-8 --batch_size=256 --max_cache_length=2048"
    done = jetllama("plan", *flags.split(), "--quantize_weights", "--quantize_kv_cache", "--json")
    report = json.loads(done.stdout)
    assert report["fits"] and report["largest_batch"] > 256
    assert report["hbm_bytes"] == 15.75 * 2**30
    assert report["weight_bytes"] == pytest.approx(8.03e9 / 8, rel=0.01)
    assert report["cache_bytes"] == 32 * 256 * 2048 * 2 * (128 + 4)
    assert (report["cache_copies"], report["dequantized_weights"], report["all_gathers"]) == (
        0,
        0,
        0,
    )
    assert (
        report["all_reduces"] <= 68
        and report["temp_bytes"] < 512 << 20
        and report["pallas_calls"] >= 64
    )
    assert (
        max(report["sampling"]["temp_bytes"], report["prefill"]["temp_bytes"])
        < report["working_bytes"]
    )
    assert report["ceiling_tokens_per_s"] == pytest.approx(256e3 / 7.8, rel=0.01)
    assert sum(report["floors_ms"].values()) == pytest.approx(7.8, rel=0.01)
