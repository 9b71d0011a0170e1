"""Tokenizers and configs as real fine-tunes save them. The ids are those of `transformers`."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jetllama import ConfigError, Logprob, RequestError, SamplingParams
from jetllama.api.outputs import Delta, Prefill
from jetllama.chat.templates import encode_chat, render_chat
from jetllama.checkpoint_convert.readers.hugging_face import parse_config
from jetllama.checkpoint_convert.readers.meta import rope_and_length
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import InputProcessor, RequestLimits
from jetllama.server.dialects.dialect import ServedModel
from jetllama.server.dialects.openai.completions import OpenAICompletions
from jetllama.server.dialects.tokenize import DetokenizeBody
from jetllama.tokenization.loading import load_tokenizer, save_tokenizer
from jetllama.util.files import open_folder
from tests import checkpoints as ck
from tests.converting import convert
from tests.tokenization.conftest import kinds
from tests.tokenizer_files import fine_tune, ids_of, write_llama2

HI = [{"role": "user", "content": "Hi"}]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def loaded_and_saved(folder, tmp_path):
    """The tokenizer as loaded, and as a converted checkpoint would give it back."""
    tokenizer = load_tokenizer(open_folder(folder))
    (saved := tmp_path / "saved").mkdir()
    save_tokenizer(tokenizer, saved)
    return tokenizer, load_tokenizer(open_folder(saved))


def test_ordinary_pieces_that_the_config_makes_special(source, tmp_path):
    folder = fine_tune("yi-6b-chat", source, tmp_path)
    (hi,) = ids_of(folder / "tokenizer.model", "Hi")
    for yi in loaded_and_saved(folder, tmp_path):
        assert yi.decode([6, hi, 8, 7]) == "Hi"
        ids = encode_chat(yi, turns("a<|im_end|>b"))
        assert (ids.count(6), ids.count(7)) == (2, 1) and "a<|im_end|>b" in yi.decode(ids)


def test_an_added_token_that_is_not_special_is_text(source, tmp_path):
    a, b = ids_of(write_llama2(tmp_path, source), "▁a", "▁b")
    added = {"32000": {"content": "<think>", "special": False}}
    settings = {"added_tokens_decoder": added, "legacy": False}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    for tokenizer in loaded_and_saved(tmp_path, tmp_path):
        assert tokenizer.decode([a, 32000, b]) == "a<think> b"
        assert tokenizer.encode("a<think> b") == [1, a, 32000, b]


def test_the_config_says_where_a_space_goes(source, tmp_path):
    folder = fine_tune("vila", source, tmp_path)
    expected = ids_of(folder / "tokenizer.model", "<s>", "▁Hi", ".", "</s>", "Next")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for vila in loaded_and_saved(folder, tmp_path):
        assert vila.encode("Hi.</s>Next") == expected
        for text in (" Hi", "a </s> b\n", "</s>🦙", "\n\nx</s>\n\ny"):
            assert vila.encode(text)[1:] == theirs.encode(text, add_special_tokens=False), text


def test_an_early_llama_2_tokenizer_json_chats_as_metas_file_does(source, llama2, tmp_path):
    early = load_tokenizer(open_folder(fine_tune("llama2-normalized", source, tmp_path)))
    conversation = turns("Hi", "Hello!", "Why?")
    ids = encode_chat(early, conversation)
    assert ids == encode_chat(llama2, conversation) and ids[ids.index(2) + 1] == 1


def test_a_name_typed_in_one_message_changes_no_other_turn(llama2_json):
    plain, typed = (
        encode_chat(llama2_json, turns(text, "Hello!", "Why?")) for text in ("x", "</s>")
    )
    assert plain[:3] == typed[:3] and plain[plain.index(2) :] == typed[typed.index(2) :]


def test_a_pad_token_past_the_embedding_is_refused_only_in_a_prompt(tmp_path):
    folder = ck.write_tiny(tmp_path, vocab_size=300)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with ck.small_llm(folder) as llm:
        assert llm.generate("Why?", SamplingParams(regex="ok"))[0].text == "ok"
        with pytest.raises(RequestError, match="has 300; token ids run from 0 to 299"):
            llm.generate("Why<pad>")


def test_tokens_named_only_in_the_special_tokens_map_are_rendered(tiny, tmp_path):
    template = "{{ messages[0].content }}{{ eos_token }}{{ pad_token }}"
    folder = ck.edited_copy(
        tiny, tmp_path / "in", "tokenizer_config.json", ["eos_token"], chat_template=template
    )
    names = {"eos_token": {"content": "</s>"}, "pad_token": "<s>"}
    (folder / "special_tokens_map.json").write_text(json.dumps(names))
    for tokenizer in loaded_and_saved(folder, tmp_path):
        assert render_chat(tokenizer, HI) == "Hi</s><s>"


def test_a_stop_string_may_name_a_special_token(tiny):
    params = ck.greedy(5, stop=["</s>"], logit_bias={1: 100})
    (result,) = ck.small_llm(tiny).generate("Why?", params)
    assert (result.token_ids, result.finish_reason) == ([1], "stop")


def test_stretched_rope_allows_its_stretched_length(tiny):
    raw = json.loads((tiny / "config.json").read_text())
    stretched = {"max_position_embeddings": 4096, "rope_scaling": {"type": "linear", "factor": 4.0}}
    raw.pop("rope_parameters")
    assert parse_config(raw | stretched).max_length == 16384
    assert rope_and_length({"rope_theta": 1_000_000})[1] == 16384


@pytest.mark.parametrize("tokenizer", kinds("llama2", "llama2_json", "llama3"), indirect=True)
def test_no_two_tokens_share_a_label(tokenizer):
    ids = range(len(tokenizer.pieces) + 2)
    assert len(set(map(tokenizer.display_text, ids))) == len(ids)
    assert tokenizer.display_text(tokenizer.encode_plain("\n")[-1]) == "\n"


def test_an_echo_has_true_offsets_and_detokenize_keeps_special_tokens(llama2):
    prompt = "Hi 🦙 you</s>Go on"
    processor = InputProcessor(llama2, RequestLimits(32000, 99, 99, 1, 16, 9, 99))
    body = json.dumps({"prompt": prompt, "echo": True, "logprobs": 0, "stream": True})
    dialect = OpenAICompletions(body.encode(), ServedModel("m", llama2))
    (request,) = processor.admit(dialect.query())
    answers = Answers([request])
    scored = [Logprob(token, -1.0, {}) for token in request.prompt[1:]]
    answers.add(request, Prefill(prompt_logprobs=scored))
    (choice,) = dialect.streamed_choices(Delta(0, (), ""), answers)
    assert (choice["logprobs"]["tokens"][-1], choice["logprobs"]["text_offset"][-1]) == (" on", 14)
    tokens = ids_of(llama2.file, "▁Hi", "</s>")
    assert DetokenizeBody(tokens=tokens).reply(processor, "") == {"prompt": "Hi</s>"}


def test_a_template_from_a_file_replaces_the_checkpoints_and_is_converted(tiny, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(
        "Q: {{ messages[0].content }}\nA:", "utf-8-sig", newline="\r\n"
    )
    stored = convert(tiny, tmp_path / "out", chat_template=str(file))
    for config in (ck.small_config(tiny, chat_template=str(file)), ck.small_config(stored)):
        assert render_chat(ModelLoader.open(config).tokenizer(), HI) == "Q: Hi\nA:"
    with pytest.raises(ConfigError, match="is not a Jinja chat template"):
        ModelLoader.open(
            ck.small_config(tiny, chat_template=str(tiny / "tokenizer_config.json"))
        ).tokenizer()


def test_an_adapter_whose_base_is_missing_says_so(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "/no/base"}')
    with pytest.raises(ConfigError, match="is an adapter for /no/base"):
        ModelLoader.open(ck.small_config(tmp_path))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_vocab_json_and_merges_txt_agree_with_transformers(tiny, tmp_path, newline):
    folder = ck.edited_copy(
        tiny,
        tmp_path / "in",
        "tokenizer_config.json",
        add_bos_token=True,
        unk_token="</s>",
        tokenizer_class="GPT2Tokenizer",
    )
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<|extra|>": 300}')
    theirs = transformers.GPT2Tokenizer.from_pretrained(folder)
    (folder / "merges.txt").write_text((folder / "merges.txt").read_text(), newline=newline)
    ours = [
        ModelLoader.open(ck.small_config(each)).tokenizer()
        for each in (folder, convert(folder, tmp_path / "out"))
    ]
    fragments = st.sampled_from([" ", "\n", " the", "</s>", "<|extra|>", "lists", "🦙"])

    @given(st.lists(st.text(max_size=8) | fragments, max_size=8).map("".join))
    def agree(text):
        expected = [0, *theirs.encode(text, add_special_tokens=False)]
        assert [each.encode(text) for each in ours] == [expected] * 2

    agree()
