"""Turns a conversation into a prompt. Templates come from checkpoints, so they run in a sandbox."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jetllama.chat.conversation import Conversation, Message
from jetllama.errors import RequestError, first_line
from jetllama.tokenization.tokenizer import Tokenizer

_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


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


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    """The prompt's text, up to where the assistant's answer starts."""
    if tokenizer.chat_template is None:
        raise RequestError(
            "this model has no chat template; send a raw prompt, or give --chat_template"
        )
    conversation = Conversation.of(messages)
    try:
        return _compile(tokenizer.chat_template).render(
            tokenizer.other_tokens,
            messages=list(conversation.messages),
            add_generation_prompt=True,
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template can raise anything.
        raise RequestError(f"the chat template failed: {first_line(error)}") from error


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The prompt's token ids. Only the template can write special tokens.

    A special token's name inside a message stays text. It is broken up with a random mark before
    rendering, so that the split into special tokens passes over it, and is mended afterwards.
    """
    pattern = tokenizer.special_pattern
    mark = secrets.token_hex(16)

    def break_up_names(text: str) -> str:
        return pattern.sub(lambda name: mark.join(name[0]), text)

    text = render_chat(tokenizer, Conversation.of(messages).map_text(break_up_names))
    if mark not in text:
        return tokenizer.encode_marked(text)
    return tokenizer.encode_parts([part.replace(mark, "") for part in pattern.split(text)])
