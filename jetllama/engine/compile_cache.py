"""Keeps compiled programs on disk between starts, in JAX's persistent cache."""

import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, path  # JAX has no public way to drop an entry.

from jetllama.engine import cache_upkeep
from jetllama.errors import first_line
from jetllama.util.files import cache_folder

logger = logging.getLogger(__name__)
_FOLDER_SETTING = "jax_compilation_cache_dir"
_ENTRY_SUFFIX = "-cache"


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
_write_entry = compilation_cache.put_executable_and_time


def _entry(key: str) -> Any:
    return path.Path(jax.config.values[_FOLDER_SETTING], key + _ENTRY_SUFFIX)


def _read_or_drop_entry(key: str, *arguments: Any) -> Any:
    """JAX never writes over an entry, so one that was cut short would be a miss for ever."""
    if getattr(_thread, "afresh", False):
        return None, None
    try:
        executable, seconds = _read_entry(key, *arguments)
        _thread.was_found = executable is not None
        if _thread.was_found:
            cache_upkeep.mark_used(_entry(key))
        return executable, seconds
    except Exception as error:  # From the decompressor, or from XLA.
        logger.warning("Replacing a damaged entry of the compile cache (%s)", first_line(error))
        _entry(key).unlink(missing_ok=True)
        return None, None


def _write_or_drop_entry(key: str, *arguments: Any) -> None:
    """On a full disk, JAX would leave the part that fitted."""
    try:
        _write_entry(key, *arguments)
    except OSError as error:
        logger.debug("A program was not kept: %s", first_line(error))
        with suppress(OSError):
            _entry(key).unlink()


def compile_program(lowered: jax.stages.Lowered, afresh: bool) -> tuple[Any, bool]:
    """The program, and whether it was found in the cache. With `afresh` it is not looked for."""
    _thread.afresh = afresh
    _thread.was_found = False
    try:
        return lowered.compile(), _thread.was_found
    finally:
        _thread.afresh = False


def _made_ready(location: str, is_shared: bool) -> str | None:
    """In a folder that `is_shared` with the user's own JAX programs, JAX's entries are left alone."""
    if "://" in location:
        return location
    folder = Path(location).expanduser()
    if not cache_upkeep.prepare(folder):
        return None
    of_jax = [] if is_shared else folder.glob(f"jit_*{_ENTRY_SUFFIX}")
    cache_upkeep.prune([*cache_upkeep.programs_in(folder), *of_jax])
    return str(folder)


def use_compile_cache(folder: str | None) -> None:
    """An empty `folder` is no cache. With None, a cache that JAX has been given stays."""
    users_own = _setting.users_own()
    if folder is None:
        folder = users_own or str(cache_folder() / "xla")
    _setting.set(_made_ready(folder, is_shared=folder == users_own) if folder else None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.get_executable_and_time = _read_or_drop_entry  # type: ignore[assignment]
    compilation_cache.put_executable_and_time = _write_or_drop_entry  # type: ignore[assignment]
