"""Tells whether the package on disk is still the one that this process began to import."""

from pathlib import Path

# Listed once, since a file that is added later can matter only if one of these changes too.
SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))


def _file_versions() -> list[tuple[Path, int, int]] | None:
    try:
        return [(path, (stat := path.stat()).st_ino, stat.st_ctime_ns) for path in SOURCE_FILES]
    except OSError:  # The package is being replaced at this moment.
        return None


_VERSIONS_AT_IMPORT = _file_versions()


def is_unchanged() -> bool:
    return _VERSIONS_AT_IMPORT is not None and _file_versions() == _VERSIONS_AT_IMPORT
