"""Turns a conversation into a prompt. Templates come from checkpoints, so they run in a sandbox."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from importlib.resources import files
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jetllama.errors import RequestError, first_line
from jetllama.tokenization.tokenizer import Tokenizer

Message = Mapping[str, str]  # role and content


def builtin_template(name: str) -> str:
    return (files("jetllama.tokenization") / "templates" / f"{name}.jinja").read_text()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that `transformers` gives a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # These tags mark the answers for training, and change no text.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    return environment.from_string(source)


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    if tokenizer.chat_template is None:
        raise RequestError("this model has no chat template; send a raw prompt (--raw) instead")
    if not messages:
        raise RequestError("`messages` is empty")
    try:
        return _compile(tokenizer.chat_template).render(
            messages=messages,
            add_generation_prompt=True,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template can raise anything.
        raise RequestError(f"the chat template failed: {first_line(error)}") from error


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """Only the template can write special tokens: their names inside a message stay text."""
    pattern, mark = tokenizer.special_pattern, secrets.token_hex(16)

    def defuse(text: str) -> str:
        return pattern.sub(lambda name: mark.join(name[0]), text)

    text = render_chat(tokenizer, [{k: defuse(v) for k, v in m.items()} for m in messages])
    if mark not in text:
        return tokenizer.encode_marked(text)
    return tokenizer.encode_parts([part.replace(mark, "") for part in pattern.split(text)])
