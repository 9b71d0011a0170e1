PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A file's tests share servers, so each file stays with one worker. The oracles get one thread each,
# because OpenMP threads spin while another worker has their core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile
INPUTS := pyproject.toml setup.py constraints.txt $(wildcard jetllama/kernels/cpu/native/*)

.PHONY: demo setup lint test test-fast

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

setup: $(VENV)/.test

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-fast: setup
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: $(INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.test: $(INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[test]'
	touch $@ $(VENV)/.base
