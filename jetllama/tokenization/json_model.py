"""Hugging Face's tokenizer.json."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from jetllama.files import read_text
from jetllama.tokenization.tokenizer import Tokenizer, byte_of_piece

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


def _byte_level_alphabet() -> dict[int, int]:
    """A table for `str.translate`, from a byte-level vocabulary's letters to the bytes they mean.

    It spells visible Latin-1 as itself, and the other bytes in order from U+0100 up.
    """
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    return {256 + index: byte for index, byte in enumerate(hidden)}


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        self._source = read_text(path)
        self._marked = self._build()
        decoder = json.loads(self._source).get("decoder") or {"type": "none"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        if unknown := steps.keys() - _DECODERS:
            raise ValueError(f"its decoder ({', '.join(unknown)}) is not one that Llama uses")

        vocabulary = self._marked.get_vocab(with_added_tokens=True)
        added = self._marked.get_added_tokens_decoder()
        alphabet = _byte_level_alphabet()
        self.pieces = [b""] * (max(vocabulary.values()) + 1)
        for name, token in vocabulary.items():
            if token in added:
                self.pieces[token] = b"" if added[token].special else name.encode()
            elif "ByteLevel" in steps:
                self.pieces[token] = name.translate(alphabet).encode("latin-1")
            elif "ByteFallback" in steps and _BYTE_PIECE.fullmatch(name):
                self.pieces[token] = byte_of_piece(name)
            else:
                self.pieces[token] = name.replace("▁", " ").encode()
        self.specials = {entry.content: token for token, entry in added.items() if entry.special}
        self.adds_space = bool(steps.get("Strip", {}).get("start")) or (
            "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        )
        # The file says whether a prompt starts with BOS only by what it does to one.
        first = self._marked.encode("a", add_special_tokens=True).tokens[:1]
        self.adds_bos = bool(first) and first[0] in self.specials
        self.bos_token = first[0] if self.adds_bos else ""

    def _build(self) -> tokenizers.Tokenizer:
        """The library's tokenizer, without any truncation or padding that the file asks for."""
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(self._source)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A second copy for plain text, since threads cannot share one and switch its mode."""
        tokenizer = self._build()
        tokenizer.encode_special_tokens = True  # That is, encode their names as text.
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        """The library's pickle loses that mode, so a copy builds `_plain` afresh."""
        return {name: value for name, value in vars(self).items() if name != "_plain"}

    # Of the library's calls, only the batch ones let other threads run.
    def encode_plain(self, text: str) -> list[int]:
        return list(self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_marked(self, text: str) -> list[int]:
        return list(self._marked.encode_batch_fast([text], add_special_tokens=False)[0].ids)
