"""Reads PyTorch's files without running the code that a pickle can carry."""

import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes

from jetllama.errors import ConfigError, first_line
from jetllama.util.arrays import HostArray


def load_tensors(path: Path) -> dict[str, Any]:
    """Loads a file's tensors, memory-mapped unless it predates PyTorch's zip format."""
    try:
        import torch
    except ImportError as error:
        raise ConfigError(
            f"reading {path.name} needs PyTorch: pip install 'jetllama[meta]'"
        ) from error
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: value for name, value in content.items() if torch.is_tensor(value)}
    except Exception as error:  # Damage surfaces as nearly any type.
        unsafe = "weights_only" in str(error).lower()
        cause = "it is damaged, or holds more than tensors" if unsafe else first_line(error)
        raise ConfigError(f"cannot load {path}: {cause}; download it again") from error


def to_numpy(tensor: Any) -> HostArray:
    import torch

    # NumPy lacks these types, so they are passed as integers with the same bits.
    bit_casts = {
        torch.bfloat16: (torch.int16, ml_dtypes.bfloat16),
        torch.float8_e4m3fn: (torch.int8, ml_dtypes.float8_e4m3fn),
    }
    bits, dtype = bit_casts.get(tensor.dtype, (tensor.dtype, None))
    array: HostArray = tensor.detach().view(bits).numpy()
    return array.view(dtype) if dtype else array
