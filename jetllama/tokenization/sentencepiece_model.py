"""Llama 2's tokenizer.model."""

from collections.abc import Collection
from pathlib import Path

import sentencepiece

from jetllama.tokenization.model_file import ModelFileTokenizer
from jetllama.tokenization.tokenizer import builtin_template, byte_of_piece


class SentencePieceTokenizer(ModelFileTokenizer):
    adds_space_after_special = True  # The `legacy` setting of `transformers`.

    def __init__(self, path: Path) -> None:
        model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        self._model = model
        ids = range(model.get_piece_size())
        self.pieces = [self._bytes(i) for i in ids]
        self.specials = {model.id_to_piece(i): i for i in ids if not self.pieces[i]}
        self.other_tokens = {"unk_token": model.id_to_piece(model.unk_id())}
        self.byte_tokens = frozenset(filter(model.is_byte, ids))
        self._file_adds_space = self.pieces[model.encode("a")[0]].startswith(b" ")
        self.adds_prefix_space = self._file_adds_space
        if model.bos_id() >= 0:
            self.bos_token = model.id_to_piece(model.bos_id())
        if model.eos_id() >= 0:
            self.eos_token = model.id_to_piece(model.eos_id())
        self.chat_template = builtin_template("llama2")

    def _bytes(self, token: int) -> bytes:
        """What a token adds to the output."""
        name: str = self._model.id_to_piece(token)
        if self._model.is_control(token) or self._model.is_unknown(token):
            return b""
        if self._model.is_byte(token):
            return byte_of_piece(name)
        return self.name_to_bytes(name)

    def name_to_bytes(self, name: str) -> bytes:
        return name.replace("▁", " ").encode()

    def keep_special_only(self, names: Collection[str]) -> None:
        """Turns all other control tokens of the file into text, as `transformers` does."""
        kept = {*names, self.bos_token, self.eos_token, *self.other_tokens.values()}
        for name, token in list(self.specials.items()):
            if name not in kept and token < self._model.get_piece_size():
                self.pieces[token] = self.name_to_bytes(name)
                del self.specials[name]

    def make_special(self, name: str) -> None:
        """Makes the piece of this name special, if the file has one."""
        token = self._model.piece_to_id(name)
        if not self._model.is_unknown(token):
            self.add_token(name, token, special=True)

    def encode_base(self, text: str, at_start: bool) -> list[int]:
        spaced = self.adds_prefix_space and (at_start or self.adds_space_after_special)
        if not text or spaced == self._file_adds_space:
            ids = self._model.encode(text)
        elif spaced:
            ids = self._model.encode(text if text.startswith(" ") else f" {text}")
        else:  # Encode after a line break, which takes the prefix space, and drop the line break.
            ids = self._model.encode(f"\n{text}")[len(self._model.encode("\n")) :]
        return [each for token in ids for each in self._as_text(token)]

    def _as_text(self, token: int) -> list[int]:
        """Spells out one of the file's pieces that the settings have made special."""
        if self.pieces[token] or self._model.is_unknown(token):
            return [token]
        spelt = []
        for character in self._model.id_to_piece(token):
            own = self._model.piece_to_id(character)
            as_bytes = [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in character.encode()]
            spelt += [own] if self.pieces[own] else as_bytes
        return spelt
