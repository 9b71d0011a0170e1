import numpy as np
import pytest

from jetllama.analysis import check
from jetllama.kernels.backend import Backend
from tests.processes import jetllama

pytestmark = pytest.mark.slow


def test_this_machines_kernels_pass():
    done = jetllama("check")
    assert done.returncode == 0 and "20 of 20" in done.stdout, done.stdout + done.stderr


def test_a_wrong_kernel_fails(monkeypatch):
    class Wrong(Backend):
        def matmul(self, x, weight):
            return super().matmul(x, weight) * 1.05

    monkeypatch.setattr(check, "_cases", lambda: [("matmul", check._matmul(8, None))])
    assert not check.check(Wrong(np.dtype("bfloat16")))[1][0].passed
