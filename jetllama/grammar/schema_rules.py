"""Turns a JSON schema into Lark rules.

llguidance's own translation fixes the order of an object's keys, so a model that writes them in
another order loses one. Here llguidance handles only integers, multiples, and the patterns and
formats of strings.

An object that lists its properties takes no others, unless its schema says that it does.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from jetllama.grammar import lark
from jetllama.grammar.lark import CannotCompileError, Rules
from jetllama.grammar.numbers import bounded_number
from jetllama.grammar.objects import Members, object_rule
from jetllama.grammar.schemas import (
    Clause,
    Keywords,
    Schema,
    SchemaError,
    Union,
    bounds,
    common_types,
    type_of,
)
from jetllama.grammar.syntax import JsonSyntax, json_rule

_MAX_RULES = 50_000  # Unions on the same value multiply the number of rules.
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")


def schema_rule(rules: Rules, root: Any, syntax: JsonSyntax, *, strict: bool) -> str:
    """Adds the rules for a schema, and returns the name of the first. Raises `SchemaError`."""
    schema = Schema(root, strict=strict)
    try:
        name = _Translator(rules, schema).value(schema.clauses(root), syntax)
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None
    except CannotCompileError as error:
        raise SchemaError(str(error)) from None
    if name is None:
        raise SchemaError("no value fits it")
    return name


def _select_keywords(clauses: Sequence[Keywords], names: Sequence[str]) -> list[Keywords]:
    """Each of the named keywords that the clauses have, as a schema of its own."""
    return [{name: each[name]} for each in clauses for name in names if name in each]


def _equality_key(value: Any) -> tuple[str, Any]:
    """A key that is equal for values that JSON holds equal. In Python, True equals 1."""
    is_scalar = not isinstance(value, list | dict)
    return type_of(value), value if is_scalar else json.dumps(value, sort_keys=True)


def _const_schema(value: list[Any] | dict[str, Any]) -> Keywords:
    """A schema that only this value fits."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": each} for name, each in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


class _Translator:
    """Translates clauses to rules. Methods give None, or no alternatives, where no value fits."""

    def __init__(self, rules: Rules, schema: Schema, *, overlap_check: bool = False) -> None:
        self._rules = rules
        self._schema = schema
        self._overlap_check = overlap_check
        # Rule names by the clauses' ids. The clauses are kept so that their ids are not reused.
        self._memo: dict[tuple[JsonSyntax, frozenset[int]], tuple[str | None, list[Clause]]] = {}
        self._overlap_checker: _Translator | None = None

    def value(self, clauses: Sequence[Clause], syntax: JsonSyntax) -> str | None:
        """The rule for values that fit all the clauses."""
        clauses = list({id(each): each for each in clauses}.values())
        key = (syntax, frozenset(map(id, clauses)))
        if key not in self._memo:
            if len(self._memo) > _MAX_RULES:
                raise SchemaError("it has too many combinations of unions")
            name = self._rules.new_name()
            self._memo[key] = (name, clauses)  # Stored first, since a schema may refer to itself.
            if alternatives := [each for each in self._alternatives(clauses, syntax) if each]:
                self._rules.define(name, " | ".join(alternatives))
            else:
                self._memo[key] = (None, clauses)
        return self._memo[key][0]

    def _member(self, subschemas: Sequence[Any], syntax: JsonSyntax) -> str | None:
        return self.value(self._schema.clauses(*subschemas), syntax.inner)

    def _alternatives(self, clauses: list[Clause], syntax: JsonSyntax) -> Iterator[str | None]:
        if union := next((each for each in clauses if isinstance(each, Union)), None):
            rest = [each for each in clauses if each is not union]
            for branch in self._branches(union, rest, syntax):
                yield self.value(branch, syntax)
            return
        plain = [each for each in clauses if isinstance(each, dict)]
        if any("enum" in each for each in plain):
            yield from self._constants(plain, syntax)
            return
        types = common_types(plain)
        constants = [None] * ("null" in types) + [True, False] * ("boolean" in types)
        yield from (self._rules.terminal(syntax.constant(each)) for each in constants)
        if "string" in types:
            yield self._string(plain, syntax)
        others = [
            self._number(plain, "fraction" in types) if "integer" in types else None,
            self._array(plain, syntax) if "array" in types else None,
            self._object(plain, syntax) if "object" in types else None,
        ]
        yield from (syntax.terminated(self._rules, each) for each in others if each)

    def _branches(self, union: Union, rest: list[Clause], syntax: JsonSyntax) -> list[list[Clause]]:
        """The clauses of each branch. A tag is required even if it has a default."""
        schema = self._schema
        branches = [[*rest, *schema.clauses(each)] for each in union.branches]

        def tagged(tag: str | None) -> list[list[Clause]]:
            required: list[Clause] = [] if tag is None else [{"required": [tag]}]
            return [[*each, *required] for each in branches]

        if self._overlap_check or not (union.exclusive and schema.strict):
            return tagged(union.tag)
        plain = (each for branch in branches[:1] for each in branch if isinstance(each, dict))
        for tag in (union.tag, *(name for each in plain for name in each.get("properties", ()))):
            if not self._overlap(tagged(tag), syntax):
                return tagged(tag)
        raise SchemaError("`oneOf` works only where its branches cannot overlap; use `anyOf`")

    def _overlap(self, branches: list[list[Clause]], syntax: JsonSyntax) -> bool:
        if self._overlap_checker is None:
            self._overlap_checker = _Translator(Rules(), self._schema, overlap_check=True)
        return any(self._overlap_checker.value(a + b, syntax) for a, b in combinations(branches, 2))

    def _constants(self, clauses: list[Keywords], syntax: JsonSyntax) -> Iterator[str | None]:
        first, *others = [
            {_equality_key(value): value for value in each["enum"]}
            for each in clauses
            if "enum" in each
        ]
        types = common_types(clauses)
        rest = [{k: v for k, v in each.items() if k != "enum"} for each in clauses]
        scalars = []
        for (kind, same), value in first.items():
            if kind not in types or not all((kind, same) in each for each in others):
                continue
            if isinstance(value, list | dict):
                yield self.value([*rest, *self._schema.clauses(_const_schema(value))], syntax)
                continue
            limits = _select_keywords(
                rest, _STRING_KEYWORDS if kind == "string" else _NUMBER_KEYWORDS
            )
            if not limits or self._scalar({"const": value}, limits):
                scalars.append(syntax.constant(value))
        if scalars:
            yield self._rules.terminal(" | ".join(scalars))

    def _scalar(self, kind: Keywords, limits: list[Keywords]) -> str | None:
        """llguidance's rule for a scalar, with those of the limits that it can compile."""
        supported = []
        for limit in limits:
            try:
                self._rules.can_match(json_rule({"allOf": [kind, limit]}))
                supported.append(limit)
            except CannotCompileError as error:
                if "format" not in limit:  # An unknown format is only an annotation.
                    self._schema.cannot_enforce(str(error))
        body = json_rule({"allOf": [kind, *supported]})
        return self._rules.rule(body) if self._rules.can_match(body) else None

    def _number(self, clauses: list[Keywords], has_fraction: bool) -> str | None:
        limits = _select_keywords(clauses, _NUMBER_KEYWORDS)
        if has_fraction and limits and not _select_keywords(clauses, ["multipleOf"]):
            body = bounded_number(limits)
            return body and self._rules.terminal(body)
        return self._scalar({"type": "number" if has_fraction else "integer"}, limits)

    def _string(self, clauses: list[Keywords], syntax: JsonSyntax) -> str | None:
        min_count, max_count = bounds(clauses, "Length")
        if max_count is not None and max_count < min_count:
            return None
        if syntax.has_json_strings and _select_keywords(clauses, ["pattern", "format"]):
            return self._scalar({"type": "string"}, _select_keywords(clauses, _STRING_KEYWORDS))
        patterns = self._supported_patterns(
            [each["pattern"] for each in clauses if "pattern" in each]
        )
        body = syntax.string(min_count, max_count, patterns)
        return self._rules.terminal(body) if not patterns or self._rules.can_match(body) else None

    def _supported_patterns(self, patterns: Sequence[str]) -> list[str]:
        """The patterns that llguidance can compile. It lacks some features, such as lookahead."""
        supported = []
        for pattern in patterns:
            try:
                self._rules.can_match(lark.containing(pattern))
                supported.append(pattern)
            except CannotCompileError as error:
                self._schema.cannot_enforce(str(error))
        return supported

    def _array(self, clauses: list[Keywords], syntax: JsonSyntax) -> str | None:
        def item(index: int) -> str | None:
            subschemas = [
                prefix[index] if index < len(prefix) else each.get("items", True)
                for each, prefix in zip(clauses, prefixes)
            ]
            return self._member(subschemas, syntax)

        prefixes = [each.get("prefixItems", ()) for each in clauses]
        min_count, max_count = bounds(clauses, "Items")
        # The last of these stands for all later items.
        items = list(map(item, range(max([1, *map(len, prefixes)]) + 1)))
        if None in items:
            max_count = (
                items.index(None) if max_count is None else min(max_count, items.index(None))
            )
        if max_count is not None and max_count < min_count:
            return None
        *first, later = items
        inside = ""
        if max_count is None or max_count > len(first):
            count = lark.repeats(
                max(min_count - len(first), 0), max_count and max_count - len(first)
            )
            inside = f"({syntax.comma} {later}){count}"
        for index, each in reversed(list(enumerate(first[:max_count]))):
            inside = self._rules.rule(f"{syntax.comma if index else ''} {each} {inside}")
            inside += "?" if index >= min_count else ""
        return self._rules.rule(f"{syntax.open_array} {inside} {syntax.close_array}")

    def _object(self, clauses: list[Keywords], syntax: JsonSyntax) -> str | None:
        required = [str(name) for each in clauses for name in each.get("required", ())]
        listed = [name for each in clauses for name in each.get("properties", ())]
        given = [pattern for each in clauses for pattern in each.get("patternProperties", ())]
        patterns = self._supported_patterns(given)

        def member(key: str, name: str | None, matched: Sequence[str]) -> str | None:
            subschemas = []
            for each in clauses:
                by_pattern = each.get("patternProperties", {})
                own = [by_pattern[pattern] for pattern in matched if pattern in by_pattern]
                if name in each.get("properties", ()):
                    own.append(each["properties"][name])
                # Otherwise a name may match a pattern that was dropped.
                is_known = by_pattern.keys() <= set(patterns)
                subschemas += own or [each.get("additionalProperties", True) if is_known else True]
            value = self._member(subschemas, syntax)
            return value and f"{self._rules.terminal(key)} {value}"

        members: dict[str, str | None] = {}
        for name in dict.fromkeys([*required, *listed]):
            exact = lark.literal(name)
            matched = [
                p for p in patterns if self._rules.can_match(f"{exact} & {lark.containing(p)}")
            ]
            members[name] = member(syntax.key(name), name, matched)
            if members[name] is None and name in required:
                return None

        extra_keywords = _select_keywords(
            clauses, ["additionalProperties", "unevaluatedProperties"]
        )
        allows_extra = [value is not False for each in extra_keywords for value in each.values()]
        is_open = any(allows_extra) or not (allows_extra or listed) or len(patterns) < len(given)
        unlisted = [
            member(syntax.key_matching(characters), None, matched)
            for characters, matched in _other_keys(self._rules, list(members), patterns, syntax)
            if matched or is_open or self._overlap_check
        ]
        parts = Members(
            required=[each for name, each in members.items() if each and name in required],
            optional=[each for name, each in members.items() if each and name not in required],
            unlisted=[each for each in unlisted if each],
        )
        return object_rule(self._rules, syntax, parts, *bounds(clauses, "Properties"))


def _other_keys(
    rules: lark.Rules, names: Sequence[str], patterns: Sequence[str], syntax: JsonSyntax
) -> list[tuple[str, list[str]]]:
    """The keys that are none of `names`, in classes by which of the patterns they match."""
    others = lark.regex(syntax.unescaped_key_characters if patterns else syntax.key_characters)
    if names:
        spellings = [each for name in names for each in syntax.key_spellings(name)]
        others += f" & ~{lark.any_literal(spellings)}"
    classes: list[tuple[str, list[str]]] = [(others, [])]
    for pattern in patterns:
        found = lark.containing(pattern)
        halves = [(f"{keys} & {found}", [*matched, pattern]) for keys, matched in classes]
        halves += [(f"{keys} & ~{found}", matched) for keys, matched in classes]
        classes = [half for half in halves if rules.can_match(half[0])]
    return classes
