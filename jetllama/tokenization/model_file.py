"""The base of both kinds of tokenizer.model, whose added tokens come from the settings."""

import re
from abc import abstractmethod
from functools import cached_property

from jetllama.tokenization.tokenizer import Tokenizer, any_of


class ModelFileTokenizer(Tokenizer):
    def add_token(self, name: str, token: int, special: bool | None) -> None:
        """Adds a token past the file's end or at a reserved id, or makes a file's piece special.

        `special` is None if the settings do not say, and a new token is then taken to be special.
        """
        if self.piece(token) and not (special and self.piece(token) == self.name_to_bytes(name)):
            return
        self.pieces += [b""] * (token + 1 - len(self.pieces))
        if special is False and self.specials.get(name) != token:
            self.pieces[token] = self.name_to_bytes(name)
            self.added = {**self.added, name: token}
        else:
            self.pieces[token] = b""
            self.specials[name] = token

    def name_to_bytes(self, name: str) -> bytes:
        """The bytes that an ordinary token of this name adds to the output."""
        return name.encode()

    @abstractmethod
    def encode_base(self, text: str, at_start: bool) -> list[int]:
        """Encodes text with the file's own vocabulary, ignoring added tokens."""

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, at_start=True)

    def encode_after_special(self, text: str) -> list[int]:
        return self._encode(text, at_start=False)

    def _encode(self, text: str, at_start: bool) -> list[int]:
        first, *rest = self._added_pattern.split(text) if self.added else [text]
        ids = self.encode_base(first, at_start)
        for name, after in zip(rest[::2], rest[1::2]):
            ids += [self.added[name], *self.encode_base(after, at_start=False)]
        return ids

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return any_of(self.added)
