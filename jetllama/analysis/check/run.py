"""The acceptance test for a device: its kernels and a small model, against NumPy on the host.

A backend that can check the bounds of its memory accesses runs each case with those checks first.
Only if that passes does the case run as it is served, where a stray access would be silent.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from jetllama.analysis.check.environment import describe_environment
from jetllama.analysis.check.kernel_cases import KernelCase, kernel_cases
from jetllama.analysis.check.model_case import LOGIT_TOLERANCE, ModelCase
from jetllama.analysis.check.reference import Floats
from jetllama.analysis.check.sizes import ACCELERATOR_SIZES, BFLOAT16, CPU_SIZES
from jetllama.analysis.check.timing import TimedProgram
from jetllama.analysis.chips import CHIPS, Chip
from jetllama.engine.devices import find_devices
from jetllama.engine.self_test.run import worst_row_error
from jetllama.errors import first_line
from jetllama.kernels.backend import Backend
from jetllama.kernels.portable.backend import PortableBackend
from jetllama.kernels.select import backend_for
from jetllama.util.progress import track

logger = logging.getLogger(__name__)
TOLERANCE = 1e-2
_CHIP_OF_KIND = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "v7x",
    "NVIDIA H100 80GB HBM3": "h100",
}


@dataclass
class KernelComparison:
    """One kernel's row. A figure is None if it is unknown, or the case failed before it."""

    kernel: str
    error: float | None = None  # The relative L2 error of the worst token.
    seconds: float | None = None
    portable_seconds: float | None = None
    floor_seconds: float | None = None
    failure: str | None = None


@dataclass
class ModelComparison:
    """One whole model's row, with the figures of its `Agreement`."""

    model: str
    error: float | None = None
    tokens: int | None = None
    wrong_tokens: int | None = None
    failure: str | None = None


@dataclass(frozen=True)
class CheckReport:
    device: str
    kernels: list[KernelComparison]
    models: list[ModelComparison]
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def failures(self) -> list[str]:
        """A line for each row that failed: its name, and why."""
        named = [(row.kernel, row.failure) for row in self.kernels]
        named += [(row.model, row.failure) for row in self.models]
        return [f"{name}: {failure}" for name, failure in named if failure]


class _WrongResultError(Exception):
    """A case ran, and its result is not the reference's."""


def chip_of(device_kind: str) -> Chip | None:
    """A chip's specifications, by JAX's `device_kind`. None if we do not have them."""
    return CHIPS[_CHIP_OF_KIND[device_kind]] if device_kind in _CHIP_OF_KIND else None


def _variants(backend: Backend) -> list[Backend]:
    """The backend with bounds checks on, if it has that switch, and then as it is served.

    The CPU kernels need no switch because they always check, and plain XLA clamps its indices.
    """
    if not hasattr(backend, "bounds_checks"):
        return [backend]
    switch: dict[str, Any] = {"bounds_checks": True}
    return [replace(backend, **switch), backend]


def _worst_token_error(actual: Floats, expected: Floats) -> float:
    if actual.shape != expected.shape:
        raise _WrongResultError(f"the result's shape is {actual.shape}, not {expected.shape}")
    return worst_row_error(actual, expected)


def _record_error(row: KernelComparison | ModelComparison, error: float, tolerance: float) -> None:
    """Keeps the larger of the row's errors, and raises unless it is within the tolerance."""
    if not math.isfinite(error):
        row.error = None
        raise _WrongResultError("the result has NaN or infinity in it")
    row.error = max(error, row.error or 0.0)
    if error >= tolerance:
        raise _WrongResultError(f"the error is {error:.1e}, and must be under {tolerance:g}")


def _describe(error: Exception, with_bounds_checks: bool) -> str:
    reason = first_line(error)
    if not isinstance(error, _WrongResultError):
        reason = f"{type(error).__name__}: {reason}"
    return f"with bounds checks on, {reason}" if with_bounds_checks else reason


def _portable_seconds(case: KernelCase) -> float | None:
    """Times the portable kernel for comparison. Its failure does not fail the case."""
    try:
        call = case.call(PortableBackend(BFLOAT16), timing_only=True)
        return TimedProgram(call, case.sizes.portable_layers).seconds(case.sizes.launches)
    except Exception as error:
        logger.warning("No portable time for %s: %s", case.name, first_line(error))
        return None


def check_kernel(case: KernelCase, backend: Backend, chip: Chip | None) -> KernelComparison:
    """Checks a kernel with bounds checks on, times it as served, and checks what was timed."""
    row = KernelComparison(case.name)
    expected_results = cache(case.expected_results)
    for variant in _variants(backend):
        served = variant is backend
        try:
            row.floor_seconds = case.work.seconds(chip) if chip else None
            program = TimedProgram(case.call(variant), case.sizes.layers if served else 1)
            if served:
                row.seconds = program.seconds(case.sizes.launches)
            result = program.result()
            del program  # Its KV cache takes gigabytes on a TPU.
            errors = [_worst_token_error(result, answer) for answer in expected_results()]
            _record_error(row, min(errors), TOLERANCE)
        except Exception as error:  # Compilers and devices raise all kinds.
            row.failure = _describe(error, with_bounds_checks=not served)
            return row
    is_portable = type(backend) is PortableBackend
    row.portable_seconds = row.seconds if is_portable else _portable_seconds(case)
    return row


def check_model(case: ModelCase, backend: Backend) -> ModelComparison:
    """Checks a whole model with bounds checks on, and then as served."""
    row = ModelComparison(case.name)
    for variant in _variants(backend):
        try:
            agreement = case.agreement(variant)
            row.tokens = agreement.tokens
            row.wrong_tokens = agreement.wrong_tokens
            _record_error(row, agreement.error, LOGIT_TOLERANCE)
            if row.wrong_tokens:
                raise _WrongResultError(
                    f"{row.wrong_tokens} of {row.tokens} greedy tokens are not the reference's"
                )
        except Exception as error:
            row.failure = _describe(error, with_bounds_checks=variant is not backend)
            break
    return row


def check() -> CheckReport:
    """Checks the kernels on the first device, and the whole model on all that it can use."""
    devices = find_devices()
    device = devices[0]
    backend = backend_for(device, BFLOAT16)
    sizes = CPU_SIZES if device.platform == "cpu" else ACCELERATOR_SIZES
    chip = chip_of(device.device_kind)
    kernels = [
        check_kernel(case, backend, chip) for case in track(kernel_cases(sizes), "Checking kernels")
    ]
    models = [check_model(ModelCase(devices, quantized), backend) for quantized in (False, True)]
    return CheckReport(
        f"{backend.name} kernels on {device.device_kind}",
        kernels,
        models,
        describe_environment(devices),
    )
