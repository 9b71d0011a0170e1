"""Each of GGUF's architectures, against `transformers`."""

import logging
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import save_file

from jetllama import ConfigError
from jetllama.analysis.check.reference import dequantize
from jetllama.checkpoint_convert.readers.gguf import checkpoint
from jetllama.checkpoint_convert.readers.gguf.architectures import ARCHITECTURES
from jetllama.checkpoint_convert.readers.gguf.header import Header, read_header
from jetllama.engine.loading.model_loader import ModelLoader
from tests import checkpoints as ck
from tests.checkpoint_convert import gguf_files
from tests.converting import convert
from tests.models import families

IDS = ck.random_ids(45)
NO_WINDOW = {"use_sliding_window": False}
MINISTRAL_ROPE = families.MINISTRAL_3["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.5}
GPT_OSS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
LLAMA_4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
THREE_VALUE_HEADS_EACH = {"linear_num_value_heads": 6}  # With two, the order is its own inverse.
CASES = {  # Each family's architecture, and the settings that GGUF cannot hold put back.
    "llama": ("llama", {}),
    "mixtral": ("llama", {"sliding_window": None}),
    "llama4_text": ("llama4", LLAMA_4),
    "ministral3": ("mistral3", {"rope_parameters": MINISTRAL_ROPE}),
    "smollm3": ("smollm3", NO_WINDOW),
    "granite": ("granite", {}),
    "granitemoe": ("granitemoe", {}),
    "qwen2": ("qwen2", NO_WINDOW),
    "qwen3": ("qwen3", NO_WINDOW),
    "qwen3_moe": ("qwen3moe", {"norm_topk_prob": True, "mlp_only_layers": []}),
    "qwen3_5_text": ("qwen35", THREE_VALUE_HEADS_EACH),
    "qwen3_5_moe_text": ("qwen35moe", THREE_VALUE_HEADS_EACH),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 20}),
    "gemma3_text": (
        "gemma3",
        {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 20},
    ),
    "gemma4_text": ("gemma4", {}),
    "gemma4": ("gemma4", {}),
    "gpt_oss": ("gpt-oss", GPT_OSS),
    "phi3": ("phi3", {}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo2", {}),
    "gpt2": ("gpt2", {"n_inner": None, "scale_attn_by_inverse_layer_idx": False}),
    "gpt_neox": ("gptneox", {}),
}
IN_BLOCKS = {"hidden_size": 96, "intermediate_size": 64, "head_dim": 32}


def write(root, case, sizes=None, **options):
    """Returns a GGUF file, and a Hugging Face folder of the weights that it holds."""
    architecture, changes = CASES[case]
    folder = families.write(root / "hf", case, **changes | (sizes or {}))
    dequantized = gguf_files.write(folder, root / "m.gguf", architecture, **options)
    save_file(dequantized, folder / "model.safetensors", {"format": "pt"})
    return root / "m.gguf", folder


def open_checkpoint(path):
    return ModelLoader.open(ck.small_config(path)).checkpoint


def largest_error(path, folder, **flags):
    return np.abs(ck.our_logits(path, IDS, **flags) - families.oracle_logits(folder, IDS)).max()


def assert_same_weights(path, folder, tolerance=1e-6):
    ours, theirs = open_checkpoint(path), open_checkpoint(folder)
    assert ours.config.tensors.keys() == theirs.config.tensors.keys()
    for name in theirs.config.tensors:
        found, expected = (dequantize(each.read(name, each.whole(name))) for each in (ours, theirs))
        assert np.abs(found - expected).max() <= tolerance * max(np.abs(expected).max(), 1), name


def test_every_architecture_has_a_case():
    assert {architecture for architecture, _ in CASES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("case", CASES)
def test_logits_match(tmp_path, case):
    assert largest_error(*write(tmp_path, case), tensor_parallel=2) < 1e-3


@pytest.mark.parametrize("case", ["llama", "qwen3_5_moe_text"])
def test_tensors_that_the_converter_fused_are_taken_apart(tmp_path, case):
    path, folder = write(tmp_path, case, fuse=True)
    assert "blk.1.attn_qkv.weight" in read_header(path).tensors
    assert_same_weights(path, folder)


def test_mxfp4_experts_keep_their_four_bits(tmp_path):
    def kind_of(name):
        return Kind.MXFP4 if "exps" in name else Kind.Q8_0

    path, folder = write(tmp_path, "gpt_oss", IN_BLOCKS, kind_of=kind_of)
    assert_same_weights(path, folder, tolerance=0)
    stored = convert(path, tmp_path / "stored")
    assert open_checkpoint(stored).stored_formats()["1.down_4"].scheme.name == "mxfp4"
    assert largest_error(stored, folder, tensor_parallel=2) < 1e-3

    damaged = bytearray(path.read_bytes())
    damaged[read_header(path).tensors["blk.1.ffn_up_exps.weight"].offset] = 255
    path.write_bytes(damaged)
    with pytest.raises(ConfigError, match="scales that are not numbers"):
        assert_same_weights(path, folder)


def test_gate_and_up_experts_of_different_types_are_widened(tmp_path, caplog):
    def kind_of(name):
        return Kind.Q4_0 if "gate_exps" in name or "down_exps" in name else Kind.F16

    sizes = IN_BLOCKS | {"moe_intermediate_size": 64}
    path, folder = write(tmp_path, "qwen3_moe", sizes, kind_of=kind_of)
    with caplog.at_level(logging.INFO, "jetllama"):
        formats = open_checkpoint(path).stored_formats()
    assert [formats[f"1.{name}_2"].scheme.bits for name in ("gate", "up", "down")] == [8, 8, 4]
    assert "2 of Q4_0, 2 of F16" in caplog.text
    assert_same_weights(path, folder, tolerance=1 / 250)


@pytest.mark.parametrize(("value_dim", "bits", "devices"), [(32, 4, 2), (16, None, 1)])
def test_quantized_value_heads_are_reordered_without_loss(tmp_path, value_dim, bits, devices):
    sizes = IN_BLOCKS | {"linear_value_head_dim": value_dim}
    path, folder = write(tmp_path, "qwen3_5_text", sizes, kind_of=lambda _: Kind.Q4_0)
    formats = open_checkpoint(path).stored_formats()
    assert getattr(formats["0.output"].scheme, "bits", None) == bits
    assert formats["0.step"].scheme is None
    assert_same_weights(path, folder)
    assert largest_error(path, folder, tensor_parallel=devices) < 1e-3


def test_blocks_that_predict_further_tokens_are_passed_over(tmp_path):
    def add_block(writer):
        writer.add_block_count(3)
        writer.add_nextn_predict_layers(1)
        writer.add_array("qwen35.attention.recurrent_layers", [True, False, False])
        writer.add_tensor("blk.2.nextn.enorm.weight", np.ones(72, np.float32))

    assert_same_weights(*write(tmp_path, "qwen3_5_text", edit=add_block))


def test_the_keys_of_layers_that_share_a_cache_are_passed_over(tmp_path):
    def add_keys(writer):
        writer.add_tensor("blk.2.attn_k.weight", np.ones((40, 72), np.float32))

    assert_same_weights(*write(tmp_path, "gemma4_text", edit=add_keys))


def test_llama_4_has_the_settings_that_its_files_omit(tmp_path):
    sizes = {"num_local_experts": 128, "intermediate_size": 2}
    settings = open_checkpoint(write(tmp_path, "llama4_text", sizes)[0]).config.settings
    assert (settings.use_qk_norm, settings.chunks) == (False, (8192, None))
    assert (settings.attn_scale, settings.floor_scale) == (0.1, 8192)


def test_mistral_small_has_no_window_and_no_temperature(tiny, tmp_path):
    gguf_files.write(tiny, tmp_path / "m.gguf", "mistral3")
    config = open_checkpoint(tmp_path / "m.gguf").config
    assert (config.family.name, config.windows) == ("mistral", ())


def test_experts_in_an_architecture_that_has_none_are_refused(tmp_path):
    path, _ = write(tmp_path, "phi3", edit=lambda writer: writer.add_expert_count(8))
    with pytest.raises(ConfigError, match="phi3 with experts"):
        open_checkpoint(path)


@pytest.mark.parametrize("case", ["gemma4", "qwen3_5_moe_text", "gpt_oss", "llama4_text", "phi3"])
def test_any_setting_may_be_wrong_and_give_only_a_refusal(tmp_path, monkeypatch, case):
    path, _ = write(tmp_path, case)
    header = read_header(path)
    prefix = header.metadata["general.architecture"]
    wrong = (0, 1, -1, 2**31, 0.5, np.nan, "text", ["text"], np.array([]), np.array([0, 2**31]))
    for key, value in product([key for key in header.metadata if key.startswith(prefix)], wrong):
        edited = Header(header.metadata | {key: value}, dict(header.tensors))
        monkeypatch.setattr(checkpoint, "read_header", lambda _, edited=edited: edited)
        with suppress(ConfigError):
            open_checkpoint(path)
