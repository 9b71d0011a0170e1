"""Others' files, which are not ours to distribute. They add cases to tests that run without them.

`JETLLAMA_TEST_DATA` names their folder, and docs/testing.md lists them.
"""

import os
from pathlib import Path

_FOLDER = os.environ.get("JETLLAMA_TEST_DATA")
# Where a test's file comes from: it is our own likeness of a published one, or the real one.
SOURCES = ["own", "published"] if _FOLDER else ["own"]


def path(name):
    return Path(_FOLDER) / name


def has(name):
    return bool(_FOLDER) and path(name).exists()
