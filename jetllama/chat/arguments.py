"""Converts a tool call's arguments to JSON as they stream in, with a reader for each syntax."""

import json
from abc import ABC, abstractmethod

import regex

from jetllama.grammar.schemas import PropertyTypes, type_of
from jetllama.grammar.syntax import END_PARAMETER, GEMMA_BARE_KEY, PLAIN_KEYWORD
from jetllama.tokenization.markers import GEMMA_QUOTE

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    """The text as it is written inside a JSON string."""
    return _quoted(text)[1:-1]


class ArgumentReader(ABC):
    has_ended = False

    def __init__(self, property_types: PropertyTypes) -> None:
        self._property_types = property_types

    def read(self, text: str) -> tuple[str, str]:
        """Returns the next part of the arguments' JSON, and unread text to pass in again."""
        parts = []
        offset = 0
        while not self.has_ended and offset < len(text) and (step := self._next(text, offset)):
            parts.append(step[0])
            offset = step[1]
        return "".join(parts), text[offset:]

    @abstractmethod
    def _next(self, text: str, offset: int) -> tuple[str, int] | None:
        """The JSON of the next piece and where that piece ends, or None until more has come."""


class JsonReader(ArgumentReader):
    """Passes a JSON object through as it was written."""

    _IN_STRING = regex.compile(r'[^"\\]+|\\.|"', regex.DOTALL)
    _OUTSIDE = regex.compile(r'[^"{}]+|.', regex.DOTALL)
    _depth = 0
    _in_string = False

    def _next(self, text: str, offset: int) -> tuple[str, int] | None:
        pattern = self._IN_STRING if self._in_string else self._OUTSIDE
        if not (match := pattern.match(text, offset)):
            return None
        piece = match[0]
        if piece == '"':
            self._in_string = not self._in_string
        elif piece in ("{", "}") and not self._in_string:
            self._depth += 1 if piece == "{" else -1
            self.has_ended = self._depth == 0
        elif self._depth == 0:  # Space before the object.
            piece = ""
        return piece, match.end()


class PythonReader(ArgumentReader):
    """Reads `a=1, b='x')`."""

    _IN_STRING = regex.compile(r"""[^"'\\]+|["']|\\x..|\\[^x]""", regex.DOTALL)
    # A word is complete only once another character follows it.
    _OUTSIDE = regex.compile(
        rf"(?<word>(?>{PLAIN_KEYWORD}))(?=.)| ?=| (?=.)|(?! |{PLAIN_KEYWORD}).", regex.DOTALL
    )
    _opening = "{"  # The opening brace, until it has been emitted.
    _depth = 0  # Nesting depth in lists and dicts.
    _quote = ""  # The quote that opened the string being read, if any.
    _at_keyword = True

    def _next(self, text: str, offset: int) -> tuple[str, int] | None:
        if not (match := (self._IN_STRING if self._quote else self._OUTSIDE).match(text, offset)):
            return None
        piece = self._in_string(match[0]) if self._quote else self._outside(match)
        opening, self._opening = self._opening, ""
        return opening + piece, match.end()

    def _in_string(self, piece: str) -> str:
        if piece == self._quote:
            self._quote = ""
            return '"'
        if piece.startswith("\\x"):
            return f"\\u00{piece[2:]}"
        if piece.startswith("\\") and piece[1] in '"\\/bfnrtu':
            return piece
        return "'" if piece == "\\'" else _escaped(piece)  # Python keeps an unknown escape whole.

    def _outside(self, match: regex.Match) -> str:
        piece: str = match[0]
        if match["word"]:
            return _quoted(piece) if self._at_keyword else _PYTHON_CONSTANTS.get(piece, piece)
        if piece in ("'", '"'):
            self._quote = piece
            return '"'
        if piece.endswith("="):
            self._at_keyword = False
            return ": "
        self._depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        self._at_keyword |= piece == "," and self._depth == 0
        self.has_ended = piece == ")"
        return "}" if self.has_ended else piece


class TagReader(ArgumentReader):
    """Reads `<parameter=a>` tags. A string has no quotes, so only the schema tells "5" from 5."""

    _TAG = regex.compile(r"\s*(?:<parameter=(?<name>[^>\n]*)>\n|</function>)")
    _END = regex.compile(rf"\n?{END_PARAMETER}")
    _before_name = "{"
    _types: frozenset[str] | None = None  # The types allowed for the value being read.

    def _next(self, text: str, offset: int) -> tuple[str, int] | None:
        if self._types is None:
            return self._tag(text, offset)
        end = self._END.search(text, offset, partial=True)
        is_complete = end is not None and not end.partial
        value = text[offset : end.start() if end else None]
        if self._types != {"string"}:
            return (self._typed(value), end.end()) if is_complete else None
        if is_complete:
            self._types = None
            return f'{_escaped(value)}"', end.end()
        return (_escaped(value), offset + len(value)) if value else None

    def _tag(self, text: str, offset: int) -> tuple[str, int] | None:
        if not (tag := self._TAG.match(text, offset)):
            return None
        before, self._before_name = self._before_name, ", "
        if tag["name"] is None:
            self.has_ended = True
            return "{}" if before == "{" else "}", tag.end()
        self._types = self._property_types.of(tag["name"])
        quote = '"' if self._types == {"string"} else ""
        return f"{before}{_quoted(tag['name'])}: {quote}", tag.end()

    def _typed(self, text: str) -> str:
        """The text as a JSON value if the schema allows its type, and otherwise as a string."""
        types, self._types = self._types or (), None
        as_json = _PYTHON_CONSTANTS.get(text, text)
        try:
            value = json.loads(as_json)
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            return _quoted(text)
        return as_json if type_of(value) in types and not isinstance(value, str) else _quoted(text)


class GemmaReader(ArgumentReader):
    """Reads `a:1,b:[<|"|>x<|"|>]}`."""

    _QUOTE = regex.compile(regex.escape(GEMMA_QUOTE))
    _KEY = regex.compile(
        rf"[ \t\n]*(?:(?<key>{GEMMA_BARE_KEY}):|{_QUOTE.pattern}(?<key>.*?){_QUOTE.pattern}:|\}})",
        regex.DOTALL,
    )
    # A word is complete only once another character follows it.
    _OUTSIDE = regex.compile(rf"\s*({_QUOTE.pattern}|[\w.+-]++(?=.)|[{{}}\[\],])", regex.DOTALL)
    _opening = "{"  # The opening brace, until it has been emitted.
    _at_key = True
    _in_string = False

    def __init__(self, property_types: PropertyTypes) -> None:
        super().__init__(property_types)
        self._brackets = ["{"]  # Those that are open.

    def _next(self, text: str, offset: int) -> tuple[str, int] | None:
        if self._in_string:
            return self._string(text, offset)
        if not (match := (self._KEY if self._at_key else self._OUTSIDE).match(text, offset)):
            return None
        if self._at_key and match["key"] is not None:
            piece, self._at_key = f"{_quoted(match['key'])}: ", False
        else:
            piece = self._outside(match[0].lstrip())
        opening, self._opening = self._opening, ""
        return opening + piece, match.end()

    def _string(self, text: str, offset: int) -> tuple[str, int] | None:
        end = self._QUOTE.search(text, offset, partial=True)
        value = text[offset : end.start() if end else None]
        if end and not end.partial:
            self._in_string = False
            return f'{_escaped(value)}"', end.end()
        return (_escaped(value), offset + len(value)) if value else None

    def _outside(self, piece: str) -> str:
        if piece in ("{", "["):
            self._brackets.append(piece)
        elif piece in ("}", "]"):
            self._brackets.pop()
        self.has_ended = not self._brackets
        self._at_key = piece in ("{", ",") and self._brackets[-1] == "{"
        self._in_string = piece == GEMMA_QUOTE
        return {GEMMA_QUOTE: '"', ",": ", ", **_PYTHON_CONSTANTS}.get(piece, piece)


ARGUMENT_READERS: dict[str, type[ArgumentReader]] = {
    "json": JsonReader,
    "python": PythonReader,
    "tags": TagReader,
    "gemma": GemmaReader,
}
