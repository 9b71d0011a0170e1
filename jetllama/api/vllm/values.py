"""Reads the values of vLLM's options. Each is text from a command line, or a value from Python.

A reader raises `ValueError` with words that follow the option's name in a message.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from jetllama.util.options import SWITCH_WORDS, parse_size

Options = dict[str, Any]  # Ours, by name. A name in capitals is an environment variable.


class Default(NamedTuple):
    """A value that gives way to any other for the same option."""

    value: Any


def is_on(value: Any) -> bool:
    word = str(value).lower()
    if word not in SWITCH_WORDS:
        raise ValueError("must be true or false")
    return SWITCH_WORDS[word]


def count(value: Any) -> int:
    try:
        return parse_size(str(value))
    except ValueError:
        raise ValueError("must be a whole number, such as 4096 or 32k") from None


def number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must be a number") from None


def _from_json(value: Any, kind: type, example: str) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, kind):
        raise ValueError(f"must be JSON such as '{example}'")
    return parsed


def json_object(value: Any, *keys: str) -> dict[str, Any]:
    """It may have no keys but these. In them, a hyphen may stand for an underscore."""
    given = _from_json(value, Mapping, '{"key": 1}')
    parsed = {str(key).replace("-", "_"): each for key, each in given.items()}
    if others := parsed.keys() - keys:
        raise ValueError(
            f"has {min(others)!r:.60}, which is not supported; it takes {', '.join(keys)}"
        )
    return parsed


def origins(value: Any) -> Options:
    listed = _from_json(value, list, '["https://example.com"]')
    return {"cors_origins": ",".join(map(str, listed))}


def length(value: Any) -> Options:
    """By default a sequence is already as long as fits."""
    is_auto = str(value).lower() in ("auto", "-1")
    return {"max_cache_length": Default(None) if is_auto else count(value)}


def hub_token(value: Any) -> Options:
    """True asks for the token of `hf auth login`, which is used anyway."""
    return {} if str(value).lower() in ("", *SWITCH_WORDS) else {"HF_TOKEN": str(value)}


def memory_share(value: Any) -> Options:
    if not 0 < number(value) <= 1:
        raise ValueError("must be above 0, and at most 1")
    return {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(value)}


def image_limit(value: Any) -> Options:
    """No model here takes sound or video, so any limit on those is kept."""
    images = json_object(value, "image", "video", "audio").get("image")
    images = images.get("count") if isinstance(images, Mapping) else images
    return {} if images is None else {"max_images": count(images)}


def lora_modules(values: Any) -> Options:
    adapters = []
    for each in values:
        if isinstance(each, Mapping) or str(each).lstrip().startswith("{"):
            fields = json_object(each, "name", "path", "base_model_name")
            each = f"{fields.get('name', '')}={fields.get('path', '')}"
        adapters.append(str(each))
    return {"lora": adapters}


def speculation(value: Any) -> Options:
    lookups = ("prompt_lookup_max", "prompt_lookup_min")
    fields = json_object(
        value, "method", "model", "num_speculative_tokens", "draft_tensor_parallel_size", *lookups
    )
    model = None if fields.get("model") in ("ngram", "[ngram]") else fields.get("model")
    method = fields.get("method", "draft_model" if model else "ngram")
    if method != ("draft_model" if model else "ngram"):
        raise ValueError(
            f"has the method {method!r:.40}; only ngram, or draft_model with a model, is supported"
        )
    if "num_speculative_tokens" not in fields:
        raise ValueError("needs num_speculative_tokens")
    draft = {"draft_checkpoint_path": model} if model else {}
    return {"speculative_tokens": count(fields["num_speculative_tokens"]), **draft}


def sampling_defaults(value: Any) -> Options:
    fields = json_object(value, "temperature", "top_k", "top_p")
    return {name: count(each) if name == "top_k" else number(each) for name, each in fields.items()}
