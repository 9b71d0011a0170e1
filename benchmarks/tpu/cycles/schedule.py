"""Reads the VLIW schedules that libtpu dumps, one for each Pallas kernel and XLA fusion.

A bundle of the pass `packed-bundles-post-ra` is one cycle, and its empty bundles are the stalls
that the compiler knows of. The later pass `final_bundles` has lost those, and undercounts by up to
half. The format is undocumented. It was read on libtpu 0.0.42.1, for v5e and v6e.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

BRANCH_DELAY = 4  # Bundles that run after a branch, before it takes effect.
_PASS = "packed-bundles-post-ra"
_FILE_NAME = re.compile(rf"\d+-(.+)-\d\d-{_PASS}\.txt")
_BUNDLE = re.compile(r"^ *(0x[0-9a-f]+|0) ..: ?>* *\{(.*)\}", re.MULTILINE)
_OPERATION = re.compile(r"%(\S+) = ([^\s;]+)([^;]*)")
# Comments are dropped, so what is needed from them is first rewritten as an operand or an opcode.
_REWRITES = [
    (r"/\* BoundsCheck(?s:.*?)\n \*/", ""),
    (r"/\*(size_in_granules|dst_syncflagno)=\*/", r"\1="),
    (r"sdivrem(\.u32[^/;]*)/\* k(\w+) \*/", r"sdivrem.\2\1"),
    (r"dma\.general([^;}\n]*?)/\* (\w+)-to-(\w+)", r"dma.\2_to_\3\1/*"),
    (r"/\*(?s:.*?)\*/", ""),
    (r"shape index: \{(\d*)\}", r"result: \1"),
]


class FormatError(Exception):
    """The compiler wrote something that this counter does not understand."""


class Operation(NamedTuple):
    result: str
    opcode: str
    operands: str


def dump_to(folder: Path) -> None:
    """Makes libtpu dump its schedules into `folder`. Call it before libtpu loads.

    Without the filter on passes, one kernel writes 260 MB.
    """
    flags = [
        os.environ.get("LIBTPU_INIT_ARGS", ""),
        f"--xla_jf_dump_to={folder}",
        "--xla_jf_dump_llo_text=true",
        f"--xla_jf_dump_llo_pass_label_regex=^{_PASS}",
    ]
    os.environ["LIBTPU_INIT_ARGS"] = " ".join(flags)


def take_dumps(folder: Path) -> dict[str, str]:
    """Each dumped schedule's text, by its instruction's name. Empties the folder."""
    dumps = {}
    for path in sorted(folder.iterdir()):
        if match := _FILE_NAME.fullmatch(path.name):
            dumps[match[1]] = path.read_text()
        path.unlink()
    return dumps


def branch_target(operation: Operation) -> int:
    return int(re.findall(r"bundleno = (\d+)", operation.operands)[0])


@dataclass(frozen=True, eq=False)
class Schedule:
    bundles: list[list[Operation]]

    @classmethod
    def parse(cls, text: str) -> "Schedule":
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text)
        rows = _BUNDLE.findall(text)
        if not rows or int(rows[-1][0], 16) != len(rows) - 1:
            raise FormatError("the bundles of a dump are not numbered in order")
        return cls([[Operation(*found) for found in _OPERATION.findall(body)] for _, body in rows])

    def loops(self) -> list[range]:
        """The whole schedule, and then each loop, with outer ones first."""
        loops = [
            range(branch_target(operation), at + BRANCH_DELAY + 1)
            for at, bundle in enumerate(self.bundles)
            for operation in bundle
            if operation.opcode == "sbr.rel" and branch_target(operation) <= at
        ]
        return [range(len(self.bundles)), *sorted(loops, key=lambda loop: (loop.start, -loop.stop))]

    def outline(self) -> str:
        """For each loop, the cycles of a trip with every branch taken, apart from inner loops."""
        loops, lines = self.loops(), []
        for index, loop in enumerate(loops):
            inner = [other for other in loops[index + 1 :] if other.stop <= loop.stop]
            own = [self.bundles[at] for at in loop if not any(at in other for other in inner)]
            opcodes = Counter(op.opcode.split(".")[0] for bundle in own for op in bundle)
            commonest = " ".join(f"{name}={count}" for name, count in opcodes.most_common(14))
            depth = sum(loop.stop <= outer.stop for outer in loops[:index])
            empty = sum(not bundle for bundle in own)
            lines.append(f"{'  ' * depth}{len(own)} cycles, {empty} empty: {commonest}")
        return "\n".join(lines)
