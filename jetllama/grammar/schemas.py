"""Reads a JSON schema as clauses that must all hold, with its references followed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import referencing
from referencing.jsonschema import DRAFT202012

Keywords = dict[str, Any]
# A number is an integer or a fraction, so that sets of types can be intersected.
ALL_TYPES = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
_TYPES = {name: {name} for name in ALL_TYPES - {"fraction"}} | {"number": {"integer", "fraction"}}
_SCHEMA = (dict, bool)
_NUMBER = int | float
_ENFORCED: dict[str, Any] = {  # Each keyword, and what its value must be.
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], _NUMBER),
    **dict.fromkeys(["minProperties", "maxProperties", "multipleOf"], _NUMBER),
    **dict.fromkeys(["minimum", "maximum"], _NUMBER),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], _NUMBER | bool),  # As in draft 4.
    **dict.fromkeys(["additionalProperties", "additionalItems"], _SCHEMA),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "enum", "prefixItems", "required"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["$ref", "pattern", "format"], str),
    "type": str | list,
    "items": (*_SCHEMA, list),
    "unevaluatedProperties": bool,
}
_UNENFORCED: dict[str, list[Any]] = {  # Each keyword, and the values at which it is a no-op.
    **{name: [] for name in ("not", "if", "contains", "$dynamicRef", "$recursiveRef")},
    **{name: [{}] for name in ("dependencies", "dependentRequired", "dependentSchemas")},
    "uniqueItems": [False],
    "unevaluatedItems": [True, {}],
    "propertyNames": [True, {}, {"type": "string"}],
}


class SchemaError(ValueError):
    """A schema cannot be enforced. The message gives the reason."""


class Union(NamedTuple):
    branches: list[Any]
    exclusive: bool  # Whether a value must fit only one branch.
    tag: str | None  # The property that tells the branches apart, if the schema names one.


class PropertyTypes(NamedTuple):
    listed: Mapping[str, frozenset[str]] = {}
    others: frozenset[str] = ALL_TYPES

    def of(self, name: str) -> frozenset[str]:
        return self.listed.get(name, self.others) or ALL_TYPES


Clause = Keywords | Union
_FALSE_SCHEMA: Keywords = {"type": frozenset()}


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _is_well_typed(keyword: str, value: Any) -> bool:
    """In Python a bool is a number, and in JSON it is not."""
    kind = _ENFORCED[keyword]
    return isinstance(value, kind) and not (kind == _NUMBER and isinstance(value, bool))


def _tag_of(union: Keywords) -> str | None:
    match union:
        case {"discriminator": {"propertyName": str(tag)}}:
            return tag
    return None


def common_types(clauses: Iterable[Keywords]) -> frozenset[str]:
    return ALL_TYPES.intersection(*(each["type"] for each in clauses if "type" in each))


class Schema:
    """A whole schema. Unless it is `strict`, what cannot be enforced is left out of its clauses."""

    def __init__(self, root: Any, *, strict: bool, follows_references: bool = True) -> None:
        self.root = root
        self.strict = strict
        self._follows_references = follows_references
        # Keyed by a subschema's id. The subschema is kept too, so that its id is not reused.
        self._parsed: dict[int, tuple[Any, list[Clause], list[Any]]] = {}
        self._types: dict[int, frozenset[str]] = {}

    def cannot_enforce(self, reason: str) -> None:
        if self.strict:
            raise SchemaError(reason)

    def clauses(self, *subschemas: Any) -> list[Clause]:
        """The clauses of all the subschemas. A subschema always gives the same objects."""
        clauses: list[Clause] = []
        seen = set()
        unread = list(subschemas)
        for subschema in unread:
            if id(subschema) in seen:
                continue
            seen.add(id(subschema))
            if id(subschema) not in self._parsed:
                self._parsed[id(subschema)] = (subschema, *self._split(subschema))
            _, own, included = self._parsed[id(subschema)]
            clauses += own
            unread += included
        return clauses

    def _split(self, subschema: Any) -> tuple[list[Clause], list[Any]]:
        """A subschema's own clauses, and the other subschemas that it includes."""
        if not isinstance(subschema, dict):
            if not isinstance(subschema, bool):
                self.cannot_enforce(f"{subschema!r:.40} is not a schema")
            return [_FALSE_SCHEMA] if subschema is False else [], []
        keywords = self._keywords(subschema)
        included = list(keywords.pop("allOf", ()))
        reference = keywords.pop("$ref", None)
        if reference is not None and self._follows_references:
            included.append(self._resolve(reference))
        tag = _tag_of(subschema)
        unions = [
            Union(keywords.pop(name), name == "oneOf", tag)
            for name in ("anyOf", "oneOf")
            if name in keywords
        ]
        return [keywords, *unions] if keywords else [*unions], included

    def _keywords(self, subschema: Keywords) -> Keywords:
        """The keywords that constrain a value, with older spellings converted to the current."""
        keywords = {}
        for name, value in subschema.items():
            if name in _ENFORCED and _is_well_typed(name, value):
                keywords[name] = value
            elif name in _ENFORCED:
                self.cannot_enforce(f"`{name}` cannot be {value!r:.40}")
            elif name in _UNENFORCED and value not in _UNENFORCED[name]:
                self.cannot_enforce(f"`{name}` is not supported")
        if "const" in subschema:
            keywords["enum"] = [subschema["const"]]
        if "type" in keywords:
            nullable = {"null"} if subschema.get("nullable") is True else set()  # OpenAPI's way.
            keywords["type"] = self._named_types(keywords["type"]) | nullable
        if isinstance(keywords.get("items"), list):
            keywords["prefixItems"] = keywords["items"]
            keywords["items"] = keywords.get("additionalItems", True)
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            is_flag = isinstance(keywords.get(exclusive), bool)
            if is_flag and keywords.pop(exclusive) and bound in keywords:
                keywords[exclusive] = keywords.pop(bound)
        return keywords

    def _named_types(self, names: str | list[Any]) -> frozenset[str]:
        types: set[str] = set()
        for name in [names] if isinstance(names, str) else names:
            if str(name) not in _TYPES:
                self.cannot_enforce(f"{name!r:.40} is not a type")
            types |= _TYPES.get(str(name), ALL_TYPES)
        return frozenset(types)

    def _resolve(self, reference: str) -> Any:
        """Looks up a `$ref` within the schema. The registry is empty, so nothing is fetched."""
        try:
            resource = DRAFT202012.create_resource(self.root)
            return referencing.Registry().resolver_with_root(resource).lookup(reference).contents
        except Exception:  # A search through a malformed schema can raise anything.
            self.cannot_enforce(f"`$ref` {reference!r:.80} is not in the schema")
            return True

    def property_types(self) -> PropertyTypes:
        """The types that each property of the root may have, in any branch."""
        listed: dict[str, frozenset[str]] = defaultdict(frozenset)
        others: frozenset[str] = frozenset()
        for branch in self._branches(self.root):
            for name, subschema in branch.get("properties", {}).items():
                listed[name] |= self._possible_types(subschema)
            if "additionalProperties" in branch:
                others |= self._possible_types(branch["additionalProperties"])
        return PropertyTypes(dict(listed), others)

    def _branches(self, subschema: Any) -> Iterator[Keywords]:
        seen = set()
        clauses = self.clauses(subschema)
        for clause in clauses:
            if id(clause) in seen:
                continue
            seen.add(id(clause))
            if isinstance(clause, Union):
                clauses += self.clauses(*clause.branches)
            else:
                yield clause

    def _possible_types(self, subschema: Any) -> frozenset[str]:
        if id(subschema) not in self._types:
            self._types[id(subschema)] = frozenset()  # A union that holds itself adds nothing.
            types = ALL_TYPES
            for clause in self.clauses(subschema):
                if isinstance(clause, Union):
                    types &= frozenset().union(*map(self._possible_types, clause.branches))
                else:
                    types &= clause.get("type", ALL_TYPES)
                    types &= set(map(type_of, clause.get("enum", ()))) or ALL_TYPES
            self._types[id(subschema)] = types
        return self._types[id(subschema)]


def bounds(clauses: Iterable[Keywords], suffix: str) -> tuple[int, int | None]:
    """The tightest `min` and `max` keywords that end in `suffix`: Length, Items or Properties."""
    clauses = list(clauses)
    min_count = max((int(each.get(f"min{suffix}", 0)) for each in clauses), default=0)
    max_count = min(
        (int(each[f"max{suffix}"]) for each in clauses if f"max{suffix}" in each), default=None
    )
    return max(min_count, 0), max_count
