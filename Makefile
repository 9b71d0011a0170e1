PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Compiling every installed module takes minutes, so only those that get imported are compiled.
INSTALL := PYTHONWARNINGS='ignore:Editable installation' $(PIP) --no-compile
PRECOMPILE := $(BIN)/python -c 'import jetllama.cli.chat, jetllama.cli.serve, jetllama.server.serve, jetllama.server.process.frontend'
unexport PYTHONDONTWRITEBYTECODE
# A file's tests share servers, so each file stays with one worker. The oracles get one thread each,
# because OpenMP threads spin while another worker has their core. There is a third worker for two
# cores, since many tests wait for a server.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder
# Files with only slow tests need not be imported for the fast ones.
SLOW_FILES = $(shell grep -rl --include='test_*.py' '^pytestmark = .*mark.slow' tests)
# libtpu is built for x86-64 Linux alone, and not every package index offers it.
NO_LIBTPU := warning: libtpu could not be installed, so the tests that compile for TPU will be skipped
# These are the `gpu-compiler` extra, which is for Linux alone.
CUDA_COMPILER := jax-cuda13-plugin nvidia-cuda-nvcc
NO_CUDA := warning: the CUDA compiler could not be installed, so the tests that compile for GPU will be skipped
# The interpreter of the GPU's kernels needs a JAX that needs Python 3.12, so it has its own environment.
GPU_PYTHON ?= python3.12
GPU_VENV ?= .venv-gpu
GPU_INSTALL := $(GPU_VENV)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt
GPU_TESTS := tests/kernels/gpu tests/benchmarks/test_gpu_traffic.py tests/engine/self_test/test_broken_kernels.py -k 'not [tpu]'
# That environment compiles every model for H100, so the main one need only show that its own JAX can too.
LEFT_TO_GPU_TESTS := (test_decode_and_prefill_compile_clean and not llama-3-8b-1-flags0) \
	or test_plan_compiles_a_whole_model or test_the_int8_step_on_the_gpus_kernels
HAS_GPU_PYTHON = $(shell $(GPU_PYTHON) -V 2>/dev/null)
# Tunix needs an older `safetensors` than `transformers` does, so it has its own environment too.
TUNIX_VENV ?= .venv-tunix
INPUTS := pyproject.toml setup.py constraints.txt $(wildcard jetllama/kernels/cpu/native/*)

# The coding agents that the tests run against a server.
AGENTS := @openai/codex@0.177.4 opencode-ai@1.19.5

.PHONY: demo setup agents lint test test-fast test-gpu test-tunix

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
	$(PYTEST) $(if $(HAS_GPU_PYTHON),-k 'not ($(LEFT_TO_GPU_TESTS))')
	$(MAKE) --jobs=2 --output-sync test-tunix $(if $(HAS_GPU_PYTHON),test-gpu)
	$(if $(HAS_GPU_PYTHON),,@echo "warning: there is no $(GPU_PYTHON): the GPU's kernels were not run" >&2)

test-gpu: $(GPU_VENV)/.test
	$(GPU_VENV)/bin/python -m pytest --numprocesses=2 --dist=worksteal $(GPU_TESTS)

test-tunix: setup $(TUNIX_VENV)/.test
	$(TUNIX_VENV)/bin/python -m pytest tests/tunix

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
	$(INSTALL) $(CUDA_COMPILER) || echo "$(NO_CUDA)" >&2
	$(PRECOMPILE)
	touch $@ $(VENV)/.base

# Its tests need no CPU kernels, so it is given no compiler to build them with.
$(GPU_VENV)/.test: $(INPUTS)
	$(GPU_PYTHON) -m venv $(GPU_VENV)
	CXX=false $(GPU_INSTALL) --editable . pytest pytest-xdist hypothesis
	$(GPU_INSTALL) $(CUDA_COMPILER) || echo "$(NO_CUDA)" >&2
	touch $@

# It uses the CPU kernels that the main environment builds.
$(TUNIX_VENV)/.test: $(INPUTS)
	$(PYTHON) -m venv $(TUNIX_VENV)
	CXX=false $(TUNIX_VENV)/bin/python -m pip install --quiet --no-compile --editable '.[tunix]' pytest hypothesis
	touch $@
