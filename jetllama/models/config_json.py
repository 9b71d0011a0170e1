"""The parts of reading a Hugging Face config.json that families share."""

from typing import Any

from jetllama.errors import ConfigError
from jetllama.models.rope import Rope


def size_of(
    raw: dict[str, Any], key: str, default: int | None = None, file: str = "config.json"
) -> int:
    """A positive integer. A null counts as absent."""
    size = raw.get(key)
    if size is None and default is not None:
        return default
    if size is None:
        raise ConfigError(f"{file} has no '{key}'")
    if type(size) is not int or size < 1:
        raise ConfigError(f"`{key}` in {file} is {size!r:.60}, not a positive integer")
    return size


def refuse_unless(raw: dict[str, Any], **expected: object) -> None:
    """For settings that would change the arithmetic: each must be absent or have the one value."""
    for key, value in expected.items():
        if raw.get(key) not in (None, value):
            raise ConfigError(
                f"unsupported architecture: config.json has {key}={str(raw[key])[:60]}, and "
                f"jetllama runs this model only with {key}={value}"
            )


def parse_rope(raw: dict[str, Any]) -> Rope:
    """Versions of `transformers` spell it in several ways."""
    given = {**(raw.get("rope_parameters") or {}), **(raw.get("rope_scaling") or {})}
    theta = float(given.get("rope_theta") or raw.get("rope_theta") or 10_000)
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind == "linear":
        return Rope(theta, kind, factor=float(given["factor"]))
    if kind == "llama3":
        return Rope(
            theta,
            kind,
            factor=float(given["factor"]),
            low=float(given["low_freq_factor"]),
            high=float(given["high_freq_factor"]),
            original_length=int(given["original_max_position_embeddings"]),
        )
    return Rope(theta, kind)
