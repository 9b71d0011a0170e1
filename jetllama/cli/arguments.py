"""A command's flags, from its command line and its `--config` file, by our names or by others'."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jetllama.api.config import EngineConfig
from jetllama.api.vllm.translation import Translation, translate
from jetllama.cli import jetstream_pytorch, vllm_arguments
from jetllama.cli.flags import CommonFlags
from jetllama.errors import ConfigError
from jetllama.server.config import ServerConfig
from jetllama.util.files import local_path
from jetllama.util.options import as_arguments, flag_types, read_flags, unexpected_argument
from jetllama.util.yaml_files import read_mapping

GivenFlags = dict[str, Any]


class _Given(NamedTuple):
    """The flags of a command line, or of a file."""

    ours: GivenFlags
    vllms: GivenFlags
    has_checkpoint_flag: bool  # Whether the model is named in a way that vLLM lacks.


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


def _read(groups: Sequence[type], arguments: Sequence[str], takes_model: bool) -> _Given:
    vllms: GivenFlags = {}
    if ServerConfig in groups:
        vllms, arguments = vllm_arguments.separate(arguments, flag_types(groups))
    given, words = read_flags(groups, arguments)
    if words and not takes_model:
        raise unexpected_argument(words[0])
    given = jetstream_pytorch.rename(given)
    return _Given(_with_model(given, words), vllms, "checkpoint_path" in given)


def _read_file(groups: Sequence[type], location: str) -> _Given:
    try:
        values = read_mapping(local_path(location), example="batch_size: 16")
        arguments: list[str] = []
        if ServerConfig in groups:
            arguments, values = vllm_arguments.file_as_arguments(values)
        given = _read(groups, [*arguments, *as_arguments(groups, values)], takes_model=False)
        if "config" in given.ours:
            raise ConfigError("it cannot name another `config`")
        translate(given.vllms, given.ours)  # So that a refusal names the file.
    except ConfigError as error:
        raise ConfigError(f"--config={location}: {error}") from error
    return given


def _checkpoint_keys(given: GivenFlags) -> list[str]:
    """The flags that say where the checkpoint is."""
    keys = ["checkpoint_path", "model"] if "/" in given.get("model", "") else ["checkpoint_path"]
    return [key for key in keys if key in given]


def parse_arguments(
    groups: Sequence[type], arguments: Sequence[str], *, takes_model: bool
) -> Translation:
    """Every flag that was given, under our name for it. The command line overrides the file."""
    known = [*groups, CommonFlags]
    if EngineConfig in groups:
        known.append(jetstream_pytorch.Flags)
    line = _read(known, arguments, takes_model)
    if "config" in line.ours:
        file = _read_file(known, line.ours["config"])
    else:
        file = _Given(ours={}, vllms={}, has_checkpoint_flag=False)
    if _checkpoint_keys(line.ours):
        for key in _checkpoint_keys(file.ours):
            del file.ours[key]
    for name in line.vllms:  # Even a value that has no effect replaces the file's.
        file.vllms.pop(name, None)
    from_file, from_line = (translate(each.vllms, each.ours) for each in (file, line))
    defaults = from_file.defaults | from_line.defaults
    options = from_file.options | from_line.options
    has_checkpoint_flag = line.has_checkpoint_flag or file.has_checkpoint_flag
    ours, vllms = file.ours | line.ours, file.vllms | line.vllms
    if ServerConfig in groups and vllm_arguments.means_http_port(ours, vllms, has_checkpoint_flag):
        options |= {"http_port": options["port"], "port": 0}
    ignored = list(dict.fromkeys(from_file.ignored + from_line.ignored))
    return Translation(options, defaults, ignored)
