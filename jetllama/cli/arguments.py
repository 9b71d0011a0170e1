"""A command's flags, from its command line, its `--config` file and jetstream-pytorch's names."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from jetllama.cli import jetstream_pytorch
from jetllama.cli.flags import CommonFlags
from jetllama.engine.config import EngineConfig
from jetllama.errors import ConfigError
from jetllama.files import read_text
from jetllama.options import read_flags, unexpected_argument

Given = dict[str, Any]


def _yaml_as_arguments(path: Path, repeatable: set[str]) -> list[str]:
    """The command line that a YAML file of `name: value` lines stands for."""
    text = read_text(path)
    try:
        typed = yaml.safe_load(text) or {}
        as_written = yaml.load(text, yaml.BaseLoader) or {}  # A key of 0123 is not the number 83.
    except yaml.MarkedYAMLError as error:  # Its own message would quote the line, and so a key.
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"it is not valid YAML{where}: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError("it is not valid YAML") from error
    if not isinstance(typed, dict):
        raise ConfigError("it must hold lines such as `batch_size: 16`")
    arguments = []
    for name, value in typed.items():
        if value is None:
            continue
        written = as_written.get(name) if not isinstance(value, bool) else str(value)
        items = written if isinstance(written, list) else [written]
        if not all(isinstance(item, str) for item in items):
            raise ConfigError(f"`{name}` must be a flag's name, with a value or a list of them")
        flag = name.removeprefix("--")
        values = items if flag in repeatable else [",".join(map(str, items))]
        arguments += [f"--{flag}={each}" for each in values]
    return arguments


def _from_file(groups: Sequence[type], location: str) -> Given:
    repeatable = {
        entry.name for group in groups for entry in fields(group) if entry.type == list[str] | None
    }
    try:
        given, _ = read_flags(groups, _yaml_as_arguments(Path(location).expanduser(), repeatable))
        if "config" in given:
            raise ConfigError("it cannot name another `config`")
    except ConfigError as error:
        raise ConfigError(f"--config={location}: {error}") from error
    return given


def _with_model(given: Given, words: Sequence[str]) -> Given:
    """Takes a word that is no flag as the checkpoint, as in `jetllama serve MODEL`."""
    for place, word in enumerate(words):
        if place > 0 or word.lower() in ("true", "false"):
            raise unexpected_argument(word)
    if not words:
        return given
    if "checkpoint_path" in given:
        raise ConfigError(f"the model is named twice; drop {words[0]!r} or the flag that names it")
    return given | {"checkpoint_path": words[0]}


def _checkpoint_keys(given: Given) -> list[str]:
    """The flags that say where the checkpoint is."""
    keys = ["checkpoint_path", "model"] if "/" in given.get("model", "") else ["checkpoint_path"]
    return [key for key in keys if key in given]


def gather(groups: Sequence[type], arguments: Sequence[str], *, takes_model: bool) -> Given:
    """Every flag that was given, under its own name. The command line overrides the file."""
    known = [*groups, CommonFlags]
    if EngineConfig in groups:
        known.append(jetstream_pytorch.Flags)
    given, words = read_flags(known, arguments)
    if words and not takes_model:
        raise unexpected_argument(words[0])
    given = _with_model(jetstream_pytorch.rename(given), words)
    if "config" in given:
        from_file = jetstream_pytorch.rename(_from_file(known, given["config"]))
        if _checkpoint_keys(given):
            for key in _checkpoint_keys(from_file):
                del from_file[key]
        given = from_file | given
    return given
