import pytest

from tests.kernels.gpu.interpreter import has_hopper, interpreter_params


@pytest.fixture
def interpret():
    """The kernels' `interpret` argument."""
    if has_hopper():
        yield None
        return
    yield interpreter_params()
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    gpu_callbacks.reset_gpu_interpret_mode_state()
