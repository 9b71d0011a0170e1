"""PEFT's files: what they do to the logits, and what is refused."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jetllama import ConfigError, EngineConfig
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.runtime.lora_registry import LoraRegistry
from tests import checkpoints as ck
from tests import lora_files
from tests.converting import convert
from tests.models import families

IDS = ck.random_ids(45)
FILE = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def max_difference(first, second):
    return np.abs(first - second).max()


def load(base, adapter, **flags):
    config = ck.small_config(base, lora={"it": adapter}, **flags)
    loader = ModelLoader.open(config)
    return LoraRegistry(config, loader.checkpoint.config, loader.dtype("cpu"))


@pytest.mark.parametrize("kind", lora_files.KINDS)
@pytest.mark.parametrize("flags", [{}, {"tensor_parallel": 4, "portable_kernels": True}], ids=str)
def test_logits_match_peft(tiny, adapters, kind, flags):
    expected = lora_files.logits(tiny, adapters[kind], IDS)
    assert max_difference(expected, ck.oracle_logits(tiny, IDS)) > 0.1
    assert max_difference(ck.our_logits(tiny, IDS, adapters[kind], **flags), expected) < 1e-3


@pytest.mark.parametrize(
    "case",
    [
        "gpt_neox",
        "gptj",
        "opt",
        "granitemoehybrid",
        "gemma3",
        "qwen3",
        "gpt2",
        "phi3",
        "olmo3",
        "ministral3",
        "qwen3_5_text",
    ],
)
def test_fused_permuted_and_wrapped_tensors_are_adapted_too(tmp_path, case):
    base = families.write(tmp_path / "base", case)
    adapter = lora_files.write(base, tmp_path / "adapter", r=5)
    expected = lora_files.logits(base, adapter, IDS)
    assert max_difference(expected, families.oracle_logits(base, IDS)) > 0.1
    assert max_difference(ck.our_logits(base, IDS, adapter, tensor_parallel=2), expected) < 1e-3


@pytest.mark.parametrize("case", ["llama4_text", "gpt_oss", "gemma4_text", "qwen3_5_moe_text"])
def test_attention_and_shared_experts_are_adapted_beside_routed_ones(tmp_path, case):
    base = families.write(tmp_path / "base", case)
    targets = r".*\.(self_attn|shared_expert|feed_forward)\.\w+_proj"
    adapter = lora_files.write(base, tmp_path / "adapter", r=5, target_modules=targets)
    expected = lora_files.logits(base, adapter, IDS)
    assert max_difference(expected, families.oracle_logits(base, IDS)) > 0.1
    assert max_difference(ck.our_logits(base, IDS, adapter, tensor_parallel=2), expected) < 1e-3


@pytest.mark.parametrize("scheme", ["int8_per_channel", "int4_blockwise"])
def test_over_quantized_weights_an_adapter_adds_no_error_of_its_own(tiny, adapters, scheme):
    flags = {"quantize_type": scheme, "dtype": "bfloat16", "tensor_parallel": 2}
    alone = ck.mean_kl(ck.oracle_logits(tiny, IDS), ck.our_logits(tiny, IDS, **flags))
    expected = lora_files.logits(tiny, adapters["qv"], IDS)
    assert ck.mean_kl(expected, ck.our_logits(tiny, IDS, adapters["qv"], **flags)) < 2 * alone


def test_an_adapter_can_be_merged_or_be_the_checkpoint(tiny, adapters, tmp_path):
    adapter = adapters["patterns"]
    expected = lora_files.logits(tiny, adapter, IDS)
    merged = convert(tiny, tmp_path / "merged", lora=str(adapter))
    for folder in (adapter, merged, convert(adapter, tmp_path / "again")):
        assert max_difference(ck.our_logits(folder, IDS, tensor_parallel=2), expected) < 1e-3
    quantized = convert(tiny, tmp_path / "int8", quantize_weights=True)
    with pytest.raises(ConfigError, match="cannot be merged into weights that are stored as int8"):
        convert(quantized, tmp_path / "never", lora=str(adapter))


def test_an_adapter_as_the_checkpoint_brings_its_own_chat_template(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters["qv"], tmp_path / "adapter")
    ck.write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("Tuned: {{ messages[0].content }}")
    assert ModelLoader.open(ck.small_config(folder)).tokenizer().chat_template.startswith("Tuned")


def test_an_older_pytorch_file_reads_the_same(tiny, adapters, tmp_path):
    import torch

    folder = shutil.copytree(adapters["qv"], tmp_path / "old")
    tensors = {label: torch.tensor(each) for label, each in load_file(folder / FILE).items()}
    torch.save(tensors, folder / "adapter_model.bin")
    (folder / FILE).unlink()
    assert (
        max_difference(
            ck.our_logits(tiny, IDS, folder), lora_files.logits(tiny, adapters["qv"], IDS)
        )
        < 1e-3
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "`bias`"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"r": 5}, "rank 4 and 4, but adapter_config.json says 5"),
        ({"lora_alpha": "big"}, "`lora_alpha`"),
        ({"alpha_pattern": {"(": 1}}, "pattern '\\('"),
    ],
)
def test_settings_that_cannot_be_served_are_named(tiny, adapters, tmp_path, changes, message):
    folder = ck.edited_copy(adapters["qv"], tmp_path, "adapter_config.json", **changes)
    with pytest.raises(ConfigError, match=f"the adapter {folder} cannot be used: .*{message}"):
        load(tiny, folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.lm_head.lora_A.weight": np.ones((4, 128))}, "changes lm_head.lora_A"),
        ({QUERY.replace(".0.", ".7.") + ".lora_A.weight": np.ones((4, 128))}, "layers.7"),
        ({f"{QUERY}.lora_A.weight": np.ones((4, 96))}, r"\(128, 96\).*trained on"),
        ({f"{QUERY}.lora_A.weight": None}, "needs two matrices"),
        ({f"{QUERY}.lora_B.weight": np.full((128, 4), np.inf)}, "not finite"),
    ],
)
def test_tensors_that_cannot_be_served_are_named(tiny, adapters, tmp_path, changes, message):
    folder = shutil.copytree(adapters["qv"], tmp_path / "edited")
    tensors = load_file(folder / FILE) | changes
    save_file({label: each for label, each in tensors.items() if each is not None}, folder / FILE)
    with pytest.raises(ConfigError, match=message):
        load(tiny, folder)


@pytest.mark.usefixtures("as_a_command")
def test_limits_and_flags(tiny, adapters):
    with pytest.raises(ConfigError, match=r"rank 13, and the limit is 8.*--max_lora_rank=13"):
        load(tiny, adapters["patterns"], max_lora_rank=8)
    with pytest.raises(ConfigError, match=r"has no adapter_config\.json"):
        load(tiny, tiny)
    for lora, message in ((["a"], "NAME=PATH"), (["a=x", "a=y"], "twice"), ("a=x", "NAME=PATH")):
        with pytest.raises(ConfigError, match=message):
            EngineConfig(lora=lora)
