"""Options are dataclass fields. This declares them, checks them, and parses them as absl flags."""

import difflib
import re
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, field, fields
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from absl import flags

from jetllama.errors import ConfigError, first_line, flag
from jetllama.util.validation import first_invalid

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")


def parse_size(text: str) -> int:
    """A whole number. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return int(text)
    unit = (1000 if match[2].islower() else 1024) ** (1 + "kmg".index(match[2].lower()))
    return int(Decimal(match[1]) * unit)


class _SizeParser(flags.IntegerParser):
    def convert(self, argument: int | str) -> int:
        try:
            return parse_size(str(argument))
        except ValueError:
            raise ValueError("it must be a whole number, such as 4096 or 32k") from None


_DEFINERS: dict[Any, Any] = {
    bool: flags.DEFINE_boolean,
    int: partial(flags.DEFINE, _SizeParser()),
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list[str]: flags.DEFINE_multi_string,
}
_FLAG = re.compile(r"--([A-Za-z][\w-]*)?")
_NAME = re.compile(r"-*[\w.-]*")
_ON, _OFF = ("true", "t", "yes", "on", "1"), ("false", "f", "no", "off", "0")
SWITCH_WORDS = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False)
_ALIASES = {"model_name": "model"}


def option(
    default: Any,
    text: str,
    least: float | None = None,
    most: float | None = None,
    *,
    among: tuple[str, ...] = (),
    free_text: bool = False,
) -> Any:
    """A dataclass field with its help text and its valid values.

    Only `free_text` may look like a flag. Elsewhere that means that a shell's variable was empty.
    """
    metadata = {"help": text, "least": least, "most": most, "among": among, "free_text": free_text}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def _flag_type(entry: Field[Any]) -> Any:
    return next(kind for kind in (entry.type, *typing.get_args(entry.type)) if kind in _DEFINERS)


def flag_types(groups: Sequence[type]) -> dict[str, Any]:
    """The type of each of the groups' flags, under each of its names."""
    types = {entry.name: _flag_type(entry) for group in groups for entry in fields(group)}
    return types | {alias: types[name] for alias, name in _ALIASES.items() if name in types}


def read_switch(name: str, text: str) -> bool:
    if text.lower() not in SWITCH_WORDS:
        raise ConfigError(f"--{name} must be true or false")
    return SWITCH_WORDS[text.lower()]


def check_options(config: Any) -> None:
    """Refuses a group of flags that has a bad value."""
    if invalid := first_invalid(config):
        raise ConfigError(f"{flag(invalid.name)} {invalid.problem}")


def same_option(group: type, name: str) -> Any:
    """Another group's field, for a command that takes only a few of them."""
    original = next(entry for entry in fields(group) if entry.name == name)
    return field(default=original.default, metadata=original.metadata)


def _looks_like_a_flag(argument: str, values: flags.FlagValues) -> bool:
    """absl also takes a name after a single hyphen."""
    name = argument.partition("=")[0]
    return bool(_FLAG.fullmatch(name)) or (name.startswith("-") and name[1:] in values)


def _underscored(
    arguments: Sequence[str], values: flags.FlagValues, free_text: Collection[str]
) -> list[str]:
    """Respells the flags' names, and leaves alone what is the value of the flag before it."""
    respelt: list[str] = []
    is_value = False
    for argument in arguments:
        if is_value and respelt[-1] not in free_text and _looks_like_a_flag(argument, values):
            raise ConfigError(f"{respelt[-1]} has no value; write it as {respelt[-1]}=VALUE")
        if is_value or not (argument.startswith("--") and argument[2:3].isalpha()):
            respelt.append(argument)
            is_value = False
            continue
        name, equals, value = argument.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        if name.startswith("no_") and name[3:] in values:  # absl spells it with no hyphen.
            name = f"no{name[3:]}"
        respelt.append(f"--{name}{equals}{value}")
        is_value = not equals and name in values and not values[name].boolean
    return respelt


class Arguments(NamedTuple):
    given: dict[str, Any]  # The values of the flags that were given, by name.
    words: list[str]  # Whatever was not a flag.


def _name_only(argument: str) -> str:
    """Leaves out whatever follows a flag's name, which may be a key with a mistake before it."""
    name, start = argument.partition("=")[0], _NAME.match(argument)
    return name if not start or start[0] == name else f"{start[0]}..."


def _unknown_flags(arguments: Sequence[str], known: Sequence[str]) -> ConfigError:
    """Names all the unknown flags at once. Their values are left out, since one may be a key."""
    listed = []
    for name in dict.fromkeys(map(_name_only, arguments)):
        close = difflib.get_close_matches(name.strip("-."), known, n=1, cutoff=0.8)
        listed.append(f"{name} (did you mean --{close[0]}?)" if close else name)
    noun = "flags" if len(listed) > 1 else "flag"
    return ConfigError(f"unknown {noun} {', '.join(listed)}; see --help")


def read_flags(groups: Sequence[type], arguments: Sequence[str]) -> Arguments:
    """Parses a command line that may set any field of the groups. Hyphens may stand for `_`."""
    values = flags.FlagValues()
    entries = [entry for group in groups for entry in fields(group)]
    for entry in entries:
        define = _DEFINERS[_flag_type(entry)]
        define(entry.name, None, entry.metadata["help"], flag_values=values)
    for alias, name in _ALIASES.items():
        if name in values:
            flags.DEFINE_alias(alias, name, flag_values=values)
    free_text = {f"--{entry.name}" for entry in entries if entry.metadata["free_text"]}
    try:
        _, *rest = values(
            ["jetllama", *_underscored(arguments, values, free_text)], known_only=True
        )
    except ConfigError:
        raise
    except (flags.Error, ValueError) as error:  # The latter is for a value after `--noNAME`.
        raise ConfigError(f"{first_line(error)} (see --help)") from error
    if unknown := [each for each in rest if each.lstrip("-")[:1].isalpha() and each[0] == "-"]:
        raise _unknown_flags(unknown, list(values))
    parsed = {entry.name: values[entry.name].value for entry in entries}
    given = {name: value for name, value in parsed.items() if value is not None}
    return Arguments(given, [word for word in rest if word != "--"])


def as_arguments(groups: Sequence[type], values: Mapping[str, Any]) -> list[str]:
    """The command line that a config file's values stand for. A blank one is no way to omit a flag."""
    types = flag_types(groups)
    arguments = []
    for name, value in values.items():
        key = name.removeprefix("--").replace("-", "_")
        items = value if isinstance(value, list) else [value]
        if key in types and (not items or None in items):
            raise ConfigError(
                f"`{name}` has no value; give one, in quotes if it starts with #, or remove it"
            )
        if not key[:1].isalpha() or any(isinstance(item, dict | list) for item in items):
            raise ConfigError(
                f"`{_name_only(name)}` must be a flag's name, with a value or a list of them"
            )
        texts = list(map(str, items))
        if types.get(key.removeprefix("no_")) is bool and key not in types:  # As in vLLM's files.
            arguments += [f"--{key}"] if read_switch(key, ",".join(texts)) else []
            continue
        if types.get(key) is bool:
            texts = [str(SWITCH_WORDS.get(text.lower(), text)) for text in texts]
        if types.get(key) != list[str]:
            texts = [",".join(texts)]
        arguments += [f"--{key}={text}" for text in texts]
    return arguments


def unexpected_argument(word: str) -> ConfigError:
    return ConfigError(f"unexpected argument {word!r}; flags are written --name=value")


def fill(group: type, given: Mapping[str, Any]) -> Any:
    """An instance of the group, with those of the flags that are its own."""
    return group(
        **{entry.name: given[entry.name] for entry in fields(group) if entry.name in given}
    )


def parse_flags(groups: Sequence[type], arguments: Sequence[str]) -> list[Any]:
    """One instance of each group, from a command line that has nothing but their flags."""
    given, words = read_flags(groups, arguments)
    if words:
        raise unexpected_argument(words[0])
    return [fill(group, given) for group in groups]
