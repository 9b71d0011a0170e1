"""Where the GPU's kernels run in tests: on a Hopper card if there is one, or else in the interpreter."""

import jax
import pytest

_INTERPRETER_WORKS = jax.__version_info__ >= (0, 11, 2)
_REASON = "needs JAX 0.11.2 or later: see `make test-gpu`"


def has_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


needs_interpreter = pytest.mark.skipif(not _INTERPRETER_WORKS, reason=_REASON)
needs_kernels = pytest.mark.usefixtures("interpret")


def interpreter_params():
    """Fresh memory is NaN, and a race or a stray index raises."""
    if not _INTERPRETER_WORKS:
        pytest.skip(_REASON)
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.InterpretGPUParams(detect_races=True, on_race="raise", uninitialized_memory="nan")
