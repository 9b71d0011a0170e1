"""Every family in the registry, against `transformers`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jetllama import ConfigError
from jetllama.checkpoint_convert.readers.hugging_face import parse_config
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.models.families import FAMILIES
from jetllama.models.presets import find_preset
from jetllama.quantization.schemes import SCHEMES
from jetllama.runtime.loop import EngineLoop
from tests import checkpoints as ck
from tests.converting import convert
from tests.engine.jetstream_engine import orchestrating
from tests.kernels import interpreting
from tests.models import families
from tests.processes import jetllama

IDS = ck.random_ids(45)


@pytest.fixture(scope="module", params=families.CASES)
def folder(request, tmp_path_factory):
    return families.write(tmp_path_factory.mktemp("family"), request.param)


def test_every_family_has_a_case():
    """Every test that takes `folder` therefore runs on every family that generates."""
    assert {case.partition(":")[0] for case in [*families.CASES, *families.ENCODERS]} == set(
        FAMILIES
    )


@pytest.mark.optimized
def test_logits_match_when_compiled_as_users_do(folder):
    ours = families.uncached_logits(folder, IDS)
    assert np.abs(ours - families.oracle_logits(folder, IDS)).max() < 1e-3


def test_logits_match_on_two_devices_and_after_conversion(folder, tmp_path):
    expected = families.oracle_logits(folder, IDS)
    stored = convert(folder, tmp_path)
    for source, flags in (
        (folder, {"tensor_parallel": 2, "portable_kernels": True}),
        (stored, {"tensor_parallel": 2}),
    ):
        assert np.abs(ck.our_logits(source, IDS, **flags) - expected).max() < 1e-3, flags


# The interpreter is slow, and these cases call the kernels just as some other case does.
_SAME_KERNEL_CALLS = {
    "gemma3",
    "idefics3",
    "llama4",
    "mistral3",
    "ministral",
    "olmo2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_text",
    "qwen3_moe:renormalized",
    "granitemoehybrid:no rope",
    "gpt_neox:in sequence",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", [case for case in families.CASES if case not in _SAME_KERNEL_CALLS], indirect=True
)
def test_the_tpu_kernels_generate_the_same_tokens(folder):
    source = ModelLoader.open(ck.small_config(folder, batch_size=1))
    loop = EngineLoop(interpreting.load(source), source.tokenizer())
    prompt = IDS[:14]
    (tokens,) = ck.run_on(loop, [prompt], ck.greedy(3))
    choices = families.oracle_logits(folder, prompt + tokens)[len(prompt) - 1 : -1].argmax(1)
    assert tokens == choices.tolist()


@pytest.mark.slow
@pytest.mark.one_size_of_step
def test_jetstreams_engine_gives_the_same_tokens_and_logits(folder):
    engine = orchestrating.create(folder, batch_size=1, max_cache_length=64)
    state = engine.insert(orchestrating.prefill(engine, IDS), engine.init_decode_state(), 0)
    tokens, logits = [orchestrating.generate(engine, state)[0][0]], []
    for _ in range(5):
        tokens.append(orchestrating.generate(engine, state)[0][0])
        logits.append(engine.runner.logits(state.device, 1)[0])
    expected = families.oracle_logits(folder, IDS + tokens)[len(IDS) - 1 : -1]
    assert tokens == expected.argmax(1).tolist()
    assert np.abs(np.array(logits) - expected[1:]).max() < 1e-3


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("case", ["granitemoe", "gpt_neox"])
def test_experts_and_fused_tensors_take_every_scheme(tmp_path, case, scheme):
    sizes = {"hidden_size": 192, "intermediate_size": 64, "initializer_range": 0.05}
    folder = families.write(tmp_path / "in", case, **sizes)
    at_load = ck.our_logits(folder, IDS, quantize_type=scheme, tensor_parallel=2)
    stored = convert(folder, tmp_path / "out", quantize_type=scheme)
    portable = ck.our_logits(stored, IDS, portable_kernels=True)
    assert np.abs(at_load - portable).max() < 1e-3
    assert 0 < ck.mean_kl(families.oracle_logits(folder, IDS), at_load) < 0.02


@pytest.mark.parametrize(
    "case", ["llama4_text", "gpt_oss", "qwen3_5_moe_text", "gemma4_text", "gpt2"]
)
def test_transposed_tensors_and_own_axes_are_quantized_alike_by_convert(tmp_path, case):
    folder = families.write(tmp_path / "in", case, initializer_range=0.05)
    at_load = ck.our_logits(folder, IDS, quantize_weights=True, tensor_parallel=2)
    stored = convert(folder, tmp_path / "out", quantize_type="int8_per_channel")
    assert np.abs(at_load - ck.our_logits(stored, IDS, portable_kernels=True)).max() < 1e-3
    assert 0 < ck.mean_kl(families.oracle_logits(folder, IDS), at_load) < 0.02


def relabel(folder, change, extra=()):
    tensors = {
        change(label): each for label, each in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | dict.fromkeys(extra, np.ones(1, bool)), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("case", "change", "extra"),
    [
        ("opt", lambda label: label.removeprefix("model."), ()),
        ("gpt_neox", str, ["gpt_neox.layers.0.attention.bias"]),
        ("gpt2", lambda label: label.removeprefix("transformer."), ["h.1.attn.bias"]),
        ("gemma4_text", str, ["model.layers.3.self_attn.k_proj.weight"]),
        ("qwen3_5", str, ["mtp.fc.weight"]),
        ("gptj", str, ["transformer.h.1.attn.masked_bias"]),
        ("gemma3", lambda label: label.replace("language_model.model", "model.language_model"), ()),
    ],
)
def test_older_and_newer_ways_of_saving_load_alike(tmp_path, case, change, extra, caplog):
    folder = families.write(tmp_path, case)
    expected = families.oracle_logits(folder, IDS[:8])
    relabel(folder, change, extra)
    assert np.abs(ck.our_logits(folder, IDS[:8]) - expected).max() < 1e-3
    assert "Ignoring" not in caplog.text


@pytest.mark.parametrize(
    "older",
    [
        {"model_type": "mistral"},
        {"model_type": "mixtral", "num_attention_heads": 8},
        {"model_type": "qwen2", "sliding_window": 32768, "rope_theta": 1e6},
        {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"model_type": "qwen3"},
        {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 8},
        {"model_type": "smollm3"},
        {"model_type": "gemma", "hidden_act": "gelu", "num_attention_heads": 16},
        {"model_type": "gemma2"},
        {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"model_type": "gemma4_text", "num_kv_shared_layers": 4, "vocab_size_per_layer_input": 9},
        {"model_type": "llama4_text"},
        {"model_type": "gpt_oss"},
        {"model_type": "qwen3_5_text"},
        {"model_type": "qwen3_5_moe_text"},
        {"model_type": "phi3"},
        {"model_type": "olmo2"},
        {"model_type": "olmo3", "rope_scaling": {"rope_type": "yarn", "factor": 8.0}},
        {"model_type": "ministral"},
        {"model_type": "gpt2"},
        {"model_type": "bert"},
        {"model_type": "xlm-roberta"},
        {"model_type": "modernbert", "global_rope_theta": 8e4, "is_causal": False},
        {"model_type": "granitemoe"},
        {"model_type": "gpt_neox", "rotary_emb_base": 500},
        {"model_type": "opt", "ffn_dim": 8},
    ],
    ids=lambda older: older["model_type"],
)
def test_a_config_that_leaves_out_its_defaults_means_what_transformers_says(older):
    import transformers

    sizes = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 8}
    if older["model_type"] in ("qwen2", "qwen3"):
        heads["num_key_value_heads"] = 4
    raw = sizes | heads | older
    spelt_out = transformers.AutoConfig.for_model(**json.loads(json.dumps(raw))).to_dict()
    assert parse_config(raw) == parse_config(spelt_out)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"model_type": "falcon"}, "model_type=falcon; `jetllama list`"),
        ("llama", {"model_type": "deepseek_v3", "kv_lora_rank": 512}, r"deepseek_v3, .*\(MLA\)"),
        ("llama", {"model_type": "mamba2", "state_size": 128}, "mamba2, which has Mamba layers"),
        ("llama", {"model_type": "t5", "is_encoder_decoder": True}, "t5, which has an encoder"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ("phi3", {"rope_parameters": families.LONGROPE | {"long_factor": [1]}}, "each of 4 freq"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}, "no layer with full_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no cache to share"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts=4"),
        ("granite", {"logits_scaling": 0}, "`logits_scaling`"),
        ("opt", {"word_embed_proj_dim": 8}, "word_embed_proj_dim=8"),
        ("gpt_neox", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "`layer_types`"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("qwen2", {"is_causal": False}, "gives qwen2 bidirectional attention"),
        ("qwen3", {"use_bidirectional_attention": True}, "gives qwen3 bidirectional attention"),
        ("mixtral", {"num_experts_per_tok": 6}, "6 of its 5 experts"),
    ],
)
def test_what_we_lack_is_refused_by_name(case, changes, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({"model_type": case} | families.CASES[case] | changes)


@pytest.mark.parametrize(
    ("model", "size", "parameters"),
    [
        ("gemma", "2b", 2_506_172_416),
        ("gemma", "7b", 8_537_680_896),
        ("gemma-3", "4b", 3_880_263_168),
        ("mixtral", "8x7B", 46_702_792_704),
        ("qwen3", "32b", 32_762_123_264),
        ("qwen3", "30b-a3b", 30_532_122_624),
        ("opt", "6.7b", 6_658_473_984 - 2 * 4096),  # Two of its positions are never used.
        ("gpt-j", "6b", 6_050_882_784),
        (None, "7b", 6_738_415_616),
    ],
)
def test_presets_have_the_published_parameter_counts(model, size, parameters):
    assert find_preset(model, size).parameters == parameters


def test_list_names_every_family_and_preset():
    listed = json.loads(jetllama("list", "--json").stdout)
    assert listed["families"] == list(FAMILIES) and listed["presets"]["mixtral"] == ["8x7b"]


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    "model", ["EleutherAI/pythia-160m", "openai-community/gpt2", "ibm-granite/granite-4.0-350m"]
)
def test_trained_weights_give_the_greedy_tokens_of_transformers(model):
    folder = ck.download(model)
    with ck.small_llm(folder) as llm:
        (result,) = llm.generate(ck.QUESTIONS[0], ck.greedy(64))
    assert result.token_ids == ck.oracle_choices(folder, result.prompt_token_ids, result.token_ids)
    assert len(result.token_ids) == 64
    ck.oracle.cache_clear()
