import numpy as np
import pytest

from jetllama.chat.templates import encode_chat
from jetllama.errors import ConfigError
from jetllama.models.presets import PRESETS, check_preset, find_preset
from tests import checkpoints as ck
from tests.models.families import uncached_logits

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "gqa-untied": {},
    "mha-tied": {"num_key_value_heads": 8, "tie_word_embeddings": True},
    "linear-rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama3-rope": {"rope_parameters": LLAMA3},
    "head-size-64": {
        "head_dim": 64,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "hidden_size": 75,
    },
    "vocabulary-32001-sharded": {"vocab_size": 32001, "shard_size": "1MB", "intermediate_size": 77},
}


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(name, marks=pytest.mark.optimized) if name == "head-size-64" else name
        for name in VARIANTS
    ],
)
def test_logits_match_transformers(tmp_path, variant, portable):
    folder, ids = ck.write_tiny(tmp_path, **VARIANTS[variant]), ck.random_ids(96)
    ours = uncached_logits(folder, ids, portable_kernels=portable)
    assert np.abs(ours - ck.oracle_logits(folder, ids)).max() < 1e-3


@pytest.mark.optimized
def test_real_logits_match_transformers(smol):
    ids = ck.small_llm(smol).tokenizer.encode(" ".join(ck.QUESTIONS))
    assert np.abs(uncached_logits(smol, ids) - ck.oracle_logits(smol, ids)).max() < 1e-3


@pytest.mark.optimized
def test_real_greedy_tokens_match_transformers(smol):
    llm = ck.small_llm(smol)
    prompts = [encode_chat(llm.tokenizer, [{"role": "user", "content": q}]) for q in ck.QUESTIONS]
    for prompt, result in zip(prompts, llm.generate(prompts, ck.greedy(64))):
        assert result.token_ids == ck.oracle_choices(smol, prompt, result.token_ids)
        assert len(result.token_ids) == 64


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("flag", ["quantize_weights", "quantize_kv_cache"])
def test_each_int8_switch_works_alone(tiny, flag, portable):
    ids = ck.random_ids(64)
    ours = ck.our_logits(tiny, ids, portable_kernels=portable, **{flag: True})
    assert 1e-6 < ck.mean_kl(ck.oracle_logits(tiny, ids), ours) < 2e-3


@pytest.mark.optimized
def test_bfloat16_is_accurate_at_position_8191(tiny):
    ids = ck.random_ids(8192)
    ours = ck.our_logits(tiny, ids, dtype="bfloat16", max_cache_length=8192, max_batch_tokens=512)
    assert ck.mean_kl(ck.oracle_logits(tiny, ids)[-8:], ours[-8:]) < 1e-3


@pytest.mark.parametrize(
    ("model", "size", "parameters"),
    [
        ("llama-2", "7b", 6_738_415_616),
        ("llama-2", "13b", 13_015_864_320),
        ("llama-2", "70b", 68_976_648_192),
        ("llama3", "8B", 8_030_261_248),
        ("llama-3", "70b", 70_553_706_496),
        ("llama-3.1", "8b", 8_030_261_248),
        ("Llama_3.1", "70b", 70_553_706_496),
        ("llama-3.1", "405b", 405_853_388_800),
        ("llama-3.2", "1b", 1_235_814_400),
        ("llama-3.2", "3b", 3_212_749_824),
        ("llama-3.3", None, 70_553_706_496),
    ],
)
def test_presets_have_the_published_parameter_counts(model, size, parameters):
    assert find_preset(model, size).parameters == parameters


def test_a_preset_is_checked_against_the_checkpoint():
    check_preset(PRESETS["llama-3.1"]["8b"], "llama-3", "8b")
    check_preset(PRESETS["llama-2"]["13b"], "llama-2", None)
    with pytest.raises(ConfigError, match="is not llama-2 70b"):
        check_preset(PRESETS["llama-3"]["70b"], "llama-2", "70b")
    with pytest.raises(ConfigError, match="use one of 8b, 70b"):
        find_preset("llama-3", "7b")
