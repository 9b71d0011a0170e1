"""Keeps the paths that clients send inside a folder that the operator has named."""

from jetllama.errors import ConfigError
from jetllama.util.files import local_path


def check_root(flag_name: str, root: str | None) -> None:
    if root and not (root.startswith("gs://") or local_path(root).is_dir()):
        raise ConfigError(f"--{flag_name}={root} is not a folder or a gs:// path")


def folder_under(root: str, path: str) -> str | None:
    """The folder that `path` names, if it is inside `root`. A relative path starts from there."""
    if root.startswith("gs://"):
        prefix = root.rstrip("/") + "/"
        steps = path.removeprefix(prefix).rstrip("/").split("/")
        is_plain = all(step not in ("", ".", "..") and "::" not in step for step in steps)
        return prefix + "/".join(steps) if is_plain else None
    try:
        top = local_path(root).resolve()
        folder = (top / path).resolve()
        return str(folder) if folder.is_relative_to(top) and folder.is_dir() else None
    except (OSError, ValueError, RuntimeError):  # Too long, with a null in it, or a loop of links.
        return None
