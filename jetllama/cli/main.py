"""The `jetllama` command. A command's module has GROUPS of flags, and `run` takes one of each.

Those modules import JAX only inside `run`, so that help and flag errors are instant.
"""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from jetllama.errors import ConfigError, JetllamaError, RequestError, spelling_flags
from jetllama.util import logs, termination

COMMANDS = {
    "chat": "Talk to a model, or complete --prompt.",
    "serve": "Serve JetStream's gRPC API, and OpenAI's and Anthropic's HTTP APIs.",
    "batch": "Answer a file of requests, in the JSON Lines of OpenAI's Batch API.",
    "convert": "Write a checkpoint in Orbax format, quantized or not.",
    "eval": "Measure what quantization costs on a text.",
    "plan": "Say whether a model fits a TPU slice or some H100s, by compiling for them. Needs neither.",
    "bench": "Load a JetStream gRPC or OpenAI server, and report its throughput and latency.",
    "list": "Name the families of models that can be served, and the presets.",
    "check": "Test this device's kernels and a small model against NumPy, and time them.",
}
# These commands take the model as a word of its own, in place of --checkpoint_path.
_TAKE_A_MODEL = {"serve", "chat", "batch", "eval", "plan"}
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}
# New objects between collections. At the default of 700, imports crawl and every step is collected.
_GC_THRESHOLD = 20_000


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
    return _run(name, rest)


def _run(name: str, rest: Sequence[str]) -> int:
    # Not before `main` has taken over SIGTERM, since NumPy starts threads as it is imported.
    from jetllama.api.vllm import table, translation
    from jetllama.cli import flags, help, jetstream_pytorch
    from jetllama.cli.arguments import parse_arguments
    from jetllama.util.options import fill

    command = import_module(f"jetllama.cli.{name}")
    if name == "serve" and "--help=vllm" in rest:
        print(table.as_markdown())
        return 0
    if _HELP.intersection(rest):
        model = " [MODEL]" if name in _TAKE_A_MODEL else ""
        print(f"usage: jetllama {name}{model} [--flag=value ...]\n\n{COMMANDS[name]}\n")
        print(help.describe([*command.GROUPS, flags.CommonFlags]))
        if name == "serve":
            print("\nIt also takes the flags of `vllm serve`, which --help=vllm lists.")
        return 0
    parsed = parse_arguments(command.GROUPS, rest, takes_model=name in _TAKE_A_MODEL)
    common = fill(flags.CommonFlags, parsed.options)
    logs.configure(common.log_level, common.log_format)
    given = jetstream_pytorch.apply(translation.apply(parsed))
    return command.run(*(fill(group, given) for group in command.GROUPS)) or 0


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    termination.install_sigterm_handler()
    gc.set_threshold(_GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes more than some locales can.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with spelling_flags():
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
