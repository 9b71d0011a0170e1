"""Where the GPU's kernels run in tests: on a Hopper card if there is one, or else in the interpreter."""

import jax
import pytest


def has_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2 or later: see `make test-gpu`"
)


def interpreter_params():
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
