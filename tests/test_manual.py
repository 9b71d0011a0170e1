"""The manual's Python examples run as they are written, and its links and flags lead somewhere."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from importlib import import_module

import pytest

from jetllama.api.vllm import table as vllm_table
from jetllama.cli import jetstream_pytorch
from jetllama.cli.flags import CommonFlags
from jetllama.cli.main import COMMANDS
from tests import checkpoints as ck
from tests import lora_files
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# One process runs them all, each with its own names. It prints what each example printed.
RUNNER = """
import contextlib, io, json, sys, jax
printed = {}
for name, source in json.load(sys.stdin).items():
    names = {}
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(source, name, "exec"), names)
        if "create_engine" in names:
            print(names["create_engine"](jax.devices()).max_concurrent_decodes)
    printed[name] = output.getvalue()
json.dump(printed, sys.stdout)
"""
# What each example must print. Patterns leave room for another processor's rounding.
EXPECTED = {
    "README.md 1": r" Paris\.\n\nParis is the capital\n",
    "adapters.md 1": r"[\s\S]+\n Paris\b[\s\S]+",
    "embeddings.md 1": r"\(2, 384\)\nBerlin has 3.5 million inhabitants.\n",
    "images.md 1": r"(?i).*\bred\b.*\n",
    "jetstream.md 1": r"2\n",
    "python.md 1": r" Paris\b[\s\S]* (stop|length)\n[\s\S]+ (stop|length)\nHello[^\n]*(help|assist)[\s\S]*",
    "python.md 2": r"Hello[^\n]*(help|assist)[\s\S]*",
    "rollouts.md 1": r"1 4\n",
    "tools.md 1": r"[^\n]*Paris[^\n]*17[^\n]*\n",
    "tools.md 2": r'get_weather\{"city": "Paris"\}',
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_the_python_examples_run(smol, tmp_path):
    examples = {
        f"{page.name} {number}": source
        for page in PAGES
        for number, source in enumerate(blocks(page, "python"), 1)
    }
    for model in set(re.findall(r'"([\w-]+/[\w.-]+)"', "".join(examples.values()))):
        ck.download(model)
    lora_files.write(smol, tmp_path / "sql-adapter", "qv", spread=0.01)
    done = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(examples),
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert printed.keys() == EXPECTED.keys()
    for name, pattern in EXPECTED.items():
        assert re.fullmatch(pattern, printed[name]), (name, printed[name])


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.is_file() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@each_page
def test_commands_use_flags_that_they_have(page):
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    for command, rest in re.findall(r"\bjetllama (\w+)(.*)", script):
        assert command in COMMANDS
        groups = (*import_module(f"jetllama.cli.{command}").GROUPS, jetstream_pytorch.Flags)
        known = {
            field.name for group in (*groups, CommonFlags) for field in dataclasses.fields(group)
        }
        if command == "serve":
            known |= vllm_table.BY_NAME.keys()
        assert {flag.replace("-", "_") for flag in re.findall(r" --([\w-]+)", rest)} <= known
