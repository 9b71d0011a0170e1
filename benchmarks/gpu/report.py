"""Puts the stages' results into tables."""

from typing import Any

from jetllama.util.tables import markdown_table

Rows = list[tuple[str, ...]]


def _measured(results: dict[str, Any], kind: str) -> dict[str, dict[str, Any]]:
    """The results of the stages of one kind that succeeded, by the rest of their names."""
    return {
        name.removeprefix(kind).strip(): stage["result"]
        for name, stage in results.items()
        if name.startswith(kind) and not stage["failure"]
    }


def _decode_rows(results: dict[str, Any], bandwidth: float | None) -> Rows:
    rows: Rows = [("Decode step", "Kernels", "Layers", "ms", "Floor, ms", "Over floor")]
    for name, step in _measured(results, "decode").items():
        floor = step["floor_bytes"] / bandwidth if bandwidth else None
        versus = (f"{1e3 * floor:.3f}", f"{step['seconds'] / floor:.2f}") if floor else ("-", "-")
        milliseconds = f"{1e3 * step['seconds']:.3f}"
        rows.append((name.split()[0], step["kernels"], str(step["layers"]), milliseconds, *versus))
    return rows


def _prefill_rows(results: dict[str, Any]) -> Rows:
    rows: Rows = [("Prefill attention", "Tokens", "ms", "TFLOP/s")]
    for each in _measured(results, "prefill").values():
        rate = f"{each['flops'] / each['seconds'] / 1e12:.3g}"
        rows.append((each["kernels"], str(each["tokens"]), f"{1e3 * each['seconds']:.3f}", rate))
    return rows


def _outcome(name: str, stage: dict[str, Any]) -> str:
    summary = stage["result"] if name == "tests" else "done"
    return f"FAILED: {stage['failure']}" if stage["failure"] else str(summary)


def as_markdown(results: dict[str, Any]) -> str:
    parts = []
    bandwidth = None
    if copy := _measured(results, "bandwidth").get(""):
        bandwidth = copy["bytes_per_second"]
        parts.append(f"{copy['device']} copies at {bandwidth / 1e9:,.0f} GB/s, read plus written.")
    outcomes = [
        (name, f"{stage['seconds']:.0f}", _outcome(name, stage)) for name, stage in results.items()
    ]
    parts.append(markdown_table(_decode_rows(results, bandwidth)))
    parts.append(markdown_table(_prefill_rows(results)))
    parts.append(markdown_table([("Stage", "Seconds", "Outcome"), *outcomes]))
    return "\n\n".join(parts) + "\n"
