"""A command's flags, from its command line, its `--config` file and jetstream-pytorch's names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jetllama.api.config import EngineConfig
from jetllama.cli import jetstream_pytorch
from jetllama.cli.flags import CommonFlags
from jetllama.errors import ConfigError
from jetllama.util.options import as_arguments, read_flags, unexpected_argument
from jetllama.util.yaml_files import read_mapping

GivenFlags = dict[str, Any]


def _from_file(groups: Sequence[type], location: str) -> GivenFlags:
    try:
        values = read_mapping(Path(location).expanduser(), example="batch_size: 16")
        given, _ = read_flags(groups, as_arguments(groups, values))
        if "config" in given:
            raise ConfigError("it cannot name another `config`")
    except ConfigError as error:
        raise ConfigError(f"--config={location}: {error}") from error
    return given


def _with_model(given: GivenFlags, words: Sequence[str]) -> GivenFlags:
    """Takes a positional argument as the checkpoint, as in `jetllama serve MODEL`."""
    for index, word in enumerate(words):
        if index > 0 or word.lower() in ("true", "false"):
            raise unexpected_argument(word)
    if not words:
        return given
    if "checkpoint_path" in given:
        raise ConfigError(f"the model is named twice; drop {words[0]!r} or the flag that names it")
    return given | {"checkpoint_path": words[0]}


def _checkpoint_keys(given: GivenFlags) -> list[str]:
    """The flags that say where the checkpoint is."""
    keys = ["checkpoint_path", "model"] if "/" in given.get("model", "") else ["checkpoint_path"]
    return [key for key in keys if key in given]


def parse_arguments(
    groups: Sequence[type], arguments: Sequence[str], *, takes_model: bool
) -> GivenFlags:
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
