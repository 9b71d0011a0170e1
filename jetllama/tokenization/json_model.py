"""Hugging Face's tokenizer.json."""

import json
import re
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from jetllama.tokenization.tokenizer import Tokenizer, byte_of_piece
from jetllama.util.files import read_text

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_DECODERS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip", "WordPiece"}


def _byte_level_alphabet() -> dict[int, int]:
    """A `str.translate` table from a byte-level vocabulary's characters to the bytes they mean.

    Such a vocabulary spells visible Latin-1 as itself, and the other bytes in order from U+0100 up.
    """
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or chr(byte) == " "]
    return {256 + index: byte for index, byte in enumerate(hidden)}


def _added_piece(name: str, alphabet: dict[int, int]) -> bytes:
    """The bytes of an added token, whose name is in the byte-level alphabet or plain text."""
    if name.isprintable() and " " not in name:
        with suppress(UnicodeError):
            piece = name.translate(alphabet).encode("latin-1")
            piece.decode()  # Bytes that are not whole characters mean that it was plain text.
            return piece
    return name.encode()


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, source: str | None = None) -> None:
        """`source` is what a tokenizer.json would hold, if `path` is a file of another kind."""
        self._is_generated = source is not None
        content = json.loads(read_text(path) if source is None else source)
        for entry in content.get("added_tokens") or ():
            # Normalized, as in early Llama 2 files, a name would match only after a space.
            entry["normalized"] = bool(entry.get("normalized") and not entry.get("special"))
        self._source = json.dumps(content)
        self._with_specials = self._build()
        self._truncating: dict[int, tokenizers.Tokenizer] = {}  # By the length that each cuts to.
        self._dummy_special = secrets.token_hex(16)  # Acts as a special token in `_plain`.
        decoder = content.get("decoder") or {"type": "none"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        if unknown := steps.keys() - _DECODERS:
            raise ValueError(f"its decoder ({', '.join(unknown)}) is not supported")

        vocabulary = self._with_specials.get_vocab(with_added_tokens=True)
        added = self._with_specials.get_added_tokens_decoder()
        alphabet = _byte_level_alphabet()
        self.pieces = [b""] * (max(vocabulary.values()) + 1)
        byte_tokens = []
        for name, token in vocabulary.items():
            if token in added and added[token].special:
                continue
            if "ByteLevel" in steps and token in added:
                self.pieces[token] = _added_piece(name, alphabet)
            elif "ByteLevel" in steps:
                self.pieces[token] = name.translate(alphabet).encode("latin-1")
            elif "WordPiece" in steps:
                prefix = steps["WordPiece"]["prefix"]
                self.pieces[token] = (
                    name.removeprefix(prefix) if name.startswith(prefix) else f" {name}"
                ).encode()
            elif "ByteFallback" in steps and _BYTE_PIECE.fullmatch(name):
                self.pieces[token] = byte_of_piece(name)
                byte_tokens.append(token)
            else:
                self.pieces[token] = name.replace("▁", " ").encode()
        self.specials = {entry.content: token for token, entry in added.items() if entry.special}
        self.added = {entry.content: token for token, entry in added.items() if not entry.special}
        self.byte_tokens = frozenset(byte_tokens)
        self.adds_prefix_space = bool(steps.get("Strip", {}).get("start")) or (
            "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        )
        # The file has no setting for BOS, so encode a prompt and see whether one is added.
        first = self._with_specials.encode("a", add_special_tokens=True).tokens[:1]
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
        """A copy that encodes special tokens as text, since threads cannot share a mode switch."""
        tokenizer = self._build()
        tokenizer.encode_special_tokens = True  # That is, encode their names as text.
        tokenizer.add_tokens([tokenizers.AddedToken(self._dummy_special, normalized=False)])
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out `_plain`, to be built again, since pickling loses `encode_special_tokens`."""
        return {name: value for name, value in vars(self).items() if name != "_plain"}

    # Only the library's batch calls release the GIL.
    def encode_plain(self, text: str) -> list[int]:
        return list(self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_with_specials(self, text: str) -> list[int]:
        return list(self._with_specials.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_input(
        self, text: str, pair: str | None, cut_to: int | None = None
    ) -> tuple[list[int], list[int]]:
        tokenizer = self._with_specials
        if cut_to is not None:
            if cut_to not in self._truncating:
                truncating = self._build()
                truncating.enable_truncation(cut_to)
                self._truncating[cut_to] = truncating
            tokenizer = self._truncating[cut_to]
        (encoding,) = tokenizer.encode_batch_fast([text if pair is None else (text, pair)])
        return list(encoding.ids), list(encoding.type_ids)

    def encode_after_special(self, text: str) -> list[int]:
        return self.encode_plain(self._dummy_special + text)[1:]

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Encodes each text with the special tokens around it, since they may strip its spaces."""
        ids: list[int] = []
        for index in range(0, len(parts), 2):
            before = parts[index - 1 : index] if index else ()
            after = parts[index + 1 : index + 2]
            text = parts[index]
            if self.special_pattern.search(text):
                ids += self.encode_after_special(text) if before else self.encode_plain(text)
                ids += [self.specials[name] for name in after]
            else:
                ids += self.encode_with_specials("".join([*before, text, *after]))[len(before) :]
        return ids

    def save_file(self, folder: Path) -> None:
        if self._is_generated:
            (folder / "tokenizer.json").write_text(self._source)
        else:
            shutil.copyfile(self.file, folder / "tokenizer.json")
