"""Options are dataclass fields. This declares them, checks them, and parses them as absl flags."""

import typing
from collections.abc import Sequence
from dataclasses import field, fields
from typing import Any

from absl import flags

from jetllama.errors import ConfigError, first_line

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


def check_options(config: Any) -> None:
    for entry in fields(config):
        value, least, among = (
            getattr(config, entry.name),
            *map(entry.metadata.get, ("least", "among")),
        )
        if value is None and entry.default is None:
            continue
        kinds = (int, float) if isinstance(least, float) else (int,)
        if least is not None and not (type(value) in kinds and value >= least):
            raise ConfigError(f"--{entry.name} is {value!r}; use a number from {least:g} up")
        if among and value not in among:
            raise ConfigError(f"--{entry.name} is {value!r}; use one of {', '.join(among)}")


def same_option(group: type, name: str) -> Any:
    """Another group's field, for a command that takes only a few of them."""
    original = next(entry for entry in fields(group) if entry.name == name)
    return field(default=original.default, metadata=original.metadata)


def _underscored(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return (
        f"--{name[2:].replace('-', '_')}{equals}{value}"
        if name[2:3].isalpha() and name[:2] == "--"
        else argument
    )


def parse_flags(groups: Sequence[type], arguments: Sequence[str]) -> list[Any]:
    """One instance of each group. A flag may be spelt with hyphens."""
    values = flags.FlagValues()
    for group in groups:
        for entry in fields(group):
            define = next(
                _DEFINERS[t] for t in (entry.type, *typing.get_args(entry.type)) if t in _DEFINERS
            )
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
