"""Most tests on toy sizes spend their time compiling, so they go without its optimizations.

Those marked `optimized` compile as users do; docs/testing.md says which they are.
"""

import threading
from functools import cache
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from jax._src import compiler
from jax._src.interpreters import mlir

from jetllama.engine import layout
from jetllama.quantization.rounding import quantize
from jetllama.quantization.schemes import INT4_BLOCKWISE

needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs jax[tpu]")
_PASSES_FOR_SPEED = (
    "constant_folding",
    "cpu-parallel-task-assigner",
    "simplify-conditional",
    "simplify-while-loops",
    "while-loop-constant-sinking",
    "while-loop-invariant-code-motion",
)
_WANTED = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_disable_hlo_passes": ",".join(_PASSES_FOR_SPEED),
    "xla_llvm_disable_expensive_passes": True,
    "xla_llvm_enable_alias_scope_metadata": False,
    "xla_llvm_enable_noalias_metadata": False,
}
_make_ir_context = mlir.make_ir_context
_thread = threading.local()


def _threads_ir_context():
    """JAX makes a context for each program, which takes as long as lowering a small one.

    Threads cannot share one, because loading a dialect into it is not thread safe.
    """
    if not hasattr(_thread, "ir_context"):
        _thread.ir_context = _make_ir_context()
    return _thread.ir_context


@cache
def quick_options():
    """Those that this version of XLA has."""
    known = {}
    for name, value in _WANTED.items():
        try:
            jax.jit(abs).lower(1).compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


@cache
def _compile_the_int4_search():
    """In both its sizes. It runs for far longer than it compiles, so it gains from optimizing."""
    for rows in (1, 128):
        quantize(np.ones((rows, 1024)), INT4_BLOCKWISE)


def compile_quickly(monkeypatch):
    """Every program but the int4 search, and all those of the processes that are started."""
    _compile_the_int4_search()
    usual, quick = compiler.get_compile_options, quick_options()

    def options(*arguments, env_options_overrides=None, **more):
        return usual(
            *arguments, env_options_overrides=quick | (env_options_overrides or {}), **more
        )

    monkeypatch.setattr(compiler, "get_compile_options", options)
    monkeypatch.setattr(mlir, "make_ir_context", _threads_ir_context)
    flags = " ".join(f"--{name}={value}".lower() for name, value in quick.items())
    monkeypatch.setenv("XLA_FLAGS", flags)


def use_one_size_of_step(monkeypatch):
    """In this process every step is padded to the largest, so there is one of each program."""
    monkeypatch.setattr(layout, "buckets", lambda smallest, largest: [largest])
