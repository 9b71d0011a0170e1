"""Options are dataclass fields. This declares them, checks them, and parses them as absl flags."""

import typing
from collections.abc import Sequence
from dataclasses import Field, field, fields
from typing import Any

from absl import flags

from jetllama.errors import ConfigError, first_line
from jetllama.validation import first_fault

_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list[str]: flags.DEFINE_multi_string,
}
_ALIASES = {"model_name": "model"}


def option(
    default: Any,
    text: str,
    least: float | None = None,
    most: float | None = None,
    *,
    among: tuple[str, ...] = (),
    expected: str | None = None,
) -> Any:
    """A dataclass field with its help text and its valid values.

    `expected` puts those in words, for a type that is more than a number, a string or a boolean.
    """
    metadata = {"help": text, "least": least, "most": most, "among": among, "expected": expected}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def _kind(entry: Field[Any]) -> Any:
    return next(kind for kind in (entry.type, *typing.get_args(entry.type)) if kind in _DEFINERS)


def check_options(config: Any) -> None:
    """Refuses a group of flags that has a bad value."""
    if fault := first_fault(config):
        raise ConfigError(f"--{fault.name} is {fault.given}; use {fault.expected}")


def same_option(group: type, name: str) -> Any:
    """Another group's field, for a command that takes only a few of them."""
    original = next(entry for entry in fields(group) if entry.name == name)
    return field(default=original.default, metadata=original.metadata)


def _underscored(arguments: Sequence[str], values: flags.FlagValues) -> list[str]:
    """Respells the flags' names, and leaves alone what is the value of the flag before it."""
    respelt = []
    is_value = False
    for argument in arguments:
        if is_value or not (argument.startswith("--") and argument[2:3].isalpha()):
            respelt.append(argument)
            is_value = False
            continue
        name, equals, value = argument.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        respelt.append(f"--{name}{equals}{value}")
        is_value = not equals and name in values and not values[name].boolean
    return respelt


def parse_flags(groups: Sequence[type], arguments: Sequence[str]) -> list[Any]:
    """One instance of each group. A flag may be spelt with hyphens."""
    values = flags.FlagValues()
    for group in groups:
        for entry in fields(group):
            define = _DEFINERS[_kind(entry)]
            define(entry.name, entry.default, entry.metadata["help"], flag_values=values)
    for alias, name in _ALIASES.items():
        if name in values:
            flags.DEFINE_alias(alias, name, flag_values=values)
    try:
        _, *rest = values(["jetllama", *_underscored(arguments, values)])
    except flags.Error as error:
        raise ConfigError(f"{first_line(error)} (see --help)") from error
    if rest:
        raise ConfigError(f"unexpected argument {rest[0]!r}; flags are written --name=value")
    return [
        group(**{entry.name: values[entry.name].value for entry in fields(group)})
        for group in groups
    ]
