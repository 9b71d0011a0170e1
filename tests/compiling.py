"""Most tests on toy sizes spend their time in LLVM, so they compile without its optimizations.

Tests on real weights, of the model's logits, of sampling and of memory compile as users do.
"""

import os
from functools import cache

import jax
from jax._src import compiler

_WANTED = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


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


def quick_environment():
    flags = " ".join(f"--{name}={value}".lower() for name, value in quick_options().items())
    return {**os.environ, "XLA_FLAGS": flags}


def compile_quickly(monkeypatch):
    """Every program, here and in the processes that are started."""
    usual, quick = compiler.get_compile_options, quick_options()

    def options(*arguments, env_options_overrides=None, **more):
        return usual(
            *arguments, env_options_overrides=quick | (env_options_overrides or {}), **more
        )

    monkeypatch.setattr(compiler, "get_compile_options", options)
    monkeypatch.setenv("XLA_FLAGS", quick_environment()["XLA_FLAGS"])
