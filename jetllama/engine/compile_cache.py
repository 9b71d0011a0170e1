"""Keeps compiled programs on disk between starts.

They go in `program_cache.py`, which saves tracing as well as compiling. Where that cannot serve, as
on several hosts or in a bucket, they go in JAX's persistent cache. JAX's settings are changed only
while one of our programs compiles, and are then put back.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jetllama.engine import cache_upkeep, program_cache
from jetllama.engine.layout import Layout
from jetllama.engine.operations import Lowering
from jetllama.util.files import cache_folder, local_path

logger = logging.getLogger(__name__)
CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"
_JAX_FOLDER = "jax_compilation_cache_dir"
_JAX_LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"
_JAX_ENTRY_SUFFIX = "-cache"
_JAX_READ_FAILURE = re.compile(r"Error reading persistent compilation cache entry for '(jit_\w+)'")
_jax_settings_lock = threading.Lock()
_folder: str | None = None  # The folder of the engine that started last.


def use_compile_cache(folder: str | None) -> None:
    """An empty `folder` is no cache. None is the folder that JAX has been given, or else ours."""
    global _folder
    with _jax_settings_lock:
        users_own = jax.config.values[_JAX_FOLDER]
    if folder is None:
        folder = users_own or str(cache_folder() / "xla")
    _folder = _made_ready(folder, is_shared=folder == users_own) if folder else None


def local_folder() -> str | None:
    """A folder on this machine for small records, unless the cache is off."""
    if _folder and "://" in _folder:
        return _made_ready(str(cache_folder() / "xla"), is_shared=True)
    return _folder


def load_or_compile(layout: Layout, lowering: Lowering, size: int) -> Any:
    folder = _folder
    entry = program_cache.entry_for(folder, layout, lowering, size) if folder else None
    if entry is None:
        return _compile_through_jax_cache(lowering(layout, size), folder)
    if program := program_cache.load(entry, layout):
        jax.monitoring.record_event(CACHE_HIT_EVENT)
        return program
    lowered = lowering(layout, size)
    # On CPU, a program that came from JAX's cache would lose its code when it is written out again.
    with _jax_cache(None):
        program = lowered.compile()
    program_cache.store(entry, program)
    return program


def _made_ready(location: str, is_shared: bool) -> str | None:
    """In a folder that `is_shared` with the user's own JAX programs, JAX's entries are left alone."""
    if "://" in location:
        return location
    folder = local_path(location)
    if not cache_upkeep.prepare(folder):
        return None
    of_jax = [] if is_shared else folder.glob(f"jit_*{_JAX_ENTRY_SUFFIX}")
    cache_upkeep.prune([*cache_upkeep.programs_in(folder), *of_jax])
    return str(folder)


@contextmanager
def _jax_cache(folder: str | None) -> Iterator[None]:
    """Points JAX's cache at a folder, or turns it off, for the time being."""

    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # Or JAX would keep to what it found at its first compile.

    with _jax_settings_lock:
        usual = {name: jax.config.values[name] for name in (_JAX_FOLDER, _JAX_LEAST_SECONDS)}
        if folder or usual[_JAX_FOLDER]:
            apply({_JAX_FOLDER: folder, _JAX_LEAST_SECONDS: 0})
            try:
                yield
            finally:
                apply(usual)
            return
    yield  # There is nothing to change, so replicas may compile at the same time.


def _compile_through_jax_cache(lowered: jax.stages.Lowered, folder: str | None) -> Any:
    """JAX never writes over an entry, so one that it cannot read is removed for it."""
    if folder is None or "://" in folder:
        with _jax_cache(folder):
            return lowered.compile()
    with _jax_cache(folder), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = lowered.compile()
    for warning in caught:
        if damaged := _JAX_READ_FAILURE.match(str(warning.message)):
            logger.warning("Removing a damaged entry of the compile cache (%s)", damaged[1])
            # The warning names only the function, so its entries for other shapes go too.
            for entry in Path(folder).glob(f"{damaged[1]}-*{_JAX_ENTRY_SUFFIX}"):
                with suppress(OSError):
                    entry.unlink()
        else:
            logger.warning("%s", warning.message)
    return program
