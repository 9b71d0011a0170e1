"""Compiles a chat template. Templates come from checkpoints, so they run in a sandbox."""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    """Compiles a template with the settings and helpers that `transformers` gives it."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # `generation` blocks mark the answers for training. Like an empty `with`, they change no text.
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
