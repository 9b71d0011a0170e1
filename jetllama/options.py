"""Options are dataclass fields. This declares them, checks them, and parses them as absl flags."""

import typing
from collections.abc import Sequence
from dataclasses import Field, field, fields
from numbers import Integral
from typing import Any

from absl import flags

from jetllama.errors import ConfigError, RequestError, first_line

_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list[str]: flags.DEFINE_multi_string,
}
_ALIASES = {"model_name": "model"}


def option(default: Any, text: str, least: float | None = None, among: tuple[str, ...] = ()) -> Any:
    """A dataclass field with its help text and its valid values."""
    return field(default=default, metadata={"help": text, "least": least, "among": among})


def _kind(entry: Field[Any]) -> Any:
    return next(kind for kind in (entry.type, *typing.get_args(entry.type)) if kind in _DEFINERS)


def check_options(config: Any) -> None:
    for entry in fields(config):
        name, value = f"--{entry.name}", getattr(config, entry.name)
        least, among = entry.metadata["least"], entry.metadata["among"]
        if value is None and entry.default is None:
            continue
        kind = _kind(entry)
        if least is not None and not (type(value) in (int, kind) and value >= least):
            raise ConfigError(f"{name} is {value!r}; use a number from {least:g} up")
        if among and value not in among:
            raise ConfigError(f"{name} is {value!r}; use one of {', '.join(among)}")
        if kind is bool and value not in (True, False):
            raise ConfigError(f"{name} is {value!r}; use True or False")
        if kind is str and not isinstance(value, str):
            raise ConfigError(f"{name} is {value!r}; use a string")


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= number <= high:
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(
            f"`{name}` is {str(value)[:40]}; it must be {noun} from {low:g} to {high:g}"
        )


def same_option(group: type, name: str) -> Any:
    """Another group's field, for a command that takes only a few of them."""
    original = next(entry for entry in fields(group) if entry.name == name)
    return field(default=original.default, metadata=original.metadata)


def _underscored(argument: str) -> str:
    name, equals, value = argument.partition("=")
    if name[:2] != "--" or not name[2:3].isalpha():
        return argument
    return f"--{name[2:].replace('-', '_')}{equals}{value}"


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
        _, *rest = values(["jetllama", *map(_underscored, arguments)])
    except flags.Error as error:
        raise ConfigError(f"{first_line(error)} (see --help)") from error
    if rest:
        raise ConfigError(f"unexpected argument {rest[0]!r}; flags are written --name=value")
    return [
        group(**{entry.name: values[entry.name].value for entry in fields(group)})
        for group in groups
    ]
