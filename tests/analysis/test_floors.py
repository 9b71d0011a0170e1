"""The chips' figures and the floors, on slices that are described without a TPU."""

import json
import re

import jax
import jax.numpy as jnp
import pytest

from jetllama import EngineConfig
from jetllama.analysis.chips import CHIPS, find_topology
from jetllama.analysis.floors import all_reduce_seconds, links_used, step_floors
from jetllama.analysis.plan import plan
from jetllama.engine.layout import SHARDED_SPEC, Layout
from jetllama.models.presets import find_preset
from tests.compiling import needs_libtpu
from tests.processes import jetllama


def llama_8b_int8(topology):
    chip, devices, _ = find_topology(topology)
    config = EngineConfig(
        batch_size=256, max_cache_length=2048, quantize_weights=True, quantize_kv_cache=True
    )
    return Layout.of(config, find_preset("llama-3", "8b"), None, devices), chip


@needs_libtpu
@pytest.mark.parametrize("name", [name for name in CHIPS if name != "h100"])
def test_usable_memory_is_libtpus(name):
    chip, devices, _ = find_topology(f"{name}-8")
    assert round(chip.memory / 2**30, 2) == round(devices[0].device_memory_bytes_limit / 2**30, 2)


def test_a_decode_steps_floors_are_those_worked_out_by_hand():
    floors = step_floors(*llama_8b_int8("v5e-8"), tokens=256, cached_tokens=256 * 1024)
    assert floors.attention == pytest.approx(32 * 256 * 1024 * 264 / 819e9)
    assert floors.all_reduces == pytest.approx(65 * 256 * 4096 * 2 * (14 / 8) / 90e9)
    assert floors.matmuls == pytest.approx(2 * 256 * 6.979e9 / 8 / 197e12, rel=1e-3)
    assert floors.sampling == pytest.approx(2 * 256 * 128256 * 4096 / 8 / 197e12)
    assert floors.total == pytest.approx(7.8e-3, rel=0.01)


def test_one_token_on_one_chip_waits_only_for_memory():
    floors = step_floors(*llama_8b_int8("v6e-1"), tokens=1, cached_tokens=1024)
    assert floors.all_reduces == 0
    assert floors.matmuls == pytest.approx(6.979e9 / 1638e9, rel=0.005)
    assert floors.attention == pytest.approx(32 * 1024 * 8 * 264 / 1638e9)


def test_a_long_prompts_attention_waits_for_the_multiplier():
    scores = 2048 * 2049 // 2
    floors = step_floors(*llama_8b_int8("v5e-8"), 2048, 2048, sampled_rows=1, scores=scores)
    assert floors.attention == pytest.approx(32 * scores * 4 * 4 * 128 / 197e12)
    assert floors.sampling == pytest.approx(128256 * 4096 / 8 / 819e9, rel=0.01)


def test_an_all_reduce_pays_for_its_bytes_and_its_hops():
    assert all_reduce_seconds(2 << 20, 8, CHIPS["v5e"]) == pytest.approx(40.8e-6 + 7e-6, rel=1e-3)
    assert all_reduce_seconds(2 << 20, 1, CHIPS["v5e"]) == 0


@needs_libtpu
@pytest.mark.parametrize("topology", ["v5e-8", "v5e-16", "v5p-16"])
def test_the_links_that_are_charged_are_those_that_the_compiler_uses(topology):
    layout, _ = llama_8b_int8(topology)
    parts = layout.array((256, layout.partition.devices, 4096), jnp.bfloat16, SHARDED_SPEC)
    replicated = layout.array((), jnp.bfloat16).sharding
    program = jax.jit(lambda x: x.sum(1), out_shardings=replicated).lower(parts).compile()
    assert re.findall(r"colors:(\d) phases", program.as_text()) == [str(links_used(layout))]


def test_a_v7x_chip_is_two_devices_and_the_ceiling_is_below_each_resources():
    result = plan(EngineConfig(model="llama-3.1", size="405b"), "tpu7x-8")
    assert (result.chips, result.devices, result.fits) == (4, 8, False)
    assert set(result.ceilings) == {"memory", "compute", "interconnect"}
    assert result.ceiling_tokens_per_s == pytest.approx(16e3 / sum(result.floors_ms.values()))
    assert result.ceiling_tokens_per_s < min(result.ceilings.values())


@pytest.mark.slow
def test_the_command_takes_a_checkpoint_as_a_word_of_its_own(tiny):
    batch = 1 << 30  # It does not fit, so nothing is compiled.
    done = jetllama("plan", tiny, "--topology=v5e-1", f"--batch_size={batch}", "--json")
    expected = plan(EngineConfig(str(tiny), batch_size=batch), "v5e-1")
    report = json.loads(done.stdout)
    assert (report["fits"], report["weight_bytes"]) == (False, expected.weight_bytes)
