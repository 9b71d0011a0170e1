"""The TPU notebook's cells run as they are written, on CPU, with only its settings changed."""

import ast
import json
import os
import re
import sys

import pytest

from jetllama.cli import bench, serve
from jetllama.cli.arguments import parse_arguments
from tests.processes import ROOT, SMALL

NOTEBOOK = json.loads((ROOT / "examples/tpu_quickstart.ipynb").read_text())
CODE_CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
SOURCES = {cell["id"]: "".join(cell["source"]) for cell in CODE_CELLS}
# pip reads the project and says what it would install, but fetches and changes nothing.
DRY_RUN = ["--dry-run", "--no-deps", "--no-index", "--no-build-isolation"]


class Session:
    """Runs cells in one namespace, as a notebook's kernel does."""

    def __init__(self, capsys):
        self.names, self._capsys = {}, capsys
        self.run("settings")

    def run(self, cell):
        """Returns what the cell prints. Like Colab, it shows nothing that a child process writes."""
        exec(compile(SOURCES[cell], cell, "exec"), self.names)
        return self._capsys.readouterr().out

    def change_settings(self, **settings):
        assert settings.keys() <= self.names.keys()
        self.names.update(settings)


@pytest.fixture
def session(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    session = Session(capsys)
    yield session
    if server := session.names.get("server"):
        server.kill()
        server.wait()


def test_no_output_is_stored():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CODE_CELLS)


def test_the_notebook_imports_nothing_that_could_take_the_tpu():
    nodes = list(ast.walk(ast.parse("\n".join(SOURCES.values()))))
    modules = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def test_the_commands_take_the_flags_in_the_settings(session):
    assert parse_arguments(serve.GROUPS, session.names["SERVE_FLAGS"], takes_model=True)
    assert parse_arguments(bench.GROUPS, session.names["BENCH_FLAGS"], takes_model=False)


def test_a_wrong_source_is_not_given_to_pip(session):
    session.change_settings(PIP_FLAGS=DRY_RUN)
    session.run("helpers")
    with pytest.raises(FileNotFoundError, match="Set SOURCE"):
        session.run("install")


@pytest.mark.slow
def test_a_server_that_cannot_start_says_why(session, capsys):
    session.change_settings(SERVE_FLAGS=["--batch_size=0"])
    session.run("helpers")
    with pytest.raises(RuntimeError, match="ended with status 2"):
        session.run("serve")
    assert re.search(r"error: .*--batch_size", capsys.readouterr().out)


@pytest.mark.slow
def test_every_cell_runs(smol, session):
    session.change_settings(
        SOURCE=str(ROOT),
        PIP_FLAGS=DRY_RUN,
        MODEL=str(smol),
        SERVE_FLAGS=[*SMALL, "--tensor_parallel=1", "--batch_size=1"],
        BENCH_FLAGS=[
            "--num_prompts=3",
            "--input_length=8",
            "--output_length=4",
            "--length_spread=0",
        ],
    )
    expected = {
        "helpers": r"\A\Z",
        "install": r"Would install jetllama-\d",
        "check": r": ([1-9]\d*) of \1 agree with NumPy",
        "serve": r"Serving [\s\S]*The server is ready at http://127\.0\.0\.1:\d+\.\n\Z",
        "chat": r"\bParis\b",
        "bench": r"3 successful .* 0 failed\n.*\nTokens: +\d+ input, 12 output",
        "stop": r"\AThe server stopped with status 0\.\n\Z",
    }
    assert list(SOURCES) == ["settings", *expected]
    for cell, pattern in expected.items():
        printed = session.run(cell)
        assert re.search(pattern, printed), (cell, printed)
