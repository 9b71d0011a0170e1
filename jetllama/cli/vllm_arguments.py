"""Finds vLLM's options in a command line or a config file, in any of the ways that vLLM takes them."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jetllama.api.vllm import table
from jetllama.api.vllm.table import Arity
from jetllama.errors import ConfigError
from jetllama.server.config import ServerConfig
from jetllama.util.files import could_be_a_folder
from jetllama.util.options import SWITCH_WORDS, read_switch
from jetllama.util.yaml_files import with_types

_FLAG = re.compile(
    r"(?P<dashes>--?)(?P<name>[A-Za-z][\w-]*)(?P<keys>(?:\.[\w-]+\+?)*)(?:=(?P<value>.*))?",
    re.DOTALL,
)
_LONG_FLAG_START = re.compile(r"--[A-Za-z]")
_NAME_THE_MODEL = ("model", "checkpoint_path", "model_id")
# A command line of vLLM's often needs one of these, so they do not make it one of ours.
_ABOUT_ACCESS = ("allow_anonymous", "allowed_hosts", "api_keys_file")


class Separated(NamedTuple):
    theirs: dict[str, Any]
    rest: list[str]  # Arguments for our own flags.


class _Flag(NamedTuple):
    """An argument such as `--name.key.other=value`."""

    text: str
    name: str  # In full, with underscores.
    keys: list[str]
    value: str | None


def _as_flag(argument: str) -> _Flag | None:
    if not (match := _FLAG.fullmatch(argument)):
        return None
    name = match["name"].replace("-", "_")
    if match["dashes"] == "-":
        name = table.SHORT_NAMES.get(name, name)
    return _Flag(argument, name, match["keys"].split(".")[1:], match["value"])


def _set_key(options: dict[str, Any], keys: Sequence[str], text: str) -> None:
    """For `--name.key.other=VALUE`, which is one entry of a JSON value."""
    for key in keys[:-1]:
        options = options.setdefault(key, {})
        if not isinstance(options, dict):
            raise ConfigError(f"--{keys[0]} is given both whole and by its keys; use one way")
    if keys[-1].endswith("+"):  # It adds items to a list.
        earlier = options.get(key := keys[-1].removesuffix("+"))
        options[key] = [*(earlier if isinstance(earlier, list) else ()), *text.split(",")]
        return
    options[keys[-1]] = text
    with suppress(ValueError, RecursionError):
        options[keys[-1]] = json.loads(text)


class _Reader:
    """Goes through a command line once, and sorts it into vLLM's options and the rest."""

    def __init__(self, arguments: Iterable[str], our_types: Mapping[str, type]) -> None:
        self._unread = deque(re.sub(r"^-O(\d)$", r"-O=\1", each) for each in arguments)
        self._our_types = our_types
        names = {flag.name for flag in map(_as_flag, self._unread) if flag}
        self._has_model = not names.isdisjoint(_NAME_THE_MODEL)
        self._has_config = "config" in names
        self._theirs: dict[str, Any] = {}
        self._rest: list[str] = []

    def read(self) -> Separated:
        while self._unread:
            argument = self._unread.popleft()
            flag = _as_flag(argument)
            if flag is None:
                self._rest.append(argument)
                self._has_model = True
            elif switch := table.SWITCHES.get(flag.name):
                self._read_their_switch(flag, switch)
            elif flag.name in table.BY_NAME and not self._is_our_switch(flag):
                self._read_theirs(flag)
            elif self._our_types.get(flag.name, bool) is not bool and not flag.keys:
                self._read_ours(flag)
            else:
                self._rest.append(argument)
        return Separated(self._theirs, self._rest)

    def _next_word(self) -> str | None:
        """The next argument, unless it is a flag, or the `--` that ends them."""
        word = self._unread[0] if self._unread else "--"
        return None if word == "--" or _as_flag(word) or _LONG_FLAG_START.match(word) else word

    def _values(self, flag: _Flag, is_list: bool) -> list[str]:
        """Unless the model is named elsewhere, a word after a list's first value is left for it."""
        if flag.value is not None:
            return [flag.value]
        takes_more = is_list and (self._has_model or self._has_config)
        values: list[str] = []
        while self._next_word() is not None and (takes_more or not values):
            values.append(self._unread.popleft())
        return values

    def _is_our_switch(self, flag: _Flag) -> bool:
        """`generation_config` is a switch of ours, and in vLLM it takes a word or a folder."""
        if flag.name != "generation_config":
            return False
        if flag.value is not None:
            return flag.value.lower() in SWITCH_WORDS
        word = self._next_word()  # After our spelling, it may be the model.
        return word is None or ("_" in flag.text and word not in table.GENERATION_CONFIGS)

    def _read_their_switch(self, flag: _Flag, switch: table.Switch) -> None:
        is_on = flag.value is None or read_switch(flag.name, flag.value)
        if switch.name in table.BY_NAME:
            self._theirs[switch.name] = is_on == switch.sets
        else:
            self._rest.append(f"--{switch.name}={is_on == switch.sets}")

    def _read_theirs(self, flag: _Flag) -> None:
        arity = table.BY_NAME[flag.name].names[flag.name]
        values = self._values(flag, is_list=arity == Arity.SEVERAL)
        if not values and arity == Arity.OPTIONAL:
            self._theirs[flag.name] = True
        elif not values:
            raise ConfigError(f"{flag.text} has no value")
        elif flag.keys:
            _set_key(self._theirs, [flag.name, *flag.keys], values[0])
        elif arity == Arity.SEVERAL:
            self._theirs[flag.name] = [*self._theirs.get(flag.name, ()), *values]
        else:
            self._theirs[flag.name] = None if values == ["None"] else values[0]

    def _read_ours(self, flag: _Flag) -> None:
        values = self._values(flag, is_list=flag.name in table.LISTS)
        if not values:
            raise ConfigError(f"--{flag.name} has no value; write it as --{flag.name}=VALUE")
        may_hold_the_model = len(values) > 1 and not self._has_model
        if flag.name == "api_key" and (may_hold_the_model or self._may_be_a_key_next()):
            raise ConfigError(
                "a word after the key may be a key or the model; write each as --api_key=KEY"
            )
        self._rest += [f"--{flag.name}={value}" for value in values]

    def _may_be_a_key_next(self) -> bool:
        """If so, it must not be quoted as a stray argument, nor be sent to the Hub as a model."""
        if (word := self._next_word()) is not None:
            return word != "--" and (self._has_model or not could_be_a_folder(word))
        flag = _as_flag(self._unread[0]) if self._unread else None
        if flag is None or flag.text.startswith("--"):
            return False
        known = (table.BY_NAME, table.SWITCHES, self._our_types)
        names = (flag.name, flag.name.removeprefix("no"))
        return not any(name in each for name in names for each in known)


def separate(arguments: Iterable[str], our_types: Mapping[str, type]) -> Separated:
    """`our_types` has the type of each of our own flags."""
    return _Reader(arguments, our_types).read()


def file_as_arguments(values: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The command line that a config file's entries for vLLM stand for, and the file's other entries."""
    arguments, others = [], {}
    for key, value in values.items():
        flag = _as_flag(f"--{key.removeprefix('--')}")
        if (
            not flag
            or flag.value
            or not (flag.name in table.BY_NAME or flag.name in table.SWITCHES)
        ):
            others[key] = value
            continue
        if value in (None, []):
            raise ConfigError(f"`{key}` has no value; give one, or remove it")
        row = table.BY_NAME.get(flag.name)
        is_list = row and row.names[flag.name] == Arity.SEVERAL and isinstance(value, list)
        for item in value if is_list else [value]:
            text = item if isinstance(item, str) else json.dumps(with_types(item))
            if not flag.name.startswith("no_") or read_switch(
                flag.name, text
            ):  # Off, it says nothing.
                arguments.append(f"{flag.text}={text}")
    return arguments, others


def means_http_port(
    ours: Mapping[str, Any], theirs: Collection[str], has_checkpoint_flag: bool
) -> bool:
    """Whether `--port` has vLLM's meaning, given our own flags and the names of vLLM's."""
    if "port" not in ours or "http_port" in ours:
        return False
    if ours["port"] == ServerConfig.http_port or not set(theirs) <= table.OURS_TOO:
        return True
    names_model = not has_checkpoint_flag and ("checkpoint_path" in ours or "model" in ours)
    could_be_theirs = names_model and ours.keys() <= {
        "checkpoint_path",
        *table.SHARED,
        *_ABOUT_ACCESS,
    }
    return could_be_theirs and ours["port"] != ServerConfig.port
