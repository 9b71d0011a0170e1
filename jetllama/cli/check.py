"""`jetllama check`."""

from dataclasses import asdict

from jetllama.cli.flags import OutputFlags

GROUPS = (OutputFlags,)


def run(output: OutputFlags) -> int:
    from jetllama.analysis.check import TOLERANCE, check

    device, results = check()
    failures = sum(not result.passed for result in results)
    rows = [
        (
            r.kernel,
            f"{r.error:.1e}" + " FAILED" * (not r.passed),
            f"{r.seconds * 1e3:.2f}",
            f"{r.portable_seconds * 1e3:.2f}",
        )
        for r in results
    ]
    output.show(
        {"device": device, "passed": not failures, "kernels": [asdict(r) for r in results]},
        f"{device}: {len(results) - failures} of {len(results)} within {TOLERANCE} of float32.",
        [("Kernel", "Relative error", "ms", "Portable, ms"), *rows],
    )
    return 1 if failures else 0
