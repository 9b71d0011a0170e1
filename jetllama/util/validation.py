"""Checks a dataclass of options against its own types and limits, with pydantic."""

import typing
from collections.abc import Hashable, Mapping
from dataclasses import Field, fields
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

_NOUNS = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}
_LONGEST_QUOTE = 40


class Fault(NamedTuple):
    """An option's bad value, in words for a message."""

    name: str
    given: str
    expected: str


def first_fault(options: Any) -> Fault | None:
    """The first field whose value is not of its type or within its limits."""
    group: type = type(options)
    for entry, adapter in _adapters(group):
        value = getattr(options, entry.name)
        if value is entry.default:
            continue
        try:
            adapter.validate_python(_plain(value, entry.type), strict=True)
        except pydantic.ValidationError:
            return Fault(entry.name, repr(value)[:_LONGEST_QUOTE], _expected(entry))
    return None


@cache
def _adapters(group: type) -> list[tuple[Field[Any], pydantic.TypeAdapter[Any]]]:
    adapters = []
    for entry in fields(group):
        limits = entry.metadata
        kind: Any = Literal[limits["among"]] if limits["among"] else entry.type
        bounded = Annotated[kind, pydantic.Field(ge=limits["least"], le=limits["most"])]
        adapters.append((entry, pydantic.TypeAdapter[Any](bounded)))
    return adapters


def _kinds(annotation: Any) -> tuple[Any, ...]:
    """The type itself, and the members of a union."""
    return (annotation, *typing.get_args(annotation))


def _plain(value: Any, annotation: Any = None) -> Any:
    """NumPy's numbers as Python's, in a field or one level inside it. 0 and 1 may be booleans."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Mapping) and annotation:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and annotation:
        return list(map(_plain, value))
    if bool in _kinds(annotation) and isinstance(value, Hashable) and value in {0, 1}:
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) else value


def _expected(entry: Field[Any]) -> str:
    limits = entry.metadata
    if limits["expected"]:
        return str(limits["expected"])
    if limits["among"]:
        return f"one of {', '.join(limits['among'])}"
    noun = next(_NOUNS[kind] for kind in _kinds(entry.type) if kind in _NOUNS)
    least, most = limits["least"], limits["most"]
    if least is None:
        return noun
    if most is None:
        return f"{noun} from {least:g} up"
    return f"{noun} from {least:g} to {most:g}"
