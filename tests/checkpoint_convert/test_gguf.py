"""GGUF files, against the `gguf` package's dequantized weights run by `transformers`."""

import logging
import struct
from contextlib import nullcontext

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
from gguf import GGMLQuantizationType as Kind
from jax._src.pallas.mosaic import tpu_info
from safetensors.numpy import save_file

from jetllama import ConfigError
from jetllama.analysis.check.reference import dequantize
from jetllama.chat.templates import encode_chat
from jetllama.checkpoint_convert.formats import locate
from jetllama.checkpoint_convert.readers.gguf.header import read_header
from jetllama.checkpoint_convert.readers.gguf.vocabulary import TokenizerFolder
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.kernels.tpu import blockwise_matmul
from jetllama.runtime.loop import EngineLoop
from jetllama.tokenization.loading import load_tokenizer
from jetllama.util import files
from tests import checkpoints as ck
from tests.checkpoint_convert import gguf_files
from tests.converting import convert
from tests.kernels import interpreting
from tests.tokenizer_files import write_llama2

IDS = ck.random_ids(45)
MIXED = {"token_embd": Kind.Q4_K, "attn_q": Kind.Q4_0, "attn_v": Kind.Q6_K, "ffn_up": Kind.F16}
TEXTS = [*ck.QUESTIONS, " two  spaces\n\n\ttab 1234567 it's I'M café", "  x = [1]  \r\n"]


def mixed(name):
    return MIXED.get(name.split(".")[-2], Kind.Q8_0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A tiny Llama whose rows hold whole super-blocks of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "tie_word_embeddings": True}
    return ck.write_tiny(tmp_path_factory.mktemp("wide"), num_attention_heads=4, **sizes)


@pytest.fixture(scope="module")
def model(wide, tmp_path_factory):
    """A GGUF file of mixed types, and a Hugging Face folder of its dequantized weights."""
    root = tmp_path_factory.mktemp("gguf")
    dequantized = gguf_files.write(wide, root / "model.gguf", kind_of=mixed)
    reference = ck.edited_copy(wide, root / "same")
    save_file(dequantized, reference / "model.safetensors")
    return root / "model.gguf", reference


def open_loader(path, **flags):
    return ModelLoader.open(ck.small_config(path, **flags))


@pytest.mark.parametrize(
    ("kind", "bits", "error"),
    [
        *((kind, None, 0) for kind in (Kind.F32, Kind.F16, Kind.BF16)),
        *((kind, 8, 0) for kind in (Kind.Q8_0, Kind.Q5_0)),
        *((kind, 4, 0) for kind in (Kind.Q4_0, Kind.Q4_1)),
        (Kind.Q4_K, 4, 2**-10),  # A scale and an offset are each rounded to float16.
        *((kind, 8, 1 / 250) for kind in (Kind.Q5_1, Kind.Q5_K, Kind.Q6_K, Kind.IQ4_NL)),
        (Kind.MXFP4, 8, 1 / 250),  # Only experts keep its four bits.
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_type_reads_as_its_makers_dequantize_it(wide, tmp_path, caplog, kind, bits, error):
    dequantized = gguf_files.write(wide, tmp_path / "m.gguf", kind_of=lambda _: kind)
    with caplog.at_level(logging.INFO, "jetllama"):
        checkpoint = open_loader(tmp_path).checkpoint
    assert (f"of {kind.name}" in caplog.text) == (bits == 8 and kind not in (Kind.Q8_0, Kind.Q5_0))
    for name in ("embedding", "1.query", "1.key", "0.down"):
        expected = dequantized[checkpoint.config.tensors[name].label]
        for index in (checkpoint.whole(name), (slice(64, 128), slice(96, 224))):
            ours = checkpoint.read(name, index)
            assert (ours.scheme.bits if bits else None) == bits
            assert (
                np.abs(dequantize(ours) - expected[index]).max() <= error * np.abs(expected).max()
            )


def test_mixed_types_run_shard_and_convert(model, tmp_path):
    path, reference = model
    expected = ck.oracle_logits(reference, IDS)
    direct = ck.our_logits(path, IDS)
    assert ck.mean_kl(expected, direct) < 1e-3  # Q6_K has been rounded again.
    for source, flags in (
        (path, {"tensor_parallel": 4, "portable_kernels": True}),
        (convert(path, tmp_path), {"tensor_parallel": 2}),
    ):
        assert np.abs(ck.our_logits(source, IDS, **flags) - direct).max() < 1e-3
    assert ck.mean_kl(expected, ck.our_logits(path, IDS, dtype="bfloat16")) < 0.01


@pytest.mark.slow
def test_the_tpu_kernels_generate_the_same_tokens(model, monkeypatch):
    # Inside a `shard_map` the mesh cannot be made to name a chip, so Pallas is told of one here.
    monkeypatch.setattr(blockwise_matmul, "_trace_as_tpu", nullcontext)
    chip = tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V4, 1)
    monkeypatch.setitem(tpu_info.registry, "cpu", lambda: chip)
    path, reference = model
    source = open_loader(path, batch_size=1)
    loop = EngineLoop(interpreting.load(source), source.tokenizer())
    (tokens,) = ck.run_on(loop, [IDS[:9]], ck.greedy(2))
    assert tokens == ck.oracle_choices(reference, IDS[:9], tokens)


def test_llama_3s_stored_rope_factors_are_used_and_kept(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    folder = ck.write_tiny(tmp_path / "hf", rope_parameters=rope)
    factors = 500 ** -(np.arange(8) / 8) / ck.oracle(folder).model.rotary_emb.inv_freq.numpy()

    def add_factors(writer):
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))

    gguf_files.write(folder, tmp_path / "m.gguf", edit=add_factors)
    for source in (tmp_path / "m.gguf", convert(tmp_path / "m.gguf", tmp_path / "out")):
        assert np.abs(ck.our_logits(source, IDS) - ck.oracle_logits(folder, IDS)).max() < 1e-3


def test_split_files_open_by_any_one_of_them_or_by_their_folder(tiny, tmp_path):
    gguf_files.write(tiny, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (second, tmp_path):
        assert np.abs(ck.our_logits(path, IDS) - ck.oracle_logits(tiny, IDS)).max() < 1e-3
    third.unlink()
    with pytest.raises(ConfigError, match=f"{third.name} is missing"):
        open_loader(first)
    first.rename(tmp_path / "renamed.gguf")
    with pytest.raises(ConfigError, match="is one of 3 files"):
        open_loader(tmp_path / "renamed.gguf")
    with pytest.raises(ConfigError, match="give one of those files"):
        open_loader(tmp_path)


def test_a_file_in_a_hub_repository_or_a_bucket_is_found_there():
    for location, kind, folder, name in (
        ("org/repo/sub/m.gguf", files.HubFolder, "org/repo", "sub/m.gguf"),
        ("org/repo:m.gguf", files.HubFolder, "org/repo", "m.gguf"),
        ("gs://bucket/models/m.gguf", files.BucketFolder, "gs://bucket/models", "m.gguf"),
    ):
        found, found_name = locate(location)
        assert (type(found), found.location, found_name) == (kind, folder, name)
    for missing in ("m.gguf", "models/m.gguf"):
        with pytest.raises(ConfigError, match="does not exist"):
            locate(missing)


def vocabulary_of(path, add, family="llama"):
    writer = gguf.GGUFWriter(path, family)
    add(writer)
    gguf_files.finish(writer)
    return load_tokenizer(TokenizerFolder(read_header(path).metadata, family))


def test_a_byte_level_tokenizer_and_its_template_come_out_as_they_went_in(smol, tmp_path):
    ours = vocabulary_of(tmp_path / "v.gguf", lambda w: gguf_files.add_tokenizer(w, smol, "smollm"))
    original = tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text).ids
    from_folder = load_tokenizer(files.open_folder(smol))
    messages = [{"role": "user", "content": "Hi"}]
    assert encode_chat(ours, messages) == encode_chat(from_folder, messages)
    assert ours.pieces == from_folder.pieces
    also_in_llama_cpp = {ours.specials[name] for name in ("<|endoftext|>", "<reponame>")}
    assert ours.stop_ids == from_folder.stop_ids | also_in_llama_cpp


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("dbrx", ["It", "'s", " camelCase", " e", "\u0331", " ", "123", "4"]),
        ("gpt-4o", ["It's", " camel", "Case", " e\u0331", " ", "123", "4"]),
        ("llama4", ["It's", " camel", "Case", " e\u0331", " ", "123", "4"]),
        ("pixtral", ["It", "'s", " camel", "Case", " e\u0331", " ", *"1234"]),
        ("qwen35", ["It", "'s", " camelCase", " e\u0331", " ", *"1234"]),
        ("phi-2", ["It", "'s", " camelCase", " e", "\u0331", " 1234"]),
    ],
)
def test_each_pre_tokenizer_splits_words_in_its_own_way(tiny, tmp_path, pre, words):
    gguf_files.write(tiny, tmp_path / "m.gguf", edit=lambda writer: writer.add_tokenizer_pre(pre))
    folder = TokenizerFolder(read_header(tmp_path / "m.gguf").metadata, "llama")
    ours, text = (
        tokenizers.Tokenizer.from_file(str(folder.require("tokenizer.json"))),
        "".join(words),
    )
    assert [text[slice(*span)] for _, span in ours.pre_tokenizer.pre_tokenize_str(text)] == words


def add_sentencepiece(writer, original, controls=()):
    ids = range(original.get_piece_size())
    kinds = {original.is_unknown: 2, original.is_control: 3, original.is_byte: 6}
    types = [next((kind for has, kind in kinds.items() if has(token)), 1) for token in ids]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*map(original.id_to_piece, ids), *controls])
    writer.add_token_scores([*map(original.get_score, ids), *[-1000.0] * len(controls)])
    writer.add_token_types(types + [3] * len(controls))
    writer.add_bos_token_id(original.bos_id())


def test_llama_2s_tokenizer_comes_out_as_it_went_in(source, tmp_path):
    original = sentencepiece.SentencePieceProcessor(str(write_llama2(tmp_path, source)))
    ours = vocabulary_of(tmp_path / "v.gguf", lambda w: add_sentencepiece(w, original))
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text, add_bos=True)


def test_phi_3s_chat_tokens_swallow_the_whitespace_after_them(source, tmp_path):
    original = sentencepiece.SentencePieceProcessor(str(write_llama2(tmp_path, source)))
    chat = ["<|user|>", "<|end|>"]
    ours = vocabulary_of(
        tmp_path / "v.gguf", lambda w: add_sentencepiece(w, original, chat), "phi3"
    )
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text, add_bos=True)
    expected = [32000, *original.encode("Hi"), 32001]
    assert ours.encode_with_specials("<|user|>\nHi<|end|>\n") == expected


def test_gemma_4s_tokenizer_merges_characters_and_falls_back_to_bytes(tmp_path):
    kinds = {"<eos>": 3, "<bos>": 3, "<|channel>": 4, "<|tool_response>": 4, "</s>": 4}
    kinds |= dict.fromkeys(["a", "b", "▁", "\n", "▁a", "▁ab", "\n\n"], 1)
    kinds |= {f"<0x{byte:02X}>": 6 for byte in range(256)}
    tokens = list(kinds)

    def add(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(tokens)
        writer.add_token_types(list(kinds.values()))
        writer.add_token_merges(["▁ a", "▁a b", "\n \n"])
        writer.add_bos_token_id(1)

    ours = vocabulary_of(tmp_path / "v.gguf", add, "gemma4_text")
    ids = ours.encode("a ab\n\né")
    assert [tokens[token] for token in ids] == ["<bos>", "a", "▁ab", "\n\n", "<0xC3>", "<0xA9>"]
    assert b"".join(map(ours.piece, ids)).decode() == "a ab\n\né"
    assert "<|channel>" in ours.specials
    assert {tokens[token] for token in ours.stop_ids} == {"<eos>", "<|tool_response>"}


@pytest.mark.usefixtures("as_a_command")
def test_what_cannot_be_read_is_named(tiny, tmp_path):
    path = tmp_path / "m.gguf"
    for edit, message in (
        (lambda w: w.add_string("general.architecture", "mamba"), "mamba in GGUF"),
        (lambda w: w.add_expert_count(2**31), "expert_count is over"),
        (lambda w: w.add_key_length(2**31), "key_length is over"),
        (lambda w: w.add_causal_attention(False), "attention that is not causal"),
        (lambda w: w.add_uint32("prism.hadamard.version", 1), "Hadamard"),
        (lambda w: w.add_tensor("output.bias", np.ones(301, np.float32)), "bias on its head"),
        (lambda w: w.add_tensor("rope_freqs.weight", np.ones(3, np.float32)), "each of 8"),
        (lambda w: w.add_feed_forward_length([256]), "shorter than its 2 layers"),
        (lambda w: w.add_feed_forward_length(999), r"ffn_gate.weight of shape \(999, 128\)"),
        (lambda w: w.add_feed_forward_length([256, 512]), "layers differ"),
        (lambda w: w.add_block_count(2**31), "too few tensors"),
        (lambda w: w.add_tensor("blk.0.odd", np.ones(4, np.float32)), "blk.0.odd"),
        (lambda w: w.add_tokenizer_pre("novel"), "novel.*--tokenizer_path"),
    ):
        gguf_files.write(tiny, path, edit=edit)
        with pytest.raises(ConfigError, match=message):
            open_loader(path).tokenizer()
    assert open_loader(path, tokenizer_path=str(tiny)).tokenizer().encode("Why")


def test_a_cut_or_lying_header_is_refused_or_changes_nothing_that_matters(tiny, tmp_path):
    path = tmp_path / "m.gguf"
    gguf_files.write(tiny, path, kind_of=lambda _: Kind.Q4_0)
    whole = path.read_bytes()
    end = min(tensor.offset for tensor in read_header(path).tensors.values())
    for size in (0, 3, 20, end // 2, end, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ConfigError, match="truncated or damaged"):
            open_loader(path)
    tokens, kinds = (
        whole.index(f"ggml.{key}".encode()) + len(key) + 13 for key in ("tokens", "token_type")
    )
    for count_at in (8, 16, 24, tokens, kinds):
        path.write_bytes(whole[:count_at] + struct.pack("<Q", 2**40) + whole[count_at + 8 :])
        with pytest.raises(ConfigError, match="truncated or damaged"):
            open_loader(path)
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[random.choice([random.integers(700), random.integers(end)])] = random.integers(256)
        path.write_bytes(damaged)
        try:
            open_loader(path).tokenizer()
        except ConfigError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    "key", ["general.architecture", "tokenizer.ggml.model", "tokenizer.ggml.pre", "split.count"]
)
def test_a_refusal_quotes_the_files_text_without_its_control_characters(tiny, tmp_path, key):
    path = tmp_path / "m.gguf"
    gguf_files.write(tiny, path, edit=lambda writer: writer.add_string(key, "é\n\x1b[2J\x9b"))
    with pytest.raises(ConfigError) as refusal:
        open_loader(path).tokenizer()
    assert r"é\n\x1b[2J\x9b" in str(refusal.value)


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        ({"rope.scale_linear": np.inf}, "RoPE settings"),
        ({"rope.freq_base": 1.0}, "RoPE settings"),
        ({"rope.scaling.factor": 1e308}, "malformed"),
        ({"rope.scaling.yarn_beta_fast": np.inf}, "RoPE settings"),
        ({"rope.scaling.yarn_beta_slow": -1.0}, "RoPE settings"),
        ({"rope.scaling.attn_factor": np.inf}, "RoPE settings"),
        ({"attention.layer_norm_rms_epsilon": np.nan}, "epsilon"),
    ],
)
def test_a_number_that_no_model_could_have_is_refused(tiny, tmp_path, numbers, cause):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        for key, number in numbers.items():
            writer.add_float64(f"llama.{key}", number)

    gguf_files.write(tiny, tmp_path / "m.gguf", edit=edit)
    with pytest.raises(ConfigError, match=cause):
        open_loader(tmp_path / "m.gguf")


@pytest.mark.parametrize(("key", "factor"), [("yarn_attn_factor", 1), ("attn_factor", 0.878)])
def test_yarn_has_the_magnitude_that_llama_cpp_gives_it(tiny, tmp_path, key, factor):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4)
        writer.add_float32(f"llama.rope.scaling.{key}", 0.878)

    gguf_files.write(tiny, tmp_path / "m.gguf", edit=edit)
    rope = open_loader(tmp_path / "m.gguf").checkpoint.config.rope
    assert rope.magnitude == pytest.approx(1.13863 * factor, 1e-5)


def test_it_stops_where_llama_cpp_does_and_keeps_its_sampling_defaults():
    stops = ["<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
    tokens = [*stops, "<|im_start|>", "<|fim_middle|>", "<PAD>"]
    given = {"tokens": tokens, "eos_token_id": 0, "fim_pad_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in given.items()}
    folder = TokenizerFolder(metadata | {"general.sampling.temp": 0.5}, "qwen2")
    assert folder.json("config.json")["eos_token_id"] == list(range(len(stops)))
    assert folder.json("generation_config.json") == {"temperature": 0.5}
