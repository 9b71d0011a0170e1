"""Each token of each tokenizer decodes as in `transformers`, whole and streamed."""

import json

import pytest
import tokenizers
import transformers

from jetllama.chat.templates import encode_chat
from jetllama.tokenization.loading import load_tokenizer
from jetllama.tokenization.streaming import TextStream
from jetllama.util.files import open_folder
from tests import checkpoints as ck
from tests.tokenizer_files import FINE_TUNES, fine_tune, write_llama2


def assert_decodes_alike(folder):
    ours = load_tokenizer(open_folder(folder))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    (letter, *_) = ours.encode_continuing("a")
    runs = [[letter, token, letter] for token in range(len(ours.pieces))]
    assert len(runs) == len(theirs)
    expected = theirs.batch_decode(
        runs, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    wrong = []
    for ids, text in zip(runs, expected):
        stream = TextStream(ours)
        streamed = "".join(map(stream.push, ids)) + stream.flush()
        if not ours.decode(ids) == streamed == text:
            wrong.append((ids[1], ours.decode(ids), text))
    assert not wrong[:10]


@pytest.mark.parametrize("name", FINE_TUNES)
def test_those_of_fine_tunes(name, source, tmp_path):
    assert_decodes_alike(fine_tune(name, source, tmp_path))


def test_one_whose_added_tokens_are_runs_of_spaces_as_gemmas_are(tmp_path):
    names = ["<pad>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "▁", "▁a", "▁▁"]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(["<pad>", "<eos>"])
    added = ["▁▁", "▁▁▁▁", "\n\n", "<table>"]
    tokenizer.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in added])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    assert_decodes_alike(tmp_path)
    assert load_tokenizer(open_folder(tmp_path)).decode([tokenizer.token_to_id("▁▁▁▁")]) == "    "


def test_a_byte_level_one_with_added_tokens_in_either_spelling(tmp_path):
    ck.write_tokenizer(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["ĠĠĠx", "    ", "龘龘", "a b"])
    tokenizer.save_pretrained(tmp_path)
    assert_decodes_alike(tmp_path)


def test_a_sentencepiece_file_has_the_tokens_that_its_settings_name(source, tmp_path):
    write_llama2(tmp_path, source)
    template = "{{ unk_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "chat_template": template,
        "unk_token": "<unk>",
    }
    settings["added_tokens_decoder"] = {"32000": {"content": "▁▁x", "special": False}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = load_tokenizer(open_folder(tmp_path))
    ids = encode_chat(ours, [{"role": "user", "content": "<unk>"}])
    assert ids.count(0) == 1 and ids[0] == 0 and ours.decode(ids).strip() == "<unk>"
    assert ours.encode("<unk>") == [
        1,
        *transformers.AutoTokenizer.from_pretrained(tmp_path)("<unk>").input_ids[-1:],
    ]
    assert ours.piece(32000) == b"  x"
