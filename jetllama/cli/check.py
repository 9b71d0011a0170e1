"""`jetllama check`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from jetllama.cli.flags import OutputFlags

if TYPE_CHECKING:
    from jetllama.analysis.check.run import KernelComparison, ModelComparison

GROUPS = (OutputFlags,)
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


def run(output: OutputFlags) -> int:
    from jetllama.analysis.check.run import check

    report = check()
    rows = [*map(_kernel_cells, report.kernels), *map(_model_cells, report.models)]
    passed = len(rows) - len(report.failures)
    lines = [f"{report.device}: {passed} of {len(rows)} agree with NumPy on the host."]
    lines += [f"FAILED {failure}" for failure in report.failures]
    output.show(
        {**asdict(report), "passed": not report.failures}, "\n".join(lines), [_HEADING, *rows]
    )
    return 1 if report.failures else 0
