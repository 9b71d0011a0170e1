"""What we need to know of a machine to act on its report. It names no user, host or path."""

import os
import platform
from collections.abc import Sequence
from importlib.metadata import distributions
from typing import Any

_PACKAGES = ("jetllama", "jax", "libtpu", "flax", "numpy", "nvidia-")  # Their names start so.
_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "JAX_PLATFORMS", "JETLLAMA_CPU_ISA")


def describe_environment(devices: Sequence[Any]) -> dict[str, Any]:
    device = devices[0]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {
            each.name: each.version for each in distributions() if each.name.startswith(_PACKAGES)
        },
        "device_kind": device.device_kind,
        "devices": len(devices),
        "runtime": device.client.platform_version,
        "compute_capability": getattr(device, "compute_capability", None),
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
