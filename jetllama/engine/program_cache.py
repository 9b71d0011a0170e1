"""Keeps whole programs on disk, so that a warm start need not even trace them.

JAX's own cache is keyed on the lowered program, and lowering takes longer than loading the result.
Ours is keyed on all that lowering depends on.
"""

import logging
import pickle
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import cache
from hashlib import blake2b
from os import environ
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

from jetllama.engine.cache_upkeep import PROGRAMS, UNFINISHED, mark_used
from jetllama.engine.layout import Layout
from jetllama.engine.operations import Lowering
from jetllama.errors import first_line
from jetllama.util import installed

logger = logging.getLogger(__name__)
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")


@cache
def _our_code() -> bytes:
    """A digest of the package's files, which are the running code only while they are unchanged."""
    digest = blake2b()
    for path in installed.SOURCE_FILES:
        with suppress(FileNotFoundError):
            digest.update(path.read_bytes())
    loaded_versions = f"{jax.__version__} {jaxlib.version.__version__} {flax.__version__}"
    return digest.digest() + loaded_versions.encode()


def is_ours(*definitions: Any) -> bool:
    """A family or backend from elsewhere can change with no sign of it here."""
    unwrapped = (getattr(each, "func", each) for each in definitions)
    return all(each.__module__.startswith("jetllama.") for each in unwrapped)


def _affects_programs(jax_setting: str) -> bool:
    return "_cache" not in jax_setting and "transfer_guard" not in jax_setting


def entry_named(folder: str, device: jax.Device, described: object) -> Path | None:
    """The file for what is `described`, as this code and compiler make it for such a device.

    None if the package's files have changed since this process imported them.
    """
    compiler = (
        device.device_kind,
        device.client.platform_version,
        np.show_config(mode="dicts")["SIMD Extensions"],  # XLA compiles for this very CPU.
        [environ.get(name) for name in _COMPILER_VARIABLES],
        {name: value for name, value in jax.config.values.items() if _affects_programs(name)},
    )
    key = blake2b(_our_code() + repr((described, compiler)).encode(), digest_size=20).hexdigest()
    return Path(folder, PROGRAMS, key) if installed.is_unchanged() else None


def entry_for(folder: str, layout: Layout, lowering: Lowering, size: int) -> Path | None:
    """The program's file, or None if it cannot be kept here. Several hosts must all trace it."""
    is_foreign = not is_ours(layout.model.family.build, type(layout.backend))
    if "://" in folder or jax.process_count() > 1 or is_foreign:
        return None
    devices = list(layout.mesh.devices.flat)
    program = (lowering.__name__, size, replace(layout, draft_bytes=0, host_pages=0))
    return entry_named(folder, devices[0], (program, [device.id for device in devices]))


def load(entry: Path, layout: Layout) -> Any:
    """The program, or None unless its file is there and whole."""
    try:
        data = entry.read_bytes()
        checksum, pickled = data[: blake2b.MAX_DIGEST_SIZE], data[blake2b.MAX_DIGEST_SIZE :]
        if checksum != blake2b(pickled).digest():
            raise ValueError("its checksum differs")
        mark_used(entry)
        devices = list(layout.mesh.devices.flat)
        program, takes, gives = pickle.loads(pickled)
        return serialize_executable.deserialize_and_load(
            program, takes, gives, backend=devices[0].client, execution_devices=devices
        )
    except FileNotFoundError:
        return None
    except Exception as error:  # From the file, from pickle or from XLA.
        logger.warning("Replacing a damaged entry of the compile cache (%s)", first_line(error))
        return None


def store(entry: Path, program: Any) -> None:
    unfinished = entry.with_name(UNFINISHED + secrets.token_hex(8))
    try:
        pickled = pickle.dumps(serialize_executable.serialize(program))
        entry.parent.mkdir(mode=0o700, exist_ok=True)
        unfinished.write_bytes(blake2b(pickled).digest() + pickled)
        unfinished.replace(entry)
    except Exception as error:  # A full disk, or a program that cannot be written out.
        logger.debug("A program was not kept: %s", first_line(error))
        with suppress(OSError):
            unfinished.unlink()
