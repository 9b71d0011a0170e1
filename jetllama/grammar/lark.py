"""Writes llguidance's Lark, and asks llguidance what a piece of it can match."""

import json
import re
from collections.abc import Iterable
from functools import cache

import llguidance

ANYTHING = "(?s:.*)"
# The lexer's work for one mask: llguidance's default, and more for each tool that a call may name.
_LEXER_FUEL = 200_000
_LEXER_FUEL_PER_TOOL = 4_000
MAX_ERROR_CHARS = 300  # Characters of llguidance's own message.
_MAX_REPEATS = 1 << 20  # No answer is longer, so a higher bound is the same as none.
_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# How llguidance's messages begin, and what to say where they would mislead.
_REWORDED = {
    "NoExtension": "no token of this model can continue it",
    "lexer error": "it has too many ways to match",
    "panic": "it cannot be compiled",
}


class Rules:
    """A grammar under construction. Each body gets one name, however often it is added."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self.can_match = cache(_can_match)  # Tools repeat their properties.

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """Adds a terminal (one lexeme). Only a terminal's body may use `&` and `~`."""
        return self._named("TERMINAL", body)

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]


def literal(text: str) -> str:
    return json.dumps(text)


def any_literal(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, dict.fromkeys(texts)))})"


def regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def text_without(texts: Iterable[str]) -> str:
    """For a terminal's body: any text that contains none of `texts`."""
    return f"(/{ANYTHING}/ & ~(/{ANYTHING}/ {any_literal(texts)} /{ANYTHING}/))"


def repeats(min_count: int, max_count: int | None) -> str:
    """The suffix for that many repeats, in a rule or in a regex."""
    return f"{{{min_count},{'' if max_count is None or max_count > _MAX_REPEATS else max_count}}}"


def containing(pattern: str) -> str:
    """A regex for any text that contains a match. Lark's own regexes must match in full."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(token)
    whole = []
    for tokens in branches:
        start = tokens[1:] if tokens[:1] == ["^"] else [ANYTHING, *tokens]
        whole.append("".join(start[:-1] if start[-1:] == ["$"] else [*start, ANYTHING]))
    return regex("|".join(whole))


def new_matcher(
    tokenizer: llguidance.LLTokenizer, source: str, tools: int = 0
) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(
        step_lexer_fuel=_LEXER_FUEL + tools * _LEXER_FUEL_PER_TOOL,
        verbose_errors=False,  # Or an error dumps the parser's state.
    )
    return llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)


def error_message(matcher: llguidance.LLMatcher) -> str:
    """The matcher's error, on one short line."""
    error = " ".join(matcher.get_error().split())
    reworded = (ours for theirs, ours in _REWORDED.items() if error.startswith(theirs))
    return next(reworded, error[:MAX_ERROR_CHARS])


@cache
def _bytes_as_tokens() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


class CannotCompileError(ValueError):
    """llguidance cannot compile a piece of grammar. The message gives the reason."""


def _can_match(body: str) -> bool:
    """Whether any text matches the body of a terminal, or a `%json` schema."""
    source = f"start: {body}" if body.startswith("%json") else f"start: ALL\nALL: {body}"
    matcher = new_matcher(_bytes_as_tokens(), source)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return True
    if re.search("NoExtension|Unsatisfiable", matcher.get_error()):
        return False
    raise CannotCompileError(error_message(matcher))
