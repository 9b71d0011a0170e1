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


def byte_of_piece(name: str) -> bytes:
    """The byte that a piece such as `<0x41>` stands for."""
    return bytes.fromhex(name.removeprefix("<0x").removesuffix(">"))


class Tokenizer(ABC):
    """Text to ids and back. A subclass encodes plain text and fills in the tables below."""

    file: Path
    pieces: list[bytes]  # What each id adds to the output. Special tokens add nothing.
    specials: dict[str, int]  # The id of each special token, by its name.
    bos_token = ""
    eos_token = ""
    adds_bos = True  # Whether a prompt starts with BOS.
    adds_space = False  # Whether encoding puts a space in front, for decoding to take off.
    stop_ids: frozenset[int] = frozenset()
    chat_template: str | None = None

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Encodes text with no BOS, taking the names of special tokens as ordinary text."""

    def encode_marked(self, text: str) -> list[int]:
        """Encodes text with no BOS, turning the names of special tokens into those tokens."""
        return self.encode_parts(self.special_pattern.split(text))

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Encodes parts that alternate between plain text and the name of a special token."""
        ids: list[int] = []
        for index, part in enumerate(parts):
            ids += [self.specials[part]] if index % 2 else self.encode_plain(part)
        return ids

    def encode(self, text: str) -> list[int]:
        """Encodes a raw prompt: special tokens by name, and a BOS if the model uses one."""
        return self.with_bos(self.encode_marked(text))

    def with_bos(self, ids: Sequence[int]) -> list[int]:
        """Puts a BOS in front, if the model uses one and the ids do not start with it."""
        bos = self.specials.get(self.bos_token)
        if bos is None or not self.adds_bos or (len(ids) and ids[0] == bos):
            return list(ids)
        return [bos, *ids]

    def piece(self, token: int) -> bytes:
        """What a token adds to the output. Ids that only pad the model's vocabulary add nothing."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of whole tokens, without the special ones. `TextStream` decodes as they come."""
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
        """The most bytes of input that one token can stand for."""
        return max(map(len, [*self.pieces, *(name.encode() for name in self.specials)]))

    @cached_property
    def _special_names(self) -> dict[int, str]:
        return {token: name for name, token in self.specials.items()}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches any special token's name, in a group so that `split` keeps the names."""
        names = sorted(self.specials, key=len, reverse=True)
        choices = "|".join(map(re.escape, names)) or "(?!)"  # The latter never matches.
        return re.compile(f"({choices})")


class ByteTokenizer(Tokenizer):
    """For random weights, which come with no tokenizer: text is bytes, and other ids show as [id]."""

    chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

    def __init__(self, vocab: int) -> None:
        self.pieces = [bytes([i]) if i < 256 else b"[%d]" % i for i in range(vocab)]
        self.specials = {}

    def encode_plain(self, text: str) -> list[int]:
        return list(text.encode())
