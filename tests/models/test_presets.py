"""The presets against their published checkpoints, and compiled for H100s with no card."""

import math
from importlib.util import find_spec

import jax
import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from jetllama import EngineConfig
from jetllama.analysis.chips import find_topology, h100_devices
from jetllama.analysis.plan import compile_and_inspect
from jetllama.engine import programs
from jetllama.errors import ConfigError
from jetllama.models.presets import check_preset, find_preset
from tests.presets import layout_as_published, one_period

GPT_OSS_20B_FILE_BYTES = 13.76e9


@pytest.mark.parametrize(
    ("model", "size", "parameters"),
    [
        ("llama-4", "scout", 107_769_861_120),
        ("llama-4", "maverick", 400_711_848_960),
        ("ministral", "8b", 8_019_808_256),
        ("ministral-3", "8b", 8_489_553_920),
        ("mistral-3", "24b", 23_572_403_200),
        ("qwen3.5", "0.8b", 752_393_024),
        ("qwen3.5", "9b", 8_953_803_264),
        ("qwen3.5", "35b-a3b", 34_660_610_688),
        ("phi-4", "mini", 3_836_021_760),
        ("phi-4", "14b", 14_659_507_200),
        ("olmo-2", "7b", 7_298_617_344),
        ("olmo-3", "7b", 7_298_011_136),
        ("gpt-oss", "20b", 20_914_757_184),
        ("gpt-oss", "120b", 116_829_156_672),
        ("gpt-2", "124m", 124_439_808),
    ],
)
def test_presets_have_the_published_parameter_counts(model, size, parameters):
    """The counts are of the text model alone."""
    assert find_preset(model, size).parameters == parameters


@pytest.mark.parametrize(
    ("size", "parameters"),
    [
        ("e2b", 4_628_569_344),
        ("e4b", 7_463_013_376),
        ("26b-a4b", 25_233_141_760),
        ("31b", 30_697_345_280),
    ],
)
def test_gemma_4_presets_have_the_published_parameter_counts(size, parameters):
    """A matrix that gives both keys and values counts once, and a layer's scale is only a buffer."""
    preset = find_preset("gemma-4", size)
    stored = {(each.label, each.view): preset.shape(name) for name, each in preset.tensors.items()}
    assert sum(map(math.prod, stored.values())) == parameters + preset.layers


def test_presets_that_differ_only_in_their_experts_are_told_apart():
    maverick = find_preset("llama-4", "maverick")
    check_preset(maverick, "llama-4", "maverick")
    with pytest.raises(ConfigError, match="is not llama-4 scout"):
        check_preset(maverick, "llama-4", "scout")


def test_scouts_rope_with_no_ramp_has_the_frequencies_of_transformers():
    published = {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 16.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 1.0,
        "original_max_position_embeddings": 8192,
    }
    config = transformers.Llama4TextConfig(rope_parameters=published)
    expected, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    rotation = find_preset("llama-4", "scout").rope.rotation(np.array([1]), config.head_dim)
    cosines, sines = np.split(rotation[0], 2)
    np.testing.assert_allclose(np.arctan2(sines, cosines), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("topology", "backend"), [(None, "cpu"), ("h100", "gpu"), ("v5e-1", "tpu")]
)
def test_gpt_oss_takes_about_as_much_memory_as_its_files(topology, backend):
    devices = find_topology(topology).devices if topology else jax.devices()[:1]
    layout = layout_as_published(EngineConfig(), find_preset("gpt-oss", "20b"), devices)
    assert layout.backend.name == backend
    assert layout.weight_bytes == pytest.approx(GPT_OSS_20B_FILE_BYTES, rel=0.1)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs jetllama[gpu-compiler]")
@pytest.mark.parametrize(
    ("model", "size", "cards"),
    [
        pytest.param("llama-4", "scout", 8, id="chunks and a shared expert"),
        pytest.param("gpt-oss", "20b", 1, id="sinks and mxfp4 experts"),
        pytest.param("qwen3.5", "0.8b", 1, id="recurrent states"),
        pytest.param("gemma-4", "e2b", 1, id="shared caches and wide heads"),
    ],
)
def test_a_step_compiles_for_h100s_with_no_copy_of_a_cache(model, size, cards):
    config = EngineConfig(batch_size=8, max_cache_length=1024, max_batch_tokens=128)
    layout = layout_as_published(config, one_period(model, size), h100_devices(cards))
    assert (layout.backend.name, layout.partition.devices) == ("gpu", cards)
    found = compile_and_inspect(layout, programs.lower_forward, 128)
    assert (found.cache_copies, found.dequantized_weights, found.all_gathers) == (0, 0, 0)
    assert found.temp_bytes < layout.working_bytes
