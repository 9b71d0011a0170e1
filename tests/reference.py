"""Reads the names in docs/reference.md."""

import re

from tests.processes import ROOT


def listed(label):
    rows = re.findall(
        r"^\| (.+?) \| (.+) \|$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE
    )
    return re.findall(r"`([^`]+)`", dict(rows)[label])
