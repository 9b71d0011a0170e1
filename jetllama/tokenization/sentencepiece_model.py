"""Llama 2's tokenizer.model."""

from pathlib import Path

import sentencepiece

from jetllama.tokenization.tokenizer import Tokenizer, builtin_template, byte_of_piece


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        self._model = model
        ids = range(model.get_piece_size())
        self.pieces = [self._bytes(i) for i in ids]
        self.specials = {model.id_to_piece(i): i for i in ids if model.is_control(i)}
        self.adds_space = self.pieces[self.encode_plain("a")[0]].startswith(b" ")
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
        return name.replace("▁", " ").encode()

    def encode_plain(self, text: str) -> list[int]:
        return list(self._model.encode(text))
