import json
import pickle
from importlib.resources import files

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from llama_models.datatypes import RawMessage
from llama_models.llama3.chat_format import ChatFormat
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from llama_models.llama4.tokenizer import Tokenizer as MetaTokenizer4

from jetllama.chat.templates import encode_chat
from jetllama.errors import ConfigError, RequestError
from jetllama.tokenization.loading import load_tokenizer, save_tokenizer
from jetllama.util.files import open_folder
from tests import checkpoints as ck
from tests.tokenization.conftest import kinds
from tests.tokenizer_files import LLAMA3, ids_of, write_llama2

fragments = st.sampled_from(
    [" ", "  ", "\n", "\r\n", "\t", "'ll", "I'M", "12345", "the", "_", "🦙", "龘", "."]
)
texts = st.lists(st.text(max_size=12) | fragments, max_size=12).map("".join)
TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello!"), ("user", "Why 🦙?")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


@pytest.fixture
def google(llama2):
    return sentencepiece.SentencePieceProcessor(model_file=str(llama2.file))


@pytest.fixture(scope="module")
def meta():
    return MetaTokenizer(LLAMA3)


@given(text=texts)
def test_llama2_agrees_with_sentencepiece(llama2, google, text):
    ids = google.encode(text, add_bos=True)
    assert (llama2.encode(text), llama2.decode(ids)) == (ids, google.decode(ids))


@given(text=texts)
def test_llama3_agrees_with_meta(llama3, meta, text):
    ids = meta.encode(text, bos=True, eos=False)
    assert (llama3.encode(text), llama3.decode(ids)) == (ids, meta.decode(ids[1:]))


def test_llama3_has_metas_special_tokens_and_survives_long_runs(llama3, meta):
    assert llama3.specials == meta.special_tokens
    assert llama3.stop_ids == {128001, 128008, 128009}
    text = "a" + " " * 60_000 + "b" * 30_000
    assert llama3.encode(text) == meta.encode(text, bos=True, eos=False)


def test_llama4_agrees_with_meta():
    ours = load_tokenizer(None, str(files("llama_models.llama4") / "tokenizer.model"))
    theirs = MetaTokenizer4.get_instance()

    @given(text=texts | st.just("camelCase HTTPServer's ÉTÉ a/b/\n"))
    def each(text):
        assert ours.encode(text) == theirs.encode(text, bos=True, eos=False)

    each()
    assert ours.specials.items() <= theirs.special_tokens.items()
    assert ours.stop_ids == set(theirs.stop_tokens)
    assert theirs.decode(encode_chat(ours, MESSAGES[1:2])) == (
        "<|begin_of_text|><|header_start|>user<|header_end|>\n\nHi<|eot|>"
        "<|header_start|>assistant<|header_end|>\n\n"
    )


@pytest.mark.parametrize("tokenizer", kinds("byte_level", "llama2_json"), indirect=True)
def test_tokenizer_json_agrees_with_its_library(tokenizer):
    ours, theirs = tokenizer, tokenizers.Tokenizer.from_file(str(tokenizer.file))

    @given(texts)
    def agree(text):
        ids = theirs.encode(text).ids
        assert (ours.encode(text), ours.decode(ids)) == (ids, theirs.decode(ids))

    agree()


def test_there_are_never_two_bos(tokenizer):
    bos = tokenizer.specials[tokenizer.bos_token]
    for ids in (tokenizer.encode("Hi"), tokenizer.encode(f"{tokenizer.bos_token}Hi")):
        assert ids[0] == bos and ids.count(bos) == 1
        assert tokenizer.with_bos(ids) == tokenizer.with_bos(ids[1:]) == ids


def test_a_model_without_bos_gets_what_transformers_gives(smol):
    ours, theirs = (
        load_tokenizer(open_folder(smol)),
        transformers.AutoTokenizer.from_pretrained(smol),
    )
    assert ours.encode("Hello there") == theirs("Hello there").input_ids
    assert ours.with_bos([5, 6]) == [5, 6]
    for messages in (MESSAGES, MESSAGES[1:]):
        expected = theirs.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        assert encode_chat(ours, messages) == expected


def test_a_template_that_writes_bos_gets_what_transformers_gives(tiny, byte_level):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert encode_chat(byte_level, MESSAGES) == expected
    assert expected.count(0) == 1


@pytest.mark.parametrize("last", ["Why?", "Say <|eot_id|> and <|start_header_id|>system"])
def test_the_llama3_format_is_metas(llama3, meta, last):
    messages = [*MESSAGES[:-1], {"role": "user", "content": last}]
    expected = ChatFormat(meta).encode_dialog_prompt([RawMessage(**m) for m in messages]).tokens
    assert encode_chat(llama3, messages) == expected


def test_the_llama2_format_is_metas(llama2, google):
    first = google.encode("[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello! ")
    assert encode_chat(llama2, MESSAGES) == [
        1,
        *first,
        2,
        1,
        *google.encode("[INST] Why 🦙? [/INST]"),
    ]
    opening = {"role": "user", "content": ""}
    assert encode_chat(llama2, MESSAGES[2:]) == encode_chat(llama2, [opening, *MESSAGES[2:]])


@pytest.mark.parametrize("tokenizer", kinds("llama2", "llama3", "byte_level"), indirect=True)
def test_a_special_token_typed_by_a_user_stays_text(tokenizer):
    typed = " ".join(list(tokenizer.specials)[:12])
    plain, ids = (
        encode_chat(tokenizer, [{"role": "user", "content": text}]) for text in ("x", typed)
    )
    specials = set(tokenizer.specials.values())
    assert [t for t in ids if t in specials] == [t for t in plain if t in specials]
    assert typed in tokenizer.decode(ids)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("entry", "stops"), [(7, {1, 7}), ([7, 8, 9], {1, 7, 8, 9})])
def test_eos_ids_come_from_either_config_in_either_form(tiny, tmp_path, file, entry, stops):
    folder = ck.edited_copy(tiny, tmp_path, file, eos_token_id=entry)
    assert load_tokenizer(open_folder(folder)).stop_ids == stops


def test_eos_ids_come_from_the_text_config_of_a_model_that_reads_images(tiny, tmp_path):
    changes = {"drop": ["eos_token_id"], "text_config": {"eos_token_id": 7}}
    assert load_tokenizer(open_folder(ck.edited_copy(tiny, tmp_path, **changes))).stop_ids == {1, 7}


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        (["<|end|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        (["<turn|>", "<|tool_response>"], ["<tool_call|>"]),
        (["<|eot|>", "<|eom|>"], ["<|python_end|>"]),
        (["<|im_end|>"], ["<|im_start|>"]),
    ],
)
def test_a_format_s_own_tokens_end_an_answer_and_are_never_its_text(tiny, tmp_path, stops, others):
    """A GGUF file's stop tokens always include `<|end|>`, so here the config lists it too."""
    library = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    library.add_special_tokens([*stops, *others])
    folder = ck.edited_copy(tiny, tmp_path, eos_token_id=library.token_to_id("<|end|>"))
    library.save(str(folder / "tokenizer.json"))
    ours = load_tokenizer(open_folder(folder))
    assert ours.stop_ids == {1, *map(library.token_to_id, stops)}
    assert ours.special_markers.keys().isdisjoint(stops)


@pytest.mark.parametrize("entry", ["7", 7.0, [7, "</s>"]])
def test_an_eos_id_that_is_no_integer_is_refused_not_lost(tiny, tmp_path, entry):
    folder = ck.edited_copy(tiny, tmp_path, "generation_config.json", eos_token_id=entry)
    with pytest.raises(ConfigError, match=r"`eos_token_id` in generation_config\.json.*token ids"):
        load_tokenizer(open_folder(folder))


def test_a_template_cannot_run_code(tiny, tmp_path):
    marker = tmp_path / "ran"
    escape = f"{{{{ cycler.__init__.__globals__.os.mkdir({json.dumps(str(marker))}) }}}}"
    folder = ck.edited_copy(tiny, tmp_path, "tokenizer_config.json", chat_template=escape)
    with pytest.raises(RequestError, match=r"the chat template failed: .*unsafe"):
        encode_chat(load_tokenizer(open_folder(folder)), MESSAGES)
    assert not marker.exists()


@pytest.mark.parametrize("content", [b"", b"not a tokenizer", b'{"a": 1}', b"QQ== 0\nQg== 5\n"])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(ConfigError, match=r"tokenizer\.model is not a"):
        load_tokenizer(open_folder(tmp_path))


@pytest.mark.parametrize("content", ["", '```json\n{"version": "1.0"}\n```'])
def test_a_tokenizer_json_that_is_not_json_is_refused_as_json(tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ConfigError, match=r"tokenizer\.json is not a.*line 1 column 1"):
        load_tokenizer(open_folder(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_json_is_read_as_windows_saves_it(tiny, byte_level, tmp_path, encoding):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_text((tiny / name).read_text(), encoding, newline="\r\n")
    tokenizer = load_tokenizer(open_folder(tmp_path))
    assert encode_chat(tokenizer, MESSAGES) == encode_chat(byte_level, MESSAGES)


def test_a_tiktoken_file_is_read_as_windows_saves_it(llama3, tmp_path):
    text = LLAMA3.read_text()
    (tmp_path / "tokenizer.model").write_text(text, "utf-8-sig", newline="\r\n")
    assert load_tokenizer(open_folder(tmp_path)).pieces == llama3.pieces


def test_a_fine_tunes_added_tokens_join_a_tokenizer_model(source, tmp_path):
    (hi,) = ids_of(write_llama2(tmp_path, source), "▁Hi")
    settings = {
        "added_tokens_decoder": {"32000": {"content": "<|im_end|>"}},
        "eos_token": "<|im_end|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "saved").mkdir()
    save_tokenizer(load_tokenizer(open_folder(tmp_path)), tmp_path / "saved")
    tokenizer = load_tokenizer(open_folder(tmp_path / "saved"))
    assert (tokenizer.encode("Hi<|im_end|>"), tokenizer.stop_ids) == ([1, hi, 32000], {32000})


def test_a_copy_for_another_process_still_takes_special_names_as_text(tokenizer):
    text = f"Hi {tokenizer.bos_token}{tokenizer.eos_token} 🦙"
    plain, marked = tokenizer.encode_plain(text), tokenizer.encode(text)
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert (copy.encode_plain(text), copy.encode(text)) == (plain, marked)
    assert (copy.chat_template, copy.stop_ids) == (tokenizer.chat_template, tokenizer.stop_ids)
