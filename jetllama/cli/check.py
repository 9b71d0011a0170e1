"""`jetllama check`."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jetllama.cli.flags import OutputFlags
from jetllama.util.files import cache_folder, local_path
from jetllama.util.options import option

if TYPE_CHECKING:
    from jetllama.analysis.check.run import KernelComparison, ModelComparison


@dataclass(frozen=True)
class CheckFlags:
    report: str | None = option(
        None, "Where to write the report, as JSON. Default: ~/.cache/jetllama/check.json."
    )


GROUPS = (CheckFlags, OutputFlags)
logger = logging.getLogger(__name__)
_HEADING = ("Case", "Relative error", "ms", "Floor, ms", "Over floor", "Portable, ms")
_ABSENT = "-"


def _milliseconds(seconds: float | None) -> str:
    return _ABSENT if seconds is None else f"{seconds * 1e3:.3f}"


def _error(row: "KernelComparison | ModelComparison") -> str:
    error = _ABSENT if row.error is None else f"{row.error:.1e}"
    return f"{error} FAILED" if row.failure else error


def _kernel_cells(row: "KernelComparison") -> tuple[str, ...]:
    return (
        row.kernel,
        _error(row),
        _milliseconds(row.seconds),
        "unknown" if row.floor_seconds is None else _milliseconds(row.floor_seconds),
        f"{row.seconds / row.floor_seconds:.1f}x" if row.seconds and row.floor_seconds else _ABSENT,
        _milliseconds(row.portable_seconds),
    )


def _model_cells(row: "ModelComparison") -> tuple[str, ...]:
    """A model's row has no times, since a model this small says nothing about speed."""
    cells = (row.model, _error(row))
    return cells + (_ABSENT,) * (len(_HEADING) - len(cells))


def _save(report: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n")
    logger.info("The report is in %s. If anything failed, please send it to us", path)


def run(flags: CheckFlags, output: OutputFlags) -> int:
    from jetllama.analysis.check.run import check

    report = check()
    rows = [*map(_kernel_cells, report.kernels), *map(_model_cells, report.models)]
    passed = len(rows) - len(report.failures)
    lines = [f"{report.device}: {passed} of {len(rows)} agree with NumPy on the host."]
    lines += [f"FAILED {failure}" for failure in report.failures]
    whole = {**asdict(report), "passed": not report.failures}
    output.show(whole, "\n".join(lines), [_HEADING, *rows])
    _save(whole, local_path(flags.report) if flags.report else cache_folder() / "check.json")
    return 1 if report.failures else 0
