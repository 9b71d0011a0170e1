"""Finds vLLM's options in a command line or a config file, in any of the ways that vLLM takes them."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from jetllama.api.vllm import table
from jetllama.api.vllm.table import Arity
from jetllama.errors import ConfigError
from jetllama.server.config import ServerConfig

_FLAG = re.compile(
    r"(?P<dashes>--?)(?P<name>[A-Za-z][\w-]*)(?P<keys>(?:\.[\w-]+)*)(?:=(?P<value>.*))?", re.DOTALL
)
_NAME_THE_MODEL = ("model", "checkpoint_path", "model_id")
# A command line of vLLM's often needs one of these, so they do not make it one of ours.
_ABOUT_ACCESS = ("allow_anonymous", "allowed_hosts", "api_keys_file")


class Separated(NamedTuple):
    theirs: dict[str, Any]
    rest: list[str]  # Arguments for our own flags.


def _take_values(unread: deque[str], most: int | None) -> list[str]:
    taken: list[str] = []
    while unread and len(taken) != most and not _FLAG.fullmatch(unread[0]):
        taken.append(unread.popleft())
    return taken


def _set_key(options: dict[str, Any], keys: Sequence[str], text: str) -> None:
    """For `--name.key.other=VALUE`, which is one entry of a JSON value."""
    for key in keys[:-1]:
        options = options.setdefault(key, {})
        if not isinstance(options, dict):
            raise ConfigError(f"--{keys[0]} is given both whole and by its keys; use one way")
    options[keys[-1]] = text
    with suppress(ValueError, RecursionError):
        options[keys[-1]] = json.loads(text)


def separate(arguments: Iterable[str], take_values: Collection[str]) -> Separated:
    """`take_values` are those of our own flags that are not switches."""
    unread = deque(re.sub(r"^-O(\d)$", r"-O=\1", each) for each in arguments)
    theirs: dict[str, Any] = {}
    rest: list[str] = []
    # Unless the model is named elsewhere, a word after a list's first value is taken for it.
    names = {match["name"].replace("-", "_") for each in unread if (match := _FLAG.fullmatch(each))}
    has_model = not names.isdisjoint(_NAME_THE_MODEL)
    while unread:
        argument = unread.popleft()
        if not (match := _FLAG.fullmatch(argument)):
            rest.append(argument)
            has_model = True
            continue
        name = match["name"].replace("-", "_")
        name = table.SHORT_NAMES.get(name, name) if match["dashes"] == "-" else name
        positive = name.removeprefix("no_")
        arity = table.BY_NAME[positive].names[positive] if positive in table.BY_NAME else None
        most_in_list = None if has_model or "config" in names else 1
        given = [] if match["value"] is None else [match["value"]]
        if arity == Arity.NONE:
            theirs[positive] = given[0] if given else name == positive
        elif name in table.BY_NAME:
            given = given or _take_values(unread, most_in_list if arity == Arity.SEVERAL else 1)
            if not given:
                raise ConfigError(f"{argument} has no value")
            if match["keys"]:
                _set_key(theirs, [name, *match["keys"].split(".")[1:]], given[0])
            else:
                theirs[name] = (
                    [*theirs.get(name, ()), *given] if arity == Arity.SEVERAL else given[0]
                )
        elif name == "generation_config" and [*given, *unread, ""][0] in table.GENERATION_CONFIGS:
            rest += table.GENERATION_CONFIGS[given[0] if given else unread.popleft()]
        elif name in take_values and not given:
            words = _take_values(unread, most_in_list if name in table.LISTS else 1)
            if not words:
                raise ConfigError(f"--{name} has no value; write it as --{name}=VALUE")
            if name == "api_key" and len(words) > 1 and not has_model:
                raise ConfigError(
                    "a word after the key may be a key or the model; write each as --api_key=KEY"
                )
            rest += [f"--{name}={word}" for word in words]
        else:
            rest.append(argument)
    return Separated(theirs, rest)


def _typed(value: Any) -> Any:
    """A config file's values come as text. Those inside a mapping have the types that YAML gives them."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(value, str) and isinstance(
            scalar := yaml.safe_load(value), bool | int | float
        ):
            return scalar
    return value


def file_as_arguments(values: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The command line that a config file's entries for vLLM stand for, and the file's other entries."""
    arguments, others = [], {}
    for key, value in values.items():
        name = key.removeprefix("--").replace("-", "_")
        positive = name.removeprefix("no_")
        row = table.BY_NAME.get(positive.partition(".")[0])
        is_json = name == "default_chat_template_kwargs"
        is_their_choice = name == "generation_config" and str(value) in table.GENERATION_CONFIGS
        if row and value in (None, []):
            raise ConfigError(f"`{key}` has no value; give one, or remove it")
        if not (row or is_json or is_their_choice) or value is None:
            others[key] = value
        elif row and row.names.get(positive) == Arity.NONE and name != positive:
            arguments += [f"--{name}"] if _typed(value) is True else []
        else:
            is_list = row and row.names.get(name) == Arity.SEVERAL and isinstance(value, list)
            for item in value if is_list else [value]:
                text = item if isinstance(item, str) else json.dumps(_typed(item))
                arguments.append(f"--{key.removeprefix('--')}={text}")
    return arguments, others


def means_http_port(
    ours: Mapping[str, Any], theirs: Collection[str], has_checkpoint_flag: bool
) -> bool:
    """Whether `--port` has vLLM's meaning, given our own flags and the names of vLLM's."""
    if "port" not in ours or "http_port" in ours:
        return False
    if ours["port"] == ServerConfig.http_port or any(name != "dtype" for name in theirs):
        return True
    names_model = not has_checkpoint_flag and ("checkpoint_path" in ours or "model" in ours)
    could_be_theirs = names_model and ours.keys() <= {
        "checkpoint_path",
        *table.SHARED,
        *_ABOUT_ACCESS,
    }
    return could_be_theirs and ours["port"] != ServerConfig.port
