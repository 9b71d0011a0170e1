"""Finds the build of the native kernels that this CPU can run, and registers it with XLA."""

import ctypes
import functools
import logging
import os
from importlib.util import find_spec

import jax

from jetllama.errors import ConfigError, first_line, flag
from jetllama.kernels.cpu import limits

logger = logging.getLogger(__name__)
_HANDLERS = [
    f"jetllama_{name}"
    for name in (
        "matmul",
        "grouped_matmul",
        "low_rank",
        "attend",
        "delta_rule",
        "rms_norm",
        "layer_norm",
        "row_sums",
        "swiglu",
        "sample",
        "zeros",
    )
]


def _open(name: str) -> ctypes.CDLL:
    spec = find_spec(f"jetllama.kernels.cpu._{name}")
    if spec is None:
        raise OSError("they were not built; install a C++ compiler and reinstall jetllama")
    return ctypes.CDLL(spec.origin)


def _register(library: ctypes.CDLL) -> None:
    try:
        for name in _HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except AttributeError as error:
        raise OSError("they were built from older sources; reinstall jetllama") from error
    except jax.errors.JaxRuntimeError as error:  # XLA drops old versions of its FFI in time.
        raise OSError(f"this JAX refuses them ({first_line(error)}); upgrade jetllama") from error


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU supports, fastest first."""
    detect = _open("detect").jetllama_instruction_sets
    detect.restype = ctypes.c_char_p
    return str(detect(), "ascii").split()


@functools.cache
def load() -> str | None:
    """Returns the instruction set in use, or warns and returns None."""
    try:
        available = instruction_sets()
        if not available:
            raise OSError("this CPU has neither AVX2 nor NEON dot product")
        name = os.environ.get("JETLLAMA_CPU_ISA") or available[0]
        if name not in available:
            raise ConfigError(f"JETLLAMA_CPU_ISA is {name!r}; use one of {', '.join(available)}")
        library = _open(name)
        _register(library)
    except OSError as error:
        logger.warning(
            "The native CPU kernels are unavailable: %s. The portable backend will run instead, "
            "and decodes bfloat16 and quantized weights 20 or more times slower; "
            f"{flag('dtype', 'float32')} without quantization avoids most of that.",
            first_line(error),
        )
        return None
    threads = limits.thread_count()
    library.jetllama_set_threads(threads)
    logger.info("CPU kernels: %s, %d threads", name, threads)
    return name
