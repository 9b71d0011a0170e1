"""The folder of the compile cache: who may write there, and how large it may grow."""

import grp
import logging
import os
import pwd
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from jetllama.errors import flag

logger = logging.getLogger(__name__)
PROGRAMS = "programs"  # The subfolder of `program_cache.py`.
UNFINISHED = "tmp"  # How the name of a file starts while it is being written.
_PROGRAM_NAME = re.compile(rf"[0-9a-f]{{40}}|{UNFINISHED}\w{{8,16}}")
MAX_BYTES = 4 << 30
_SPARED_SECONDS = 24 * 3600  # What is in use stays, however large it is.
_WRITING_SECONDS = 3600  # After this long, an unfinished file is taken to be from a crash.


def _is_private_group(group: int) -> bool:
    """Many systems give each user a group of the same name, and let it write by default."""
    try:
        return grp.getgrgid(group).gr_name == pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False


def _others_can_write(folder: Path) -> bool:
    status = folder.stat()
    by_group = status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)
    return bool(status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH or by_group)


def prepare(folder: Path) -> bool:
    """Creates the folder, and says whether it can be used. Whoever can write there can run code here."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        exposed = [
            each
            for each in (folder, folder / PROGRAMS)
            if each.exists() and _others_can_write(each)
        ]
    except OSError as error:
        logger.warning("No compile cache: cannot create %s (%s)", folder, error.strerror)
        return False
    if exposed:
        logger.warning(
            f"No compile cache: other users can write to %s; give {flag('compile_cache_dir')} a "
            "folder of your own",
            exposed[0],
        )
    return not exposed


def programs_in(folder: Path) -> list[Path]:
    """Only files that are named as ours are, since the folder may hold others."""
    return [path for path in folder.glob(f"{PROGRAMS}/*") if _PROGRAM_NAME.fullmatch(path.name)]


def mark_used(entry: Path) -> None:
    with suppress(OSError):  # The folder may be read-only.
        os.utime(entry)


def _last_used(status: os.stat_result) -> float:
    """JAX does not mark its entries when it reads them, so the time of access counts too."""
    return max(status.st_mtime, status.st_atime)


def prune(entries: Iterable[Path]) -> None:
    """Removes what crashes left, and then the least recently used until the rest fit."""
    found = []
    for entry in entries:
        with suppress(OSError):  # Another process may be at the same work.
            found.append((entry.stat(), entry))
    size = sum(status.st_size for status, _ in found)
    for status, entry in sorted(found, key=lambda each: _last_used(each[0])):
        age = time.time() - _last_used(status)
        is_abandoned = entry.name.startswith(UNFINISHED) and age > _WRITING_SECONDS
        if is_abandoned or (size > MAX_BYTES and age > _SPARED_SECONDS):
            with suppress(OSError):
                entry.unlink()
                size -= status.st_size
