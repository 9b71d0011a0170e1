"""The parts of reading a Hugging Face config.json that families share."""

import math
from typing import Any

from jetllama.errors import ConfigError
from jetllama.models.rope import Rope

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_size(
    raw: dict[str, Any], key: str, default: int | None = None, file: str = "config.json"
) -> int:
    """Reads a positive integer from a config. A null counts as absent."""
    size = raw.get(key)
    if size is None and default is not None:
        return default
    if size is None:
        raise ConfigError(f"{file} has no '{key}'")
    if type(size) is not int or size < 1:
        raise ConfigError(f"`{key}` in {file} is {size!r:.60}, not a positive integer")
    return size


def check_supported(raw: dict[str, Any], **expected: object) -> None:
    """Refuses a config unless each of these keys is absent or has the one supported value."""
    for key, value in expected.items():
        if raw.get(key) not in (None, value):
            raise ConfigError(
                f"unsupported architecture: config.json has {key}={raw[key]!r:.60}, and "
                f"jetllama runs this model only with {key}={value!r}"
            )


def parse_activation(raw: dict[str, Any], key: str, default: str) -> str:
    """Reads the activation's name, and returns its key in `activations.ACTIVATIONS`."""
    name = raw.get(key) or default
    if name not in _ACTIVATIONS:
        raise ConfigError(
            f"unsupported architecture: config.json has {key}={name!r:.60}; jetllama has "
            f"{', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def parse_windows(raw: dict[str, Any], sliding: list[bool]) -> tuple[int | None, ...]:
    """Each layer's sliding window. `sliding` says which have one, unless `layer_types` does."""
    sliding = layers_of_type(raw, "sliding_attention", sliding)
    if not raw.get("sliding_window"):
        return ()
    return tuple(read_size(raw, "sliding_window") if each else None for each in sliding)


def rope_settings(raw: dict[str, Any]) -> dict[str, Any]:
    """Collects the RoPE settings, which versions of `transformers` keep under different keys."""
    older = {key: raw[key] for key in ("rope_theta", "partial_rotary_factor") if raw.get(key)}
    newer = {**(raw.get("rope_parameters") or {}), **(raw.get("rope_scaling") or {})}
    return older | {key: value for key, value in newer.items() if value is not None}


def parse_rope(raw: dict[str, Any]) -> Rope:
    given = rope_settings(raw)
    theta = float(given.get("rope_theta") or 10_000)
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
    if kind == "yarn":
        return _parse_yarn(theta, given, read_size(raw, "max_position_embeddings"))
    if kind == "longrope":
        return _parse_longrope(theta, given, read_size(raw, "max_position_embeddings"))
    return Rope(theta, kind)


def _parse_yarn(theta: float, given: dict[str, Any], positions: int) -> Rope:
    original_length = read_size(given, "original_max_position_embeddings", default=positions)
    factor = float(given.get("factor", positions / original_length))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    implied = magnitude(1)
    if given.get("mscale") and given.get("mscale_all_dim"):
        implied = magnitude(given["mscale"]) / magnitude(given["mscale_all_dim"])
    return Rope(
        theta,
        "yarn",
        factor=factor,
        low=float(given.get("beta_slow") or 1),
        high=float(given.get("beta_fast") or 32),
        original_length=original_length,
        magnitude=float(given.get("attention_factor", implied)),
        truncated=bool(given.get("truncate", True)),
    )


def _parse_longrope(theta: float, given: dict[str, Any], positions: int) -> Rope:
    original_length = read_size(given, "original_max_position_embeddings", default=positions)
    factor = float(given.get("factor", positions / original_length))
    implied = math.sqrt(1 + math.log(max(factor, 1), original_length))
    return Rope(
        theta,
        "longrope",
        original_length=original_length,
        magnitude=float(given.get("attention_factor", implied)),
        divisors=tuple(map(float, given["short_factor"])),
        long_divisors=tuple(map(float, given["long_factor"])),
    )


def read_flags(raw: dict[str, Any], key: str, default: list[bool]) -> tuple[bool, ...]:
    """Reads a list with an entry for each layer, which is as long as its default."""
    flags = raw.get(key) or default
    if len(flags) < len(default):
        raise ConfigError(f"`{key}` in config.json is shorter than the {len(default)} layers")
    return tuple(map(bool, flags[: len(default)]))


def layers_with_rope(raw: dict[str, Any]) -> tuple[bool, ...]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE."""
    layers = read_size(raw, "num_hidden_layers")
    every = read_size(raw, "no_rope_layer_interval", default=4)
    return read_flags(raw, "no_rope_layers", all_but_every(every, layers))


def layers_of_type(raw: dict[str, Any], kind: str, default: list[bool]) -> list[bool]:
    """Whether each layer has this kind of attention, by `layer_types`. The rest have the full kind."""
    types = raw.get("layer_types")
    if not types:
        return default
    if len(types) != len(default) or set(types) - {kind, "full_attention"}:
        raise ConfigError(
            f"unsupported architecture: `layer_types` in config.json must be {kind} "
            f"or full_attention for each of the {len(default)} layers"
        )
    return [each == kind for each in types]


def all_but_every(period: int, layers: int) -> list[bool]:
    """True for each layer, but for the last of every `period`."""
    return [(index + 1) % period != 0 for index in range(layers)]


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The text model's part of a multimodal config, which may say itself if the head is tied."""
    tied = raw.get("tie_word_embeddings")
    return dict(raw["text_config"]) | ({} if tied is None else {"tie_word_embeddings": tied})


def scaled_max_length(positions: int, rope: Rope) -> int:
    """The context length after RoPE scaling, which `max_position_embeddings` often leaves out."""
    if rope.kind == "linear":
        return max(positions, int(positions * rope.factor))
    if rope.kind == "yarn":
        return max(positions, int(rope.original_length * rope.factor))
    return positions
