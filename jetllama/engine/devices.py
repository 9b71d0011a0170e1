"""Starts JAX: which devices there are, how much memory they have, and the compile cache."""

import glob
import logging
import os
from pathlib import Path
from typing import Any

import jax

from jetllama.files import cache_folder
from jetllama.kernels.cpu import limits

logger = logging.getLogger(__name__)


def tpu_attached() -> bool:
    return bool(glob.glob("/dev/accel[0-9]*") or glob.glob("/dev/vfio/[0-9]*"))


def keep_libtpu_local() -> None:
    """With no TPU attached, libtpu would ask a cloud metadata server about one, and wait."""
    if not tpu_attached():
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-8")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("TPU_LOG_DIR", "disabled")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # Its lock guards the chips.


def find_devices() -> list[Any]:
    keep_libtpu_local()
    return list(jax.devices())


def memory_per_device(devices: list[Any]) -> int:
    """Total, not free: the pool's size is a compiled shape, so it must not vary between starts."""
    here = [d for d in devices if d.process_index == jax.process_index()] or jax.local_devices()
    if devices[0].platform == "cpu":
        return limits.memory_bytes() // len(here)
    return int(here[0].memory_stats()["bytes_limit"])


def use_compile_cache(folder: str | None) -> None:
    """A cache that JAX has already been given stays, unless `folder` is set."""
    if folder == "":
        jax.config.update("jax_enable_compilation_cache", False)
        return
    folder = folder or jax.config.values["jax_compilation_cache_dir"] or str(cache_folder() / "xla")
    if "://" not in folder:
        folder = os.path.expanduser(folder)
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            logger.warning("No compile cache: cannot create %s (%s)", folder, error.strerror)
            return
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
