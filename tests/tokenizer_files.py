"""Tokenizer files of the kinds that Llama 2, Llama 3 and their fine-tunes have.

Each writer fills a folder with our own likeness of a published tokenizer.
"""

import io
import json
from functools import cache
from importlib.resources import files
from pathlib import Path

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests import published

LLAMA3 = Path(str(files("llama_models.llama3") / "tokenizer.model"))
LLAMA2_SIZE = 32000
_TEXT = [
    "Hi. Hi there, you. Hello! Hello big world. Why? Be brief. Go on, and on.",
    '"Hi" is a word, "Next" is another, and b is a letter (Next: one two three).',
    "def __init__(a_b):\n    if a != b:\n        return {'x': [1234567890, 0.5]}",
    "I'll say that the café is open, and I'M told that the theatre is too.",
]
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{{ m.content }}<|im_end|>"
    "{% endfor %}<|im_start|>assistant"
)


def _train(**options):
    """With Llama 2's settings: text is kept as it is, and what no piece spells becomes bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXT),
        model_writer=model,
        model_type="bpe",
        vocab_size=1000,
        hard_vocab_limit=False,
        character_coverage=1,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@cache
def _like_llama2():
    """Rare characters fill it to Llama 2's size, which is how that vocabulary is recognized."""
    model = ModelProto.FromString(_train())
    for token in range(len(model.pieces), LLAMA2_SIZE):
        model.pieces.add(piece=chr(0x20000 + token), score=-token)
    return model.SerializeToString()


def write_llama2(folder, source):
    """Returns the path of the `tokenizer.model`."""
    file = folder / "tokenizer.model"
    if source == "published":
        file.symlink_to(published.path("llama2-tokenizer.model"))
    else:
        file.write_bytes(_like_llama2())
    return file


def write_llama2_json(folder, source):
    """As `transformers` converts it: byte fallback, and a space in front."""
    import transformers

    file = write_llama2(folder, source)
    converted = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    file.unlink()
    converted.save_pretrained(folder)


def _write_settings(folder, specials, **settings):
    added = {token: {"content": name, "special": True} for token, name in specials.items()}
    settings |= {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_like_early_llama2(folder):
    """A normalizer adds the spaces, and it applies to the names of special tokens too."""
    write_llama2_json(folder, "own")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    content = json.loads(tokenizer.to_str())
    for added in content["added_tokens"]:
        added["normalized"] = True
    (folder / "tokenizer.json").write_text(json.dumps(content))
    settings = {
        f"{role}_token": {"__type": "AddedToken", "content": name, "normalized": True}
        for role, name in {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}.items()
    }
    settings["tokenizer_class"] = "LlamaTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_like_vila(folder):
    """The file adds no space. The settings put one before the text, but not after a special token."""
    model = ModelProto.FromString(_train())
    model.normalizer_spec.add_dummy_prefix = False
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    specials = dict(enumerate(["<unk>", "<s>", "</s>"]))
    _write_settings(folder, specials, legacy=False, add_prefix_space=True, pad_token="<unk>")


def _write_like_yi(folder):
    """The settings make some of the file's ordinary pieces special, and omit its control tokens."""
    bos, eos, chat = (
        "<|startoftext|>",
        "<|endoftext|>",
        ["<|im_start|>", "<|im_end|>", "<|im_sep|>"],
    )
    model = _train(
        bos_piece=bos,
        eos_piece=eos,
        control_symbols=["<|one|>", "<|two|>", "<|three|>"],
        user_defined_symbols=chat,
        add_dummy_prefix=False,
    )
    (folder / "tokenizer.model").write_bytes(model)
    _write_settings(
        folder,
        dict(enumerate(["<unk>", bos, eos])) | dict(enumerate(chat, 6)),
        bos_token=bos,
        eos_token=eos,
        additional_special_tokens=chat,
        add_bos_token=False,
        legacy=True,
        chat_template=_CHATML,
    )


FINE_TUNES = {
    "llama2-normalized": _write_like_early_llama2,
    "vila": _write_like_vila,
    "yi-6b-chat": _write_like_yi,
}


def fine_tune(name, source, parent):
    """The folder of a fine-tune's tokenizer. Our own is written under `parent`."""
    if source == "published":
        return published.path(f"tokenizers/{name}")
    (folder := parent / name).mkdir()
    FINE_TUNES[name](folder)
    return folder


def ids_of(file, *pieces):
    """The ids that a SentencePiece file gives to these pieces."""
    model = sentencepiece.SentencePieceProcessor(str(file))
    ids = model.piece_to_id(list(pieces))
    assert model.unk_id() not in ids
    return ids
