"""Chooses the backend, once, from the kind of device."""

from typing import Any

from jetllama.kernels.backend import Backend
from jetllama.kernels.cpu import library
from jetllama.kernels.cpu.backend import CpuBackend
from jetllama.kernels.portable.backend import PortableBackend


def select_backend(platform: str, dtype: Any, portable: bool = False) -> Backend:
    if portable:
        return PortableBackend(dtype)
    if platform == "tpu":
        from jetllama.kernels.tpu.backend import TpuBackend  # Pallas is slow to import.

        return TpuBackend(dtype)
    if platform == "cpu" and library.load():
        return CpuBackend(dtype)
    return PortableBackend(dtype)
