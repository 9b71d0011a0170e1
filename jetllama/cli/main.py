"""The `jetllama` command. A command's module has GROUPS of flags, and `run` takes one of each.

Those modules import JAX only inside `run`, so that help and flag errors are instant.
"""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from jetllama.cli import flags
from jetllama.errors import ConfigError, JetllamaError, RequestError
from jetllama.options import parse_flags

COMMANDS = {
    "chat": "Talk to a model, or complete --prompt.",
    "serve": "Serve JetStream gRPC and the OpenAI API.",
    "convert": "Write a checkpoint in Orbax format, quantized or not.",
    "eval": "Measure what quantization costs on a text.",
    "plan": "Say whether a model fits a TPU slice, by compiling for it. Needs no TPU.",
    "bench": "Load a JetStream gRPC or OpenAI server, and report its throughput and latency.",
    "check": "Test this device's kernels and a small model against NumPy, and time them.",
}
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in {*_HELP, "help"}:
        listing = "\n".join(f"  {name:9}{text}" for name, text in COMMANDS.items())
        print(f"usage: jetllama COMMAND [--flag=value ...]\n\n{listing}\n\nEach takes --help.")
        return 0
    name, *rest = arguments
    if name == "--version":
        print(import_module("importlib.metadata").version("jetllama"))
        return 0
    if name not in COMMANDS:
        raise ConfigError(f"there is no command {name!r}; use one of {', '.join(COMMANDS)}")
    command = import_module(f"jetllama.cli.{name}")
    if _HELP.intersection(rest):
        print(f"usage: jetllama {name} [--flag=value ...]\n\n{COMMANDS[name]}\n")
        print(flags.describe(command.GROUPS))
        return 0
    return command.run(*parse_flags(command.GROUPS, rest)) or 0


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("jetllama").setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes more than some locales can.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except JetllamaError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, ConfigError | RequestError) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # Whoever was reading, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except OSError as error:  # A permission, or a full disk.
        print(f"error: {error}", file=sys.stderr)
        status = 2
    sys.exit(status)
