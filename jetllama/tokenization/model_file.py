"""What the two kinds of tokenizer.model share: a fine-tune's tokens come from the settings beside it."""

import re
from abc import abstractmethod
from functools import cached_property

from jetllama.tokenization.tokenizer import Tokenizer, any_of


class ModelFileTokenizer(Tokenizer):
    def add_token(self, name: str, token: int, special: bool | None) -> None:
        """Past the file's end, in a reserved place, or to make one of its own pieces special.

        With None, the settings do not say whether it is special, and a new one is taken to be.
        """
        if self.piece(token) and not (special and self.piece(token) == self.spell(name)):
            return
        self.pieces += [b""] * (token + 1 - len(self.pieces))
        if special is False and self.specials.get(name) != token:
            self.pieces[token] = self.spell(name)
            self.added = {**self.added, name: token}
        else:
            self.pieces[token] = b""
            self.specials[name] = token

    def spell(self, name: str) -> bytes:
        """What an ordinary token of this name adds to the output."""
        return name.encode()

    @abstractmethod
    def encode_own(self, text: str, at_start: bool) -> list[int]:
        """With the file's own pieces alone."""

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, at_start=True)

    def encode_after_special(self, text: str) -> list[int]:
        return self._encode(text, at_start=False)

    def _encode(self, text: str, at_start: bool) -> list[int]:
        first, *rest = self._added_pattern.split(text) if self.added else [text]
        ids = self.encode_own(first, at_start)
        for name, after in zip(rest[::2], rest[1::2]):
            ids += [self.added[name], *self.encode_own(after, at_start=False)]
        return ids

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return any_of(self.added)
