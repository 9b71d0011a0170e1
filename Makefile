PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Compiling every installed module takes minutes, so only those that get imported are compiled.
INSTALL := PYTHONWARNINGS='ignore:Editable installation' $(PIP) --no-compile
PRECOMPILE := $(BIN)/python -c 'import jetllama.cli.chat, jetllama.cli.serve, jetllama.server.serve, jetllama.server.process.frontend'
unexport PYTHONDONTWRITEBYTECODE
# A file's tests share servers, so each file stays with one worker. The oracles get one thread each,
# because OpenMP threads spin while another worker has their core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# Files with only slow tests need not be imported for the fast ones.
SLOW_FILES = $(shell grep -rl --include='test_*.py' '^pytestmark = .*mark.slow' tests)
# libtpu is built for x86-64 Linux alone, and not every package index offers it.
NO_LIBTPU := warning: libtpu could not be installed, so the tests that compile for TPU will be skipped
INPUTS := pyproject.toml setup.py constraints.txt $(wildcard jetllama/kernels/cpu/native/*)

# The coding agents that the tests run against a server.
AGENTS := @openai/codex@0.177.4 opencode-ai@1.19.5

.PHONY: demo setup agents lint test test-fast

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

setup: $(VENV)/.test

agents: setup
	npm install --prefix $(VENV)/agents --no-audit --no-fund --loglevel=error $(AGENTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-fast: setup
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow" $(addprefix --ignore=,$(SLOW_FILES))

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	touch $@

$(VENV)/.base: $(INPUTS) | $(VENV)/.pip
	$(INSTALL) --editable .
	$(PRECOMPILE)
	touch $@

$(VENV)/.test: $(INPUTS) | $(VENV)/.pip
	$(INSTALL) --editable '.[test]'
	$(INSTALL) 'jax[tpu]' || echo "$(NO_LIBTPU)" >&2
	$(PRECOMPILE)
	touch $@ $(VENV)/.base
