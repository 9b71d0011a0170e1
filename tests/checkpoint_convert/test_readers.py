import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jetllama import ConfigError
from jetllama.checkpoint_convert.readers.hugging_face import parse_config
from jetllama.checkpoint_convert.readers.meta import rope_and_length
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.models.presets import find_preset
from tests import checkpoints as ck
from tests.converting import convert

IDS = ck.random_ids(32)
NAMES = {  # Hugging Face's name, and Meta's with the axis that it is split on.
    "self_attn.q_proj": ("attention.wq", 0),
    "self_attn.k_proj": ("attention.wk", 0),
    "self_attn.v_proj": ("attention.wv", 0),
    "self_attn.o_proj": ("attention.wo", 1),
    "mlp.gate_proj": ("feed_forward.w1", 0),
    "mlp.down_proj": ("feed_forward.w2", 1),
    "mlp.up_proj": ("feed_forward.w3", 0),
    "input_layernorm": ("attention_norm", None),
    "post_attention_layernorm": ("ffn_norm", None),
}


def write_meta(source, folder, shards, embedding_axis):
    c, weights = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    size, kv_heads = c["hidden_size"] // c["num_attention_heads"], c["num_key_value_heads"]
    embedding = weights["model.embed_tokens.weight"]
    tensors = {
        "tok_embeddings": (embedding, embedding_axis),
        "output": (weights.get("lm_head.weight", embedding), 0),
        "norm": (weights["model.norm.weight"], None),
    }
    for layer in range(c["num_hidden_layers"]):
        for theirs, (name, axis) in NAMES.items():
            w = weights[f"model.layers.{layer}.{theirs}.weight"]
            if name[-2:] in ("wq", "wk"):
                w = w.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
            if name[-2:] in ("wk", "wv") and shards > kv_heads:
                w = (
                    w.unflatten(0, (-1, size))
                    .repeat_interleave(shards // kv_heads, 0)
                    .flatten(0, 1)
                )
            tensors[f"layers.{layer}.{name}"] = w, axis
    folder.mkdir(exist_ok=True)
    for rank in range(shards):
        parts = {
            f"{k}.weight": (w if a is None else w.chunk(shards, a)[rank]).clone()
            for k, (w, a) in tensors.items()
        }
        torch.save(parts, folder / f"consolidated.{rank:02}.pth")
    params = {
        "dim": c["hidden_size"],
        "n_layers": c["num_hidden_layers"],
        "n_heads": c["num_attention_heads"],
    }
    params |= {"n_kv_heads": kv_heads, "norm_eps": c["rms_norm_eps"], "vocab_size": -1}
    (folder / "params.json").write_text(
        json.dumps({**params, "rope_theta": c.get("rope_parameters", c)["rope_theta"]})
    )
    return folder


def with_tensors(source, target, change):
    shutil.copytree(source, target, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.fixture(scope="module")
def logits(tiny):
    return ck.our_logits(tiny, IDS)


@pytest.fixture(scope="module")
def smol_logits(smol):
    return ck.our_logits(smol, IDS)


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 0), (3, 0), (3, 1)])
def test_real_weights_in_metas_layout_give_the_same_logits(
    smol, smol_logits, tmp_path, shards, embedding_axis
):
    np.testing.assert_array_equal(
        ck.our_logits(write_meta(smol, tmp_path, shards, embedding_axis), IDS), smol_logits
    )


@pytest.mark.parametrize(("shards", "devices"), [(8, 1), (16, 2), (2, 4)])
def test_metas_shards_need_not_match_the_devices_or_the_kv_heads(tmp_path, shards, devices):
    source = ck.write_tiny(
        tmp_path / "hf", vocab_size=304, num_attention_heads=16, num_key_value_heads=8
    )
    ours = ck.our_logits(
        write_meta(source, tmp_path / "meta", shards, 1), IDS, tensor_parallel=devices
    )
    assert np.abs(ours - ck.oracle_logits(source, IDS)).max() < 1e-3
    (tmp_path / f"meta/consolidated.{shards - 1:02}.pth").unlink()
    with pytest.raises(ConfigError, match=f"consolidated.{shards - 1:02}.pth is missing"):
        ck.our_logits(tmp_path / "meta", IDS)


@pytest.mark.parametrize("scaled", [False, True])
def test_logits_match_metas_own_model(tmp_path, monkeypatch, scaled):
    from fairscale.nn.model_parallel import initialize
    from llama_models.llama3.args import ModelArgs
    from llama_models.llama3.model import Transformer

    params = {
        "dim": 64,
        "n_layers": 2,
        "n_heads": 4,
        "n_kv_heads": 2,
        "vocab_size": 300,
        "multiple_of": 32,
    }
    params |= {
        "ffn_dim_multiplier": 1.3,
        "norm_eps": 1e-5,
        "rope_theta": 5e5,
        "use_scaled_rope": scaled,
    }
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1
    )
    try:
        initialize.initialize_model_parallel(1)
        model, ids = (
            Transformer(ModelArgs(max_batch_size=1, max_seq_len=256, **params)),
            ck.random_ids(256),
        )
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data.normal_(float(parameter.ndim == 1), 0.2)
        expected = model(torch.tensor([ids]), 0)[0].numpy()
    finally:
        initialize.destroy_model_parallel()
        torch.distributed.destroy_process_group()
    torch.save(model.state_dict(), tmp_path / "consolidated.00.pth")
    (tmp_path / "params.json").write_text(json.dumps(params))
    assert np.abs(ck.our_logits(tmp_path, ids) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("dim", "layers", "factor"), [(4096, 32, 8), (2048, 16, 32), (3072, 28, 32)]
)
def test_use_scaled_rope_means_the_releases_factor(dim, layers, factor):
    rope, length = rope_and_length(
        {"dim": dim, "n_layers": layers, "rope_theta": 5e5, "use_scaled_rope": True}
    )
    assert (rope.kind, rope.factor, length) == (
        "llama3",
        factor,
        find_preset("llama-3.1", "8b").max_length,
    )


def test_every_spelling_of_rope_gives_the_same_model(tiny):
    base = json.loads((tiny / "config.json").read_text())
    del base["rope_parameters"]

    def read(**changes):
        return parse_config(base | changes)

    scaled = read(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 123})
    assert (scaled.rope.kind, scaled.rope.factor, scaled.rope.theta) == ("linear", 2, 123)
    for key in ("type", "rope_type"):
        assert read(rope_theta=123, rope_scaling={key: "linear", "factor": 2.0}) == scaled
    assert (
        read(rope_theta=123, rope_scaling=None)
        == read(rope_parameters={"rope_theta": 123})
        != scaled
    )
    with pytest.raises(ConfigError, match="dynamic"):
        read(rope_scaling={"rope_type": "dynamic", "factor": 2})


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_embeddings_load_with_either_tensor_or_both(tiny, tmp_path, dropped):
    def tie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    expected = ck.oracle_logits(with_tensors(tiny, tmp_path / "both", tie), IDS)
    folder = with_tensors(
        tmp_path / "both", tmp_path / "some", lambda tensors: tensors.pop(dropped, None)
    )
    tied = ck.edited_copy(folder, tmp_path / "tied", tie_word_embeddings=True)
    assert np.abs(ck.our_logits(tied, IDS) - expected).max() < 1e-3


@pytest.mark.parametrize("converted", [False, True])
def test_a_stored_head_that_differs_from_its_tied_embedding_is_used(
    tiny, tmp_path, caplog, converted
):
    folder = ck.edited_copy(tiny, tmp_path / "tied", tie_word_embeddings=True)
    expected = ck.oracle_logits(folder, IDS)
    np.testing.assert_array_equal(expected, ck.oracle_logits(tiny, IDS))
    served = convert(folder, tmp_path / "stored") if converted else folder
    assert np.abs(ck.our_logits(served, IDS) - expected).max() < 1e-3
    assert caplog.text.count("lm_head.weight differs from the embedding") == 1


def test_a_stored_head_that_equals_its_tied_embedding_takes_no_memory(tiny, tmp_path):
    def tie(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    both = with_tensors(tiny, tmp_path / "both", tie)
    folder = ck.edited_copy(both, tmp_path / "tied", tie_word_embeddings=True)
    assert ModelLoader.open(ck.small_config(folder)).layout().model.tied


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("model.layers.1.self_attn.q_proj.bias", "does not use"),
        ("model.layers.0.self_attn.k_norm.weight", "does not use"),
        ("model.layers.2.input_layernorm.weight", "too few layers"),
    ],
)
def test_an_unread_tensor_inside_a_layer_is_refused_by_name(tiny, tmp_path, label, message):
    folder = with_tensors(tiny, tmp_path, lambda tensors: tensors.update({label: torch.ones(128)}))
    with pytest.raises(ConfigError, match=f"{label}.*{message}"):
        ck.our_logits(folder, IDS)


def test_an_unread_tensor_of_metas_is_refused_by_name(tiny, tmp_path):
    file = write_meta(tiny, tmp_path, 1, 0) / "consolidated.00.pth"
    torch.save({**torch.load(file), "layers.1.attention.wq.bias": torch.ones(128)}, file)
    with pytest.raises(ConfigError, match=r"layers\.1\.attention\.wq\.bias"):
        ck.our_logits(tmp_path, IDS)


def test_unread_tensors_that_change_nothing_cost_one_warning(tiny, logits, tmp_path, caplog):
    labels = ("v_head.0.weight", "v_head.0.bias", "model.layers.0.self_attn.rotary_emb.inv_freq")
    extra = {label: torch.ones(8) for label in labels}
    folder = with_tensors(tiny, tmp_path, lambda tensors: tensors.update(extra))
    np.testing.assert_array_equal(ck.our_logits(folder, IDS), logits)
    (warning,) = [record.getMessage() for record in caplog.records if "Ignoring" in record.msg]
    assert "v_head.0.bias, v_head.0.weight" in warning and "inv_freq" not in warning


@pytest.mark.parametrize("key", ["hidden_size", "num_attention_heads", "head_dim", "vocab_size"])
@pytest.mark.parametrize("value", ["576", -1, 2.5, True])
def test_a_bad_size_is_named_as_config_json_has_it(tiny, key, value):
    with pytest.raises(ConfigError, match=f"`{key}` in config.json is {value!r}"):
        parse_config(json.loads((tiny / "config.json").read_text()) | {key: value})


@pytest.mark.parametrize("scheme", ["int8_per_channel", "int8_blockwise", None])
def test_eight_devices_read_each_weight_of_the_layers_once(tiny, monkeypatch, scheme):
    loader = ModelLoader.open(ck.small_config(tiny, tensor_parallel=None, quantize_type=scheme))
    checkpoint, layout, counts = loader.checkpoint, loader.layout(), Counter()
    read = checkpoint.read

    def counting_read(name, index):
        part = read(name, index)
        counts[name] += part.size
        return part

    monkeypatch.setattr(checkpoint, "read", counting_read)
    loader.load(layout)
    assert layout.partition.devices == (4 if scheme == "int8_blockwise" else 8)
    for name, tensor in checkpoint.config.tensors.items():
        assert not tensor.in_layer or counts[name] == np.prod(checkpoint.config.shape(name)), name


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("lm_head.weight"), "no tensor lm_head.weight"),
        (lambda t: t.pop(UP), f"no tensor {UP}"),
        (lambda t: t.update({UP: t[UP][1:]}), f"{UP} has shape"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} is I8"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tiny, tmp_path, change, message):
    with pytest.raises(ConfigError, match=message):
        ck.our_logits(with_tensors(tiny, tmp_path, change), IDS)


@pytest.mark.parametrize("layout", ["safetensors", "meta"])
@pytest.mark.parametrize("damage", ["truncated", "empty", "lfs"])
def test_a_damaged_file_is_named(tiny, tmp_path, layout, damage):
    folder = (
        write_meta(tiny, tmp_path, 1, 0) if layout == "meta" else ck.edited_copy(tiny, tmp_path)
    )
    file = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
    file.write_bytes({"truncated": file.read_bytes()[:-999], "empty": b"", "lfs": pointer}[damage])
    with pytest.raises(ConfigError, match=file.name + ".*LFS" * (damage == "lfs")):
        ck.our_logits(folder, IDS)


@pytest.mark.parametrize(("shards", "zipped"), [(1, True), (2, True), (1, False)])
def test_pytorch_model_bin_loads(tiny, logits, tmp_path, shards, zipped):
    tensors = load_file(ck.edited_copy(tiny, tmp_path) / "model.safetensors")
    files = {
        name: f"pytorch_model-{i % 2}.bin" if shards > 1 else "pytorch_model.bin"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, tmp_path / file, _use_new_zipfile_serialization=zipped)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "model.safetensors").unlink()
    np.testing.assert_array_equal(ck.our_logits(tmp_path, IDS), logits)


def test_a_pickle_cannot_run_code(tiny, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"norm.weight": Payload()}, write_meta(tiny, tmp_path, 1, 0) / "consolidated.00.pth")
    with pytest.raises(ConfigError, match="more than tensors"):
        ck.our_logits(tmp_path, IDS)
    assert not (tmp_path / "ran").exists()


def test_windows_json_and_a_path_with_spaces_and_a_tilde(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for file in ck.edited_copy(tiny, tmp_path / "my models" / "é").glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    clean, saved = (
        ck.small_llm(path).generate("Why?", ck.greedy(8)) for path in (tiny, "~/my models/é/")
    )
    assert saved == clean


def test_a_padded_vocabulary_is_never_sampled(tiny):
    llm = ck.small_llm(tiny, tensor_parallel=8)
    (result,) = llm.generate([5], ck.greedy(100, temperature=1000, n=4))
    tokens = [token for output in result.outputs for token in output.token_ids]
    assert llm.layout.partition.vocab == 1024 and 250 < max(tokens) < 301


@pytest.mark.parametrize("shards", [1, 2])
def test_metas_fp8_release_is_read_with_each_ranks_scales(tmp_path, shards):
    source = ck.write_tiny(tmp_path / "hf", vocab_size=304)
    folder = write_meta(source, tmp_path / "meta", shards, 0)
    dequantized = {"w1": [], "w2": [], "w3": []}
    for rank in range(shards):
        file = folder / f"consolidated.{rank:02}.pth"
        tensors, scales = torch.load(file), {}
        for key, parts in dequantized.items():
            label = f"layers.1.feed_forward.{key}.weight"
            scales[f"1_feed_forward.{key}_{rank}"] = scale = tensors[label].abs().amax(1) / 448
            tensors[label] = (tensors[label] / scale[:, None]).to(torch.float8_e4m3fn)
            parts.append(tensors[label].float() * scale[:, None])
        torch.save(tensors, file)
        torch.save(scales, folder / f"fp8_scales_{rank}.pt")
    changed = {
        f"model.layers.1.mlp.{name}_proj.weight": torch.cat(dequantized[key], axis)
        for name, key, axis in (("gate", "w1", 0), ("down", "w2", 1), ("up", "w3", 0))
    }
    reference = with_tensors(source, tmp_path / "same", lambda tensors: tensors.update(changed))
    ours = ck.our_logits(folder, IDS, tensor_parallel=4)
    assert np.abs(ours - ck.oracle_logits(reference, IDS)).max() < 1e-3
