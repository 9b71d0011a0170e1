"""Runs the probes, and replaces each kernel that fails with its plain form."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import jax
import numpy as np

from jetllama.engine import compile_cache, program_cache
from jetllama.engine.cache_upkeep import mark_used
from jetllama.engine.layout import Layout
from jetllama.engine.self_test.discovery import probes_for
from jetllama.engine.self_test.probes import Probe
from jetllama.errors import first_line
from jetllama.kernels.backend import Backend, Kernel
from jetllama.util.arrays import HostArray
from jetllama.util.progress import track

logger = logging.getLogger(__name__)
# The relative L2 error that a row may have. Both sides round to 16 bits, and an int8 key can tip to
# the next level on one side alone. `jetllama check` is stricter, since its reference is exact.
TOLERANCE = 3e-2
Failures = dict[Kernel, str]  # Each kernel that failed, and how.
Expected = dict[int, list[HostArray]]  # The plain form's results, by size.


def worst_row_error(actual: HostArray, expected: HostArray) -> float:
    """The largest relative L2 error of any row, since a mean would hide one bad token.

    A padding row, which should be zero, is measured against the largest row.
    """
    actual, expected = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (actual, expected))
    errors = np.linalg.norm(actual - expected, axis=1)
    norms = np.linalg.norm(expected, axis=1)
    return float(np.max(errors / np.where(norms > 0, norms, norms.max() or 1)))


def _fault(probe: Probe, backend: Backend, expected: Expected) -> str | None:
    """How the backend fails the probe, or None if it passes."""
    size = probe.sizes[0]
    try:
        call = probe.prepare(backend, one_program=False)
        for size in probe.sizes:
            pairs = zip(jax.device_get(call(size)), expected[size], strict=True)
            error = np.max([worst_row_error(*pair) for pair in pairs])
            if not error < TOLERANCE:  # NaN fails too.
                return f"at {size} rows, its results differ from plain XLA's by {error:.1e}"
    except Exception as error:  # Compilers and devices raise all kinds.
        logger.debug("A kernel raised", exc_info=True)
        return f"at {size} rows, {type(error).__name__}: {first_line(error)}"
    return None


def _failures(probe: Probe, backend: Backend) -> Failures | None:
    """The fewest kernels without which the probe passes. None if there is nothing to judge by."""
    suspects = [kernel for kernel in probe.kernels if backend.uses(kernel)]
    if not suspects:
        return {}
    try:
        plain = probe.prepare(backend.without(*suspects), one_program=True)
        expected = {size: jax.device_get(plain(size)) for size in probe.sizes}
        del plain  # Its weights may take a gigabyte.
    except Exception as error:
        logger.warning(
            "The %s kernel is served untested, since its plain form fails here (%s)",
            suspects[0],
            first_line(error),
        )
        return None
    fault = _fault(probe, backend, expected)
    if fault is None:
        return {}
    for count in range(1, len(suspects)):
        for kernels in combinations(suspects, count):
            if _fault(probe, backend.without(*kernels), expected) is None:
                return dict.fromkeys(kernels, fault)
    return dict.fromkeys(suspects, fault)


def _record_of(probe: Probe, backend: Backend, device: jax.Device) -> Path | None:
    """The empty file which says that this code has passed this probe on this kind of device."""
    folder = compile_cache.local_folder()
    if folder is None or not program_cache.is_ours(type(backend)):
        return None
    return program_cache.entry_named(folder, device, (probe, backend))


def _test_kernels(layout: Layout) -> Failures:
    backend = layout.backend
    device = layout.mesh.local_devices[0]
    records = {probe: _record_of(probe, backend, device) for probe in probes_for(layout)}
    untested = []
    for probe, record in records.items():
        if record and record.exists():
            mark_used(record)
        else:
            untested.append(probe)
    failures: Failures = {}
    for probe in track(untested, "Testing kernels") if untested else ():
        with jax.default_device(device):
            found = _failures(probe, backend.without(*failures))
        passed = found == {} and not failures.keys() & probe.kernels
        failures |= found or {}
        if passed and (record := records[probe]):
            with suppress(OSError):  # The folder may be read-only.
                record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                record.touch()
    return failures


def with_proven_kernels(
    layout: Layout, gather: Callable[[Failures], Failures] | None = None
) -> Layout:
    """The layout, with a backend that uses only the kernels that work on this device.

    On several hosts, `gather` takes this host's failures and returns those of all the hosts.
    """
    if not layout.backend.kernels:
        return layout
    failures = _test_kernels(layout)
    if gather is not None:
        failures = gather(failures)
    for kernel, fault in failures.items():
        logger.warning(
            "The %s %s kernel failed its test, and plain XLA takes its place, which is slower: %s. "
            "Please send us the report of `jetllama check`",
            layout.backend.name,
            kernel,
            fault,
        )
    return replace(layout, backend=layout.backend.without(*failures))
