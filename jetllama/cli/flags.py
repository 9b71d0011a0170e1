"""Turns option dataclasses into absl flags, and a command line back into those dataclasses."""

import json
import textwrap
import typing
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from absl import flags

from jetllama.engine.config import option
from jetllama.errors import ConfigError, first_line
from jetllama.tables import markdown_table

if TYPE_CHECKING:
    from jetllama.scheduler.params import SamplingParams

_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list[str]: flags.DEFINE_multi_string,
}
_ALIASES = {"model_name": "model"}


@dataclass(frozen=True)
class SamplingFlags:
    temperature: float = option(0.0, "0 is greedy.")
    top_k: int = option(0, "Sample from this many of the likeliest tokens; 0 for all.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that add up to this.")

    def params(self, **more: Any) -> "SamplingParams":
        from jetllama.scheduler.params import SamplingParams

        return SamplingParams(**asdict(self), **more)


@dataclass(frozen=True)
class OutputFlags:
    json: bool = option(False, "Print one JSON object in place of the table.")

    def show(self, report: dict[str, Any], title: str, rows: Sequence[Sequence[str]]) -> None:
        """The first of `rows` is the heading."""
        print(json.dumps(report) if self.json else f"{title}\n\n{markdown_table(rows)}")


def describe(groups: Sequence[type]) -> str:
    lines = []
    for field in (field for group in groups for field in fields(group)):
        default = "" if field.default is None or field.default is False else f"={field.default}"
        among = field.metadata["among"]
        text = field.metadata["help"] + (f" One of: {', '.join(among)}." if among else "")
        lines += [f"  --{field.name}{default}", textwrap.indent(textwrap.fill(text, 90), " " * 6)]
    return "\n".join(lines)


def _underscored(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return (
        f"--{name[2:].replace('-', '_')}{equals}{value}"
        if name[2:3].isalpha() and name[:2] == "--"
        else argument
    )


def parse(groups: Sequence[type], arguments: Sequence[str]) -> list[Any]:
    """One instance of each group. A flag may be spelt with hyphens."""
    values = flags.FlagValues()
    for group in groups:
        for field in fields(group):
            define = next(
                _DEFINERS[t] for t in (field.type, *typing.get_args(field.type)) if t in _DEFINERS
            )
            define(field.name, field.default, field.metadata["help"], flag_values=values)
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
        group(**{field.name: values[field.name].value for field in fields(group)})
        for group in groups
    ]
