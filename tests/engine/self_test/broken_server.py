"""A server on an accelerator's kernels in their interpreter, two of which are broken.

    python -m tests.engine.self_test.broken_server tpu|gpu FLAGS...

The quantized matmul raises, and the cache write stores what it is given negated.
"""

import sys
from importlib import import_module

from jetllama.cli.main import main
from jetllama.engine import layout


def interpreted_backend(name, dtype):
    if name == "tpu":
        from jax.experimental.pallas import tpu as pltpu

        from jetllama.kernels.tpu.backend import TpuBackend

        return TpuBackend(dtype, pltpu.InterpretParams())
    from jetllama.kernels.gpu.backend import GpuBackend
    from tests.kernels.gpu.interpreter import interpreter_params

    return GpuBackend(dtype, interpreter_params())


def refuse(*_, **__):
    raise RuntimeError("Mosaic failed to compile\nat great length")


def break_kernels(name):
    matmul = import_module(
        f"jetllama.kernels.{name}.{'blockwise_matmul' if name == 'tpu' else 'matmul'}"
    )
    matmul.matmul = refuse
    cache_write = import_module(f"jetllama.kernels.{name}.cache_write")
    write = cache_write.write
    cache_write.write = lambda new, *rest, **options: write(-new, *rest, **options)


if __name__ == "__main__":
    _, name, *flags = sys.argv
    break_kernels(name)
    layout.backend_for = lambda _, dtype, portable: interpreted_backend(name, dtype)
    main(["serve", *flags])
