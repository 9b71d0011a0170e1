"""Describes the public surface of whichever jetllama is imported, as JSON.

A release is frozen by saving `describe(root)` of its commit as `release_X_Y.json`, once.
"""

import dataclasses
import inspect
import re
from importlib import import_module

import jetllama
from jetllama.cli.main import COMMANDS

_ELSEWHERE = {
    "jetllama.engine.jetstream_engine": "JetStreamEngine",
    "jetllama.server.ray_serve": "build",
}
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


def _python():
    names = {name: getattr(jetllama, name) for name in jetllama.__all__}
    for module, name in _ELSEWHERE.items():
        names[f"{module}:{name}"] = getattr(import_module(module), name)
    calls, attributes, tuples, errors = {}, {}, {}, {}
    for name, value in names.items():
        if inspect.isclass(value) and issubclass(value, Exception):
            errors[name] = [base.__name__ for base in value.__mro__]
            continue
        if not name.endswith("JetStreamEngine"):  # It is made by `create`.
            calls[name] = _parameters(value)
        if not inspect.isclass(value):
            continue
        attributes[name] = _own_members(value)
        for member in attributes[name]:
            if inspect.isroutine(getattr(value, member)):
                calls[f"{name}.{member}"] = _parameters(getattr(value, member))
        if issubclass(value, tuple):
            tuples[name] = list(value._fields)
    return {"calls": calls, "attributes": attributes, "tuples": tuples, "errors": errors}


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
    return {**_python(), "flags": flags, "listed": _listed(root)}
