"""The tokenizer.model of Llama 3 or 4: a line of base64 and a rank for each token."""

import base64
import re
from pathlib import Path
from typing import NamedTuple

import tiktoken

from jetllama.tokenization.model_file import ModelFileTokenizer
from jetllama.tokenization.tokenizer import builtin_template
from jetllama.util.files import read_text

# The file holds only the ranks. The split pattern and the special tokens are fixed by the model.
LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K_SPLIT = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Generation(NamedTuple):
    split: str
    specials: tuple[str, ...]  # They follow the ranks.
    template: str


_LLAMA_3 = _Generation(
    LLAMA_3_SPLIT,
    (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag", "image"),
        *(f"reserved_special_token_{i}" for i in range(2, 246)),
    ),
    "llama3",
)
_LLAMA_4 = _Generation(
    O200K_SPLIT,
    # Later ids are reserved or are for images. Like any id with no piece, they add no text.
    (
        *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
        *("header_start", "header_end", "eom", "eot", "step"),
        *(f"text_post_train_reserved_special_token_{i}" for i in range(6)),
        *("python_start", "python_end", "finetune_right_pad"),
    ),
    "llama4",
)
_LLAMA_4_RANKS = 200_000
_BYTE_VALUES = 256  # Each has a token of its own.
# tiktoken overflows its stack on a very long run of one kind of character, so runs are cut.
_MAX_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


class TiktokenTokenizer(ModelFileTokenizer):
    bos_token = "<|begin_of_text|>"
    eos_token = "<|end_of_text|>"

    def __init__(self, path: Path) -> None:
        words = read_text(path).split()
        ranks = {base64.b64decode(t): int(rank) for t, rank in zip(words[::2], words[1::2])}
        if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < _BYTE_VALUES:
            raise ValueError("its ranks have gaps")
        split, specials, template = _LLAMA_4 if len(ranks) == _LLAMA_4_RANKS else _LLAMA_3
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=split, mergeable_ranks=ranks, special_tokens={}
        )
        self.pieces = sorted(ranks, key=ranks.__getitem__) + [b""] * len(specials)
        self.specials = {f"<|{name}|>": len(ranks) + i for i, name in enumerate(specials)}
        self.chat_template = builtin_template(template)

    def encode_base(self, text: str, at_start: bool) -> list[int]:
        cuts = [0]
        if len(text) > _MAX_RUN:
            for run in _RUN.finditer(text):
                cuts += range(run.start() + _MAX_RUN, run.end(), _MAX_RUN)
        parts = (text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)]))
        return [token for part in parts for token in self._encoding.encode_ordinary(part)]
