"""The interface that every kind of tokenizer implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib.resources import files
from pathlib import Path


def builtin_template(name: str) -> str:
    """The chat template of one of Meta's formats, since Meta's tokenizer files hold none."""
    return (files("jetllama.tokenization") / "templates" / f"{name}.jinja").read_text()


class Tokenizer(ABC):
    file: Path
    pieces: list[bytes]  # What each id adds to the output. Special tokens add nothing.
    specials: dict[str, int]
    bos_token = ""
    eos_token = ""
    adds_bos = True  # Whether a prompt starts with BOS.
    adds_space = False  # Whether encoding puts a space in front, for decoding to take off.
    stop_ids: frozenset[int] = frozenset()
    chat_template: str | None = None

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """No BOS, and the names of special tokens are ordinary text."""

    def encode_marked(self, text: str) -> list[int]:
        """No BOS, and the names of special tokens become those tokens."""
        return self.encode_parts(self.special_pattern.split(text))

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Parts alternate between plain text and the name of a special token."""
        ids: list[int] = []
        for index, part in enumerate(parts):
            ids += [self.specials[part]] if index % 2 else self.encode_plain(part)
        return ids

    def encode(self, text: str) -> list[int]:
        """A raw prompt."""
        return self.with_bos(self.encode_marked(text))

    def with_bos(self, ids: Sequence[int]) -> list[int]:
        """Exactly one BOS in front, if the model uses one."""
        bos = self.specials.get(self.bos_token)
        if bos is None or not self.adds_bos or (len(ids) and ids[0] == bos):
            return list(ids)
        return [bos, *ids]

    def piece(self, token: int) -> bytes:
        """A model's vocabulary may be padded past the tokenizer's."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def decode(self, ids: Iterable[int]) -> str:
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def label(self, token: int) -> str:
        """One token, for people: as `piece`, but a special token has its name."""
        try:
            return self._special_names.get(token) or self.piece(token).decode()
        except UnicodeDecodeError:  # OpenAI's spelling.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece(token))

    @cached_property
    def longest_token(self) -> int:
        """In bytes of input."""
        return max(map(len, [*self.pieces, *(name.encode() for name in self.specials)]))

    @cached_property
    def _special_names(self) -> dict[int, str]:
        return {token: name for name, token in self.specials.items()}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        names = sorted(self.specials, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")


class ByteTokenizer(Tokenizer):
    """For random weights, which come with no tokenizer: text is bytes, and other ids show as [id]."""

    chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

    def __init__(self, vocab: int) -> None:
        self.pieces = [bytes([i]) if i < 256 else b"[%d]" % i for i in range(vocab)]
        self.specials = {}

    def encode_plain(self, text: str) -> list[int]:
        return list(text.encode())
