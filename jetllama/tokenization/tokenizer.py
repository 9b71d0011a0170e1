"""The interface that every kind of tokenizer implements."""

import re
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

from jetllama.tokenization import markers


def builtin_template(name: str) -> str:
    """The chat template of one of Meta's formats, since Meta's tokenizer files hold none."""
    return (files("jetllama.tokenization") / "templates" / f"{name}.jinja").read_text()


def byte_of_piece(name: str) -> bytes:
    """The byte that a piece such as `<0x41>` stands for."""
    return bytes.fromhex(name.removeprefix("<0x").removesuffix(">"))


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the names, in a group so that `split` keeps them."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")  # `(?!)` never matches.


class Tokenizer(ABC):
    """Text to ids and back. A subclass encodes plain text and fills in the tables below."""

    file: Path
    pieces: list[bytes]  # What each id adds to the output. Special tokens add nothing.
    specials: dict[str, int]  # The id of each special token, by its name.
    added: Mapping[str, int] = {}  # Tokens that a fine-tune added, which are ordinary text.
    byte_tokens: frozenset[int] = frozenset()  # Byte fallback tokens, such as `<0x41>`.
    bos_token = ""
    eos_token = ""
    other_tokens: Mapping[str, str] = {}  # Names by role, such as `pad_token`, for the template.
    adds_bos = True  # Whether a prompt starts with BOS.
    adds_prefix_space = False  # Whether encoding adds a prefix space, which decoding removes.
    stop_ids: frozenset[int] = frozenset()
    generation_config: Mapping[str, Any] = {}  # The checkpoint's generation_config.json.
    chat_template: str | None = None
    tool_template: str | None = None  # Replaces `chat_template` when a request has tools.

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Encodes text with no BOS, taking the names of special tokens as ordinary text."""

    def encode_with_specials(self, text: str) -> list[int]:
        """Encodes text with no BOS, turning the names of special tokens into those tokens."""
        return self.encode_parts(self.special_pattern.split(text))

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Encodes parts that alternate between plain text and the name of a special token."""
        ids = self.encode_plain(parts[0])
        for name, text in zip(parts[1::2], parts[2::2]):
            ids += [self.specials[name], *self.encode_after_special(text)]
        return ids

    def encode_after_special(self, text: str) -> list[int]:
        """Encodes plain text that follows a special token, and so may get no prefix space."""
        return self.encode_plain(text)

    def encode_continuing(self, text: str) -> list[int]:
        """Encodes plain text that continues other text, and so gets no prefix space."""
        if not self.adds_prefix_space:
            return self.encode_plain(text)
        # Encode after a line break, which takes the prefix space, and drop the line break.
        return self.encode_plain(f"\n{text}")[len(self.encode_plain("\n")) :]

    def save_file(self, folder: Path) -> None:
        """Writes the tokenizer's own file, under the name by which it is looked for."""
        shutil.copyfile(self.file, folder / "tokenizer.model")

    def encode(self, text: str) -> list[int]:
        """Encodes a raw prompt: special tokens by name, and a BOS if the model uses one."""
        return self.with_bos(self.encode_with_specials(text))

    def encode_input(
        self, text: str, pair: str | None, cut_to: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The ids of what a model embeds or scores, with the tokens that frame it, and their types."""
        ids = self.encode(text + (pair or ""))[:cut_to]
        return ids, [0] * len(ids)

    def with_bos(self, ids: Sequence[int]) -> list[int]:
        """Puts a BOS in front, if the model uses one and the ids do not start with it."""
        bos = self.specials.get(self.bos_token)
        if bos is None or not self.adds_bos or (len(ids) and ids[0] == bos):
            return list(ids)
        return [bos, *ids]

    def piece(self, token: int) -> bytes:
        """What a token adds to the output. Ids that only pad the model's vocabulary add nothing."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def decode(self, ids: Iterable[int], *, specials: bool = False) -> str:
        """Decodes tokens to text. With `specials`, special tokens are written by name.

        `TextStream` decodes tokens as they arrive.
        """
        names = self._special_names if specials else {}
        pieces = (names[token].encode() if token in names else self.piece(token) for token in ids)
        text = b"".join(pieces).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_prefix_space else text

    def display_text(self, token: int) -> str:
        """A readable string for a token, unique in the vocabulary. A special token has its name."""
        piece = self.piece(token)
        if not piece:
            return self._special_names.get(token, f"token_id:{token}")
        if token not in self.byte_tokens or self._single_byte_counts[piece] == 1:
            with suppress(UnicodeDecodeError):
                return piece.decode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)  # OpenAI's spelling.

    @cached_property
    def _single_byte_counts(self) -> Counter[bytes]:
        return Counter(piece for piece in self.pieces if len(piece) == 1)

    @cached_property
    def longest_token(self) -> int:
        """The most bytes of input that one token can stand for."""
        return max(map(len, [*self.pieces, *(name.encode() for name in self.specials)]))

    @cached_property
    def _special_names(self) -> dict[int, str]:
        return {token: name for name, token in self.specials.items()}

    @cached_property
    def special_markers(self) -> dict[str, int]:
        """The special tokens that mark reasoning or a tool call in an answer.

        One model's marker may be another's stop token, as `<|end|>` is.
        """
        return {
            name: token
            for name, token in self.specials.items()
            if name in markers.WRITTEN_BY_MODELS and token not in self.stop_ids
        }

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.specials)


class ByteTokenizer(Tokenizer):
    """The tokenizer for random weights: text is encoded as bytes, and other ids show as [id]."""

    chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

    def __init__(self, vocab: int) -> None:
        self.pieces = [bytes([i]) if i < 256 else b"[%d]" % i for i in range(vocab)]
        self.specials = {}

    def encode_plain(self, text: str) -> list[int]:
        return list(text.encode())
