"""Keeps compiled programs on disk between starts, in JAX's persistent cache."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, path  # JAX has no public way to drop an entry.

from jetllama.errors import first_line
from jetllama.files import cache_folder

logger = logging.getLogger(__name__)
_FOLDER_SETTING = "jax_compilation_cache_dir"


class _Setting:
    """JAX has one cache folder for the whole process, which each engine sets as it starts."""

    def __init__(self) -> None:
        self._users: str | None = None
        self._ours: str | None = None

    def users_own(self) -> str | None:
        """The folder that JAX was given by anyone but an earlier engine."""
        current: str | None = jax.config.values[_FOLDER_SETTING]
        if current != self._ours:
            self._users = current
        return self._users

    def set(self, folder: str | None) -> None:
        self._ours = folder
        jax.config.update(_FOLDER_SETTING, folder)
        compilation_cache.reset_cache()  # Or JAX would keep to what it found at its first compile.


_setting = _Setting()
_thread = threading.local()
_read_entry = compilation_cache.get_executable_and_time


def _read_or_drop_entry(key: str, *arguments: Any) -> Any:
    """JAX never writes over an entry, so one that was cut short would be a miss for ever."""
    if getattr(_thread, "afresh", False):
        return None, None
    try:
        executable, seconds = _read_entry(key, *arguments)
        _thread.was_found = executable is not None
        return executable, seconds
    except Exception as error:  # From the decompressor, or from XLA.
        logger.warning("Replacing a damaged entry of the compile cache (%s)", first_line(error))
        path.Path(jax.config.values[_FOLDER_SETTING], f"{key}-cache").unlink(missing_ok=True)
        return None, None


def compile_program(lowered: jax.stages.Lowered, afresh: bool) -> tuple[Any, bool]:
    """The program, and whether it was found in the cache. With `afresh` it is not looked for."""
    _thread.afresh = afresh
    _thread.was_found = False
    try:
        return lowered.compile(), _thread.was_found
    finally:
        _thread.afresh = False


def _created(folder: str) -> str | None:
    if "://" in folder:
        return folder
    folder = os.path.expanduser(folder)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("No compile cache: cannot create %s (%s)", folder, error.strerror)
        return None
    return folder


def use_compile_cache(folder: str | None) -> None:
    """An empty `folder` is no cache. With None, a cache that JAX has been given stays."""
    users_own = _setting.users_own()
    if folder is None:
        folder = users_own or str(cache_folder() / "xla")
    _setting.set(_created(folder) if folder else None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.get_executable_and_time = _read_or_drop_entry  # type: ignore[assignment]
