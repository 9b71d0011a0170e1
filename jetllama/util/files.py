"""The files of a checkpoint, wherever they are: a folder, a bucket or the Hugging Face Hub."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

from jetllama.errors import ConfigError, first_line, flag

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LFS_POINTER = b"version https://git-lfs"


def local_path(location: str) -> Path:
    """A path that a user wrote. Unlike `Path.expanduser`, it leaves an unknown `~name` alone."""
    return Path(os.path.expanduser(location))


def cache_folder() -> Path:
    """Where jetllama keeps what it can fetch or compile again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jetllama"


def checked(path: Path) -> Path:
    """Returns `path`. Raises ConfigError if it is unreadable or a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if start == _LFS_POINTER:
        raise ConfigError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return path


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 as Windows tools save it. Line ends become \\n."""
    data = checked(path).read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (at byte {error.start})") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Folder:
    """A local folder. Subclasses fetch each file when it is first asked for."""

    def __init__(self, location: str) -> None:
        self.location = location

    def _fetch(self, name: str) -> Path | None:
        path = Path(self.location, name)
        return path if path.exists() or path.is_symlink() else None

    def find(self, name: str) -> Path | None:
        """A local path to the file, or None if there is no such file."""
        path = self._fetch(name)
        return None if path is None else checked(path)

    def child(self, name: str) -> "Folder":
        """A folder inside this one."""
        return type(self)(f"{self.location}/{name}")

    def require(self, name: str) -> Path:
        """A local path to a file that must exist."""
        path = self.find(name)
        if path is None:
            raise ConfigError(f"{name} is missing from {self.location}; download it again")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(name)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ConfigError(f"{path} must hold a JSON object")
        return content


class HubFolder(Folder):
    """A model on the Hub. All files come from one commit, whatever is pushed while they download.

    Files are fetched singly by `hf_hub_download`. `snapshot_download` would need their names up
    front, and the Hub's listing API, which a mirror may lack.
    """

    def __init__(self, location: str, revision: str | None = None) -> None:
        super().__init__(location)
        self._revision = revision
        self._found: dict[str, Path | None] = {}
        self._commit: str | None = None

    def _fetch(self, name: str) -> Path | None:
        # Start with a file that is likely to exist. It gives the commit, and in an outage the
        # client turns to its cache at once for such a file, where for an absent one it retries.
        for each in ("config.json", name):
            if each in self._found:
                continue
            path = None if each.startswith("..") else self._download(each)
            self._found[each] = path
            if path is not None:  # The client keeps it at snapshots/COMMIT/NAME.
                self._commit = path.parents[each.count("/")].name
        return self._found[name]

    def child(self, name: str) -> Folder:
        raise ConfigError(
            f"{self.location} is a converted checkpoint; download it, and give its folder"
        )

    def _download(self, name: str) -> Path | None:
        """Asks the Hub, unless the cache knows the answer for our commit or the Hub is down."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cache_dir = os.environ.get("HF_HUB_CACHE")  # The client reads it only as it is imported.
        where: dict[str, Any] = {"revision": self._commit or self._revision, "cache_dir": cache_dir}
        cached = None  # May become a path, or the client's sentinel for a missing file.
        try:
            cached = try_to_load_from_cache(self.location, name, **where)
            if cached is None or not self._commit:
                return Path(hf_hub_download(self.location, name, **where))
        except Exception as error:  # The HTTP client's errors come through as they are.
            if _hub_has_no_such_file(error):
                return None
            if cached is None:
                raise ConfigError(self._explain(name, error)) from error
        return Path(cached) if isinstance(cached, str) else None

    def _explain(self, name: str, error: Exception) -> str:
        """Why a download failed, and what to do about it."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.location} is gated: accept its licence on the Hugging Face Hub, then run "
                "`hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"{self.location} is neither a folder nor a model on the Hugging Face Hub; check "
                "the spelling, or set HF_TOKEN if it is private"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"{self.location} has no branch, tag or commit {self._revision!r}; "
                f"check {flag('revision')}"
            )
        cause = error.__cause__ or error
        if reason := getattr(cause, "server_message", None):
            return f"cannot download {name} of {self.location}; the Hub says: {reason}"
        return (
            f"cannot download {name} of {self.location} ({first_line(cause)}); "
            "try again, or set HF_HUB_OFFLINE=1 to use only what is cached"
        )


def _hub_has_no_such_file(error: Exception) -> bool:
    """Whether a download failed only because the file does not exist.

    An outage or a refusal must not count as that, or a template or a stop token would be lost.
    """
    from huggingface_hub import errors

    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.RemoteEntryNotFoundError)
    cause = error.__cause__
    if isinstance(cause, errors.HfHubHTTPError):  # Mirrors give a bare status; the Hub, a reason.
        return cause.response.status_code in (403, 404) and not cause.server_message
    return isinstance(cause, errors.OfflineModeIsEnabled)


def _is_file(bucket: Any, path: str) -> bool:
    """Whether the file exists. Unlike fsspec's `isfile`, raises on a refusal or an outage."""
    try:
        return bool(bucket.info(path)["type"] == "file")
    except FileNotFoundError:
        return False


class BucketFolder(Folder):
    """A folder in Cloud Storage. Each version of a file is copied to the local cache once.

    fsspec's own caches write over a file in place, under any process that has it mapped.
    """

    def _fetch(self, name: str) -> Path | None:
        import fsspec

        if name.startswith(".."):
            return None
        try:
            bucket, remote = fsspec.url_to_fs(f"{self.location}/{name}")
            if not _is_file(bucket, remote):
                return None
            local = cache_folder() / "buckets" / bucket.ukey(remote) / Path(name).name
            if not local.exists():
                local.parent.mkdir(parents=True, exist_ok=True)
                partial = local.with_name(f"{os.getpid()}.partial")
                bucket.get_file(remote, str(partial))
                partial.replace(local)
        except Exception as error:  # Each storage client has errors of its own.
            cause = first_line(error)
            if isinstance(error, PermissionError) or cause.startswith("Forbidden"):
                cause += "; this account needs permission to get and list the bucket's objects"
            raise ConfigError(f"cannot read {self.location}/{name}: {cause}") from error
        return Path(local)


def could_be_a_folder(word: str) -> bool:
    """Whether `open_folder` would take it."""
    is_remote = word.startswith("gs://") or bool(_HUB_ID.fullmatch(word))
    return is_remote or os.path.exists(local_path(word))


def open_folder(location: str | os.PathLike[str], revision: str | None = None) -> Folder:
    """Opens a folder, a gs:// path or a Hub id. A file stands for the folder that it is in."""
    location = os.fspath(location)
    path = local_path(location)
    if location.startswith("gs://"):
        folder: Folder = BucketFolder(location.rstrip("/"))
    elif location and path.exists():
        folder = Folder(str((path if path.is_dir() else path.parent).absolute()))
    elif _HUB_ID.fullmatch(location):
        return HubFolder(location, revision)
    else:
        raise ConfigError(f"{location!r} does not exist; give a folder, a gs:// path or a Hub id")
    if revision:
        raise ConfigError(
            f"{flag('revision')} is for models on the Hub, and {location} is a folder"
        )
    return folder
