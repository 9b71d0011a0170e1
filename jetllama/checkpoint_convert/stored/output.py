"""The folder that a conversion writes to.

Everything goes into a new data folder, and the manifest that names that folder is put in place
last, in one step. So whenever writing stops, there is the old checkpoint or the new one, whole.
"""

import atexit
import fcntl
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from jetllama.checkpoint_convert.stored.manifest import MANIFEST
from jetllama.errors import ConfigError

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")


class OutputFolder:
    """A local folder or a bucket. Files for a bucket are staged on disk, a few at a time."""

    def __init__(self, location: str, stack: ExitStack) -> None:
        self.remote = location.startswith("gs://")
        if "://" in location and not self.remote:
            raise ConfigError(f"cannot write to {location}; give a folder or a gs:// path")
        self.data = f"data-{uuid.uuid4().hex[:12]}"
        if self.remote:
            self._files, self._root = fsspec.url_to_fs(location.rstrip("/"))
            self._staging = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return
        self._files = fsspec.filesystem("file")
        self._root = os.path.abspath(os.path.expanduser(location))
        self._staging = Path(self._root, self.data)
        os.makedirs(self._root, exist_ok=True)
        lock = os.open(self._root, os.O_RDONLY)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ConfigError(f"another conversion is writing to {location}") from error

    @property
    def occupied(self) -> bool:
        """Whether the folder has anything but data folders, which an interrupted run may leave."""
        return any(not _DATA_FOLDER.fullmatch(name) for name in self._entries())

    def _entries(self) -> list[str]:
        found = self._files.ls(self._root, detail=False) if self._files.exists(self._root) else []
        return [
            os.path.basename(path.rstrip("/")) for path in found if path.rstrip("/") != self._root
        ]

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a folder to write to. On exit its new files are durably in the data folder."""
        self._staging.mkdir(exist_ok=True)
        before = set(self._staging.rglob("*"))
        with _revocable_path(self._staging) as path:
            yield path
        for path in set(self._staging.rglob("*")) - before:
            if not self.remote:
                _sync(path)
            elif path.is_file():
                self._files.put_file(
                    str(path), f"{self._root}/{self.data}/{path.relative_to(self._staging)}"
                )
        if self.remote:
            shutil.rmtree(self._staging)

    def commit(self, manifest: dict[str, Any]) -> None:
        with self.staged() as folder:
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        self._files.mv(f"{self._root}/{self.data}/{MANIFEST}", f"{self._root}/{MANIFEST}")
        if not self.remote:
            _sync(Path(self._root))

    def remove_stale_data(self) -> None:
        """Removes the data folders that the manifest does not name, and nothing else."""
        current = None
        if MANIFEST in self._entries():
            try:
                current = json.loads(self._files.cat_file(f"{self._root}/{MANIFEST}"))["data"]
            except (ValueError, KeyError, TypeError):
                return  # An unreadable manifest does not say which data folder to keep.
        for name in self._entries():
            if _DATA_FOLDER.fullmatch(name) and name != current:
                with suppress(OSError):  # What is left is harmless, and is tried again next time.
                    self._files.rm(f"{self._root}/{name}", recursive=True)


@contextmanager
def _revocable_path(folder: Path) -> Iterator[Path]:
    """Yields a symlink to the folder, which is pointed at /dev/null if the block fails.

    When a save fails, TensorStore's other writes go on, and Orbax has no way to wait for them. If
    they used the folder's own path, they would put files back while it is being removed.
    """
    scratch = Path(tempfile.mkdtemp(prefix="jetllama-"))
    link = scratch / "data"
    link.symlink_to(folder, target_is_directory=True)
    try:
        yield link
    except BaseException:
        (dead_end := scratch / "revoked").symlink_to(os.devnull)
        dead_end.replace(link)  # If the link were simply gone, a write would make a folder there.
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        raise
    shutil.rmtree(scratch)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
