"""Describes what the manual shows of whichever jetllama is imported, as JSON.

A release is frozen by saving `describe(root)` of its commit as `release_X_Y.json`, once.
"""

import dataclasses
import inspect
import re
from importlib import import_module

import jetllama
from jetllama.cli.main import COMMANDS
from jetllama.engine.jetstream_engine.importing import import_jetstream

_ELSEWHERE = {
    "jetllama.engine.jetstream_engine": "JetStreamEngine",
    "jetllama.server.ray_serve": "build",
}
_NOT_CONSTRUCTED = ("JetStreamEngine", "Completion", "Delta", "Logprob", "Result")  # By users.
_LATER_ENGINE_METHODS = (  # JetStream's last commit calls these too.
    *("bulk_insert", "prefill_multisampling", "free_resource", "prefill_chunk_size"),
    *(
        "use_chunked_prefill",
        "load_single_adapter",
        "apply_adapter",
        "unapply_adapter",
        "print_stats",
    ),
)
_SCRIPTS = ("run_interactive.py", "run_server.py", "benchmarks/benchmark_serving.py")
_BODIES = ("both", "completions", "chat", "responses", "messages")
_LISTED_ROWS = ("gRPC", "HTTP", "Every command", *(f"Fields of {body}" for body in _BODIES))


def _parameters(function):
    def describe_one(parameter):
        entry = {"name": parameter.name, "kind": parameter.kind.name.lower()}
        if parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
        return entry

    return [describe_one(each) for each in inspect.signature(function).parameters.values()]


def _own_members(kind):
    """Those that are public and that jetllama defines, rather than inherits from a library."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jetllama")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def _shown_names(root):
    """The names in docs/reference.md, and the Engine methods that JetStream calls."""
    names = set(re.findall(r"\w+", (root / "docs/reference.md").read_text()))
    return names | {*dir(import_jetstream("engine.engine_api").Engine), *_LATER_ENGINE_METHODS}


def _python(root):
    names = {name: getattr(jetllama, name) for name in jetllama.__all__}
    for module, name in _ELSEWHERE.items():
        names[f"{module}:{name}"] = getattr(import_module(module), name)
    shown = _shown_names(root)
    calls, attributes, errors = {}, {}, {}
    for name, value in names.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            errors[name] = [base.__name__ for base in value.__mro__]
            continue
        if name.rpartition(":")[2] not in _NOT_CONSTRUCTED:
            calls[name] = _parameters(value)
        if not inspect.isclass(value):
            continue
        attributes[name] = [each for each in _own_members(value) if each in shown]
        for member in attributes[name]:
            if inspect.isroutine(getattr(value, member)):
                calls[f"{name}.{member}"] = _parameters(getattr(value, member))
    return {"calls": calls, "attributes": attributes, "errors": errors}


def _flags(command):
    groups = import_module(f"jetllama.cli.{command}").GROUPS
    return {each.name: each.default for group in groups for each in dataclasses.fields(group)}


def _listed(root):
    """From the manual, which tests/test_public_names.py holds to the code."""
    reference = (root / "docs/reference.md").read_text()
    rows = dict(re.findall(r"^\| (.+?) \| (.+) \|$", reference, re.MULTILINE))
    metrics = (root / "docs/monitoring.md").read_text().split("| Metric |")[1].split("\n\n")[0]
    return {
        **{label: re.findall(r"`([^`]+)`", rows[label]) for label in _LISTED_ROWS},
        "Metrics": re.findall(r"`(\w+)`", metrics),
        "Environment": sorted(set(re.findall(r"JETLLAMA_\w+", reference))),
        "Scripts": [script for script in _SCRIPTS if (root / script).is_file()],
    }


def describe(root):
    flags = {command: _flags(command) for command in COMMANDS}
    return {**_python(root), "flags": flags, "listed": _listed(root)}
