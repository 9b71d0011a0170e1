"""Chooses the backend, once, from the kind of device."""

from typing import Any

from jetllama.kernels.backend import Backend
from jetllama.kernels.cpu import library
from jetllama.kernels.cpu.backend import CpuBackend
from jetllama.kernels.portable.backend import PortableBackend

_HOPPER = "9.0"  # Its compute capability. Other GPUs, newer ones too, lack its `wgmma`.


def backend_for(device: Any, dtype: Any, portable: bool = False) -> Backend:
    if not portable and getattr(device, "compute_capability", None) == _HOPPER:
        from jetllama.kernels.gpu.backend import GpuBackend  # Pallas is slow to import.

        return GpuBackend(dtype)
    return select_backend(device.platform, dtype, portable)


def select_backend(platform: str, dtype: Any, portable: bool = False) -> Backend:
    """The backend that every device of a platform can run."""
    if portable:
        return PortableBackend(dtype)
    if platform == "tpu":
        from jetllama.kernels.tpu.backend import TpuBackend  # Pallas is slow to import.

        return TpuBackend(dtype)
    if platform == "cpu" and library.load():
        return CpuBackend(dtype)
    return PortableBackend(dtype)
