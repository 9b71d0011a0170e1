"""Runs a chat template. Templates come from checkpoints, so they run in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn, Self

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jetllama.chat.conversation import Message
from jetllama.errors import RequestError, first_line
from jetllama.tokenization.tokenizer import Tokenizer

_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


class TemplateError(RequestError):
    """A template refused a conversation, or failed on it."""


class _Turn(dict[str, Any]):
    """Equal only to itself. Mistral's templates find the last question by comparing messages."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """Compiles a template with the settings and helpers that `transformers` gives it."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    # `generation` blocks mark the answers for training. Like an empty `with`, they change no text.
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: tuple[
        tuple[str, str], ...
    ]  # The names of special tokens, by roles such as `bos_token`.

    @classmethod
    def of(cls, source: str, tokenizer: Tokenizer) -> Self:
        ends = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        return cls(source, tuple({**tokenizer.other_tokens, **ends}.items()))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        values: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """`values` are the caller's own, such as `enable_thinking`."""
        ours = {
            "messages": list(map(_Turn, messages)),
            "tools": None if tools is None else list(tools),
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return _compile(self.source).render(
                {"documents": None, **values, **dict(self.tokens), **ours}
            )
        except Exception as error:  # A template can raise anything.
            raise TemplateError(f"the chat template failed: {first_line(error)}") from error
