"""How values are spelt: as JSON, as Python's arguments, in `<parameter=...>` tags, or as in Gemma 4.

Each method gives the body of a Lark terminal or rule. llguidance's lexer is greedy and never goes
back, so a space always belongs to the punctuation beside it, and a key to what follows it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from jetllama.grammar import lark
from jetllama.grammar.lark import ANYTHING, Rules
from jetllama.tokenization.markers import GEMMA_QUOTE

# Bounded, since with free whitespace a small model can pad an answer until it runs out of tokens.
SPACE = r"(?: |\n[ \t]{0,40})?"
END_PARAMETER = "</parameter>\n"
PLAIN_KEYWORD = r"[A-Za-z0-9_.$@-]+"
GEMMA_BARE_KEY = r"""[^\x00-\x20"':,<{}\[\]][^\n:,<{}\[\]]*"""
_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is not text, so only whole pairs are allowed.
_UNICODE_ESCAPE = (
    rf"\\u(?:[0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_UNESCAPED = r'[^"\\\x00-\x1f]'
_JSON_CHARACTER = rf'(?:{_UNESCAPED}|\\["\\/bfnrt]|{_UNICODE_ESCAPE})'


def json_rule(schema: dict[str, Any]) -> str:
    """llguidance's own rule for a number or a string."""
    return f"%json {json.dumps({**schema, 'x-guidance': {'whitespace_flexible': False}})}"


class JsonSyntax:
    """JSON. `space` is the pattern of whitespace allowed inside brackets and after a comma."""

    key_characters = f"{_JSON_CHARACTER}*"
    unescaped_key_characters = f"{_UNESCAPED}*"
    # Whether llguidance's own strings, which know formats, are written as this syntax writes them.
    has_json_strings = True

    def __init__(self, space: str) -> None:
        self.open_object = lark.regex(rf"\{{{space}")
        self.close_object = lark.regex(rf"{space}\}}")
        self.open_array = lark.regex(rf"\[{space}")
        self.close_array = lark.regex(rf"{space}\]")
        self.comma = lark.regex(f",{space}")
        self.inner: JsonSyntax = self  # The syntax of an object's or an array's members.

    def spellings(self, value: Any) -> list[str]:
        """The ways to write a scalar. Models trained on `json.dumps` escape non-ASCII letters."""
        numbers = [int(value), float(value)] if _is_small_whole_number(value) else [value]
        return [
            json.dumps(each, ensure_ascii=ascii_only)
            for each in numbers
            for ascii_only in (False, True)
        ]

    def constant(self, value: Any) -> str:
        return lark.any_literal(self.spellings(value))

    def string(self, min_count: int, max_count: int | None, patterns: Sequence[str] = ()) -> str:
        """A string of bounded length. `patterns` are given only if not `has_json_strings`."""
        return lark.regex(f'"{_JSON_CHARACTER}{lark.repeats(min_count, max_count)}"')

    def key(self, name: str) -> str:
        return f"{self.constant(name)} /: ?/"

    def key_spellings(self, name: str) -> list[str]:
        """The ways to write a key, without quotes, as `key_characters` would match it."""
        return [json.dumps(name, ensure_ascii=ascii_only)[1:-1] for ascii_only in (False, True)]

    def key_matching(self, characters: str) -> str:
        return rf'"\"" ({characters}) /": ?/'

    def terminated(self, rules: Rules, value: str) -> str:
        """A number, an array or an object, with whatever must follow it."""
        return value


def _is_small_whole_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**53 and value == int(value)


class PythonLiteral(JsonSyntax):
    """Python literals, and JSON's spellings too, since models mix the two.

    A string with a pattern or a format must have double quotes.
    """

    def spellings(self, value: Any) -> list[str]:
        is_plain = not isinstance(value, str) or value.isprintable()
        return [*super().spellings(value), *([repr(value)] if is_plain else [])]

    def string(self, min_count: int, max_count: int | None, patterns: Sequence[str] = ()) -> str:
        # Python keeps an escape that it does not know, which then counts as two characters.
        letters = r"[^xuUN0-7av\n]" if max_count is None else r"""["'\\bfnrt]"""
        escape = rf"\\{letters}|\\x{_HEX}{{2}}|{_UNICODE_ESCAPE}"
        count = lark.repeats(min_count, max_count)
        return lark.regex("|".join(rf"{q}(?:[^{q}\\]|{escape}){count}{q}" for q in "\"'"))

    def key_matching(self, characters: str) -> str:
        single_quoted = f""""'" (({characters}) & /[^']*/) /': ?/"""
        return f"{super().key_matching(characters)} | {single_quoted}"


class PythonArguments(JsonSyntax):
    """`a=1, b="x")`, after a call's opening bracket."""

    key_characters = unescaped_key_characters = PLAIN_KEYWORD

    def __init__(self) -> None:
        super().__init__(SPACE)
        self.open_object = lark.regex(SPACE) + "?"
        self.close_object = lark.regex(rf"{SPACE}\)")
        self.inner = PythonLiteral(SPACE)

    def key(self, name: str) -> str:
        return f"{lark.literal(python_keyword(name))} / ?= ?/"

    def key_matching(self, characters: str) -> str:
        return f"({characters}) / ?= ?/"


def python_keyword(name: str) -> str:
    """An argument's name, quoted if it could not be told from the syntax around it."""
    return name if re.fullmatch(PLAIN_KEYWORD, name) else json.dumps(name, ensure_ascii=False)


class ParameterValue(JsonSyntax):
    """What is inside a tag, up to its end: a string as it is, and anything else as JSON."""

    has_json_strings = False
    _END = lark.regex(rf"\n?{END_PARAMETER}")

    def __init__(self) -> None:
        super().__init__(SPACE)
        self.inner = JsonSyntax(SPACE)

    def constant(self, value: Any) -> str:
        """Accepts Python's spelling of a scalar too, since templates print it that way."""
        texts = [value] if isinstance(value, str) else [*self.spellings(value), repr(value)]
        return f"{lark.any_literal(texts)} {self._END}"

    def key(self, name: str) -> str:
        return self.inner.key(name)

    def string(self, min_count: int, max_count: int | None, patterns: Sequence[str] = ()) -> str:
        text = lark.regex(ANYTHING)
        if min_count or max_count is not None or patterns:
            length = lark.regex(f"(?s:.){lark.repeats(min_count, max_count)}")
            text = rf'({" & ".join([length, *map(lark.containing, patterns)])}) "\n"'
        overrun = lark.regex(f"{ANYTHING}{END_PARAMETER}(?s:.+)")
        return f"({text} {lark.literal(END_PARAMETER)}) & ~{overrun}"

    def terminated(self, rules: Rules, value: str) -> str:
        return rules.rule(f"{value} {self._END}")


class Parameters(JsonSyntax):
    """`<parameter=a>`, a value and `</parameter>` for each argument, and then `</function>`."""

    key_characters = unescaped_key_characters = r"[^>\n]+"

    def __init__(self) -> None:
        super().__init__(SPACE)
        self.open_object = self.comma = '""'
        self.close_object = lark.regex(r"\n?</function>")
        self.inner = ParameterValue()

    def key(self, name: str) -> str:
        return self.key_matching(lark.literal(name))

    def key_spellings(self, name: str) -> list[str]:
        return [name]

    def key_matching(self, characters: str) -> str:
        return rf'/\n?<parameter=/ ({characters}) ">\n"'


class GemmaValue(JsonSyntax):
    """Like JSON, but keys need no quotes, and a string is unescaped text between two `<|"|>`."""

    key_characters = unescaped_key_characters = ANYTHING
    has_json_strings = False

    def _quoted(self, characters: str) -> str:
        quote = lark.literal(GEMMA_QUOTE)
        return f"{quote} (({characters}) & {lark.text_without([GEMMA_QUOTE])}) {quote}"

    def spellings(self, value: Any) -> list[str]:
        """Accepts `None` too, since templates print it that way."""
        if isinstance(value, str):
            return [f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"]
        return ["null", "None"] if value is None else super().spellings(value)

    def string(self, min_count: int, max_count: int | None, patterns: Sequence[str] = ()) -> str:
        length = lark.regex(f"(?s:.){lark.repeats(min_count, max_count)}")
        return self._quoted(" & ".join([length, *map(lark.containing, patterns)]))

    def key(self, name: str) -> str:
        return f"{lark.any_literal([gemma_key(name), *self.spellings(name)])} /: ?/"

    def key_spellings(self, name: str) -> list[str]:
        return [name]

    def key_matching(self, characters: str) -> str:
        bare = f"({characters}) & {lark.regex(GEMMA_BARE_KEY)}"
        return f"(({bare}) | {self._quoted(characters)}) /: ?/"


class GemmaArguments(GemmaValue):
    """`a:1,b:<|"|>x<|"|>}`, after the brace that ends a call's name."""

    def __init__(self) -> None:
        super().__init__(SPACE)
        self.open_object = lark.regex(SPACE) + "?"
        self.inner = GemmaValue(SPACE)


def gemma_key(name: str) -> str:
    """A key, quoted if it could not be told from the syntax around it."""
    return name if re.fullmatch(GEMMA_BARE_KEY, name) else f"{GEMMA_QUOTE}{name}{GEMMA_QUOTE}"


ONE_LINE_JSON = JsonSyntax(" ?")
# The syntaxes of tool arguments, by the names that a `GrammarSpec` uses.
ARGUMENT_SYNTAXES = {
    "json": JsonSyntax(SPACE),
    "python": PythonArguments(),
    "tags": Parameters(),
    "gemma": GemmaArguments(),
}
