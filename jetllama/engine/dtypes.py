"""Resolves `--dtype=auto` to a type that keeps the precision of the checkpoint's own."""

import numpy as np

from jetllama.api.config import AUTO, EngineConfig
from jetllama.errors import ConfigError, flag
from jetllama.kernels.select import select_backend
from jetllama.models.config import Family


def choose_dtype(
    config: EngineConfig, family: Family, platform: str, stored: str, quantized: bool
) -> str:
    """The dtype to run in. `stored` is the dtype of the checkpoint's unquantized weights."""
    has_float16 = platform != "tpu"
    if config.dtype == "float16" and not has_float16:
        raise ConfigError(f"a TPU has no float16; drop {flag('dtype')}, or use bfloat16 or float32")
    if config.dtype != AUTO:
        return config.dtype
    backend = select_backend(platform, np.dtype("float16"), config.portable_kernels)
    overflows = family.overflows_float16 and backend.activation_dtype == np.float16
    float16_works = has_float16 and not overflows
    if stored == "float32" and not quantized:
        return "float32"
    if float16_works and (
        stored == "float16" or (quantized and family.loses_precision_in_bfloat16)
    ):
        return "float16"
    return "float32" if family.loses_precision_in_bfloat16 else "bfloat16"
