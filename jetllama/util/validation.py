"""Checks a dataclass of options against its fields' own types and limits, with pydantic."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import pydantic

_LONGEST_QUOTE = 40


class InvalidOption(NamedTuple):
    name: str
    problem: str  # It follows the name in a message.


def first_invalid(options: Any) -> InvalidOption | None:
    """The first field whose value is not of its type or within its limits."""
    group: type = type(options)
    given = {
        entry.name: _without_numpy(value)
        for entry in fields(group)
        if (value := getattr(options, entry.name)) is not entry.default
    }
    try:
        _model_of(group).model_validate(given, strict=True)
    except pydantic.ValidationError as error:
        problems = error.errors()
        name = str(problems[0]["loc"][0])
        # Of a union's complaints, the one that got furthest in is the most telling.
        own = (each for each in problems if each["loc"][0] == name)
        reason = max(own, key=lambda each: len(each["loc"]))["msg"]
        value = repr(getattr(options, name))[:_LONGEST_QUOTE]
        return InvalidOption(name, f"is {value}; {reason[0].lower()}{reason[1:]}")
    return None


@cache
def _model_of(group: type) -> type[pydantic.BaseModel]:
    declared: dict[str, Any] = {}
    for entry in fields(group):
        limits = entry.metadata
        kind: Any = entry.type
        if kind in (bool, bool | None):
            kind |= Annotated[int, pydantic.Field(ge=0, le=1)]
        if limits["among"]:
            kind = Literal[limits["among"]]
        # It goes by an alias, since some names, such as `json`, are pydantic's own.
        checks = pydantic.Field(ge=limits["least"], le=limits["most"], alias=entry.name)
        declared[f"option_{entry.name}"] = (Annotated[kind, checks], None)
    return pydantic.create_model(group.__name__, **declared)


def _without_numpy(value: Any, depth: int = 1) -> Any:
    """Makes NumPy's numbers Python's, in a value or one level inside it."""
    if getattr(value, "ndim", None) == 0:  # Not by its type, since `--help` imports no NumPy.
        return value.item()
    if depth and isinstance(value, Mapping):
        return {_without_numpy(key, 0): _without_numpy(item, 0) for key, item in value.items()}
    if depth and isinstance(value, tuple):
        return [_without_numpy(item, 0) for item in value]
    return value
