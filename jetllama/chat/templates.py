"""Turns a conversation into a prompt. Templates come from checkpoints, so they run in a sandbox."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jetllama.chat.conversation import Conversation, Message
from jetllama.chat.style import Style, style_of
from jetllama.errors import RequestError, first_line
from jetllama.tokenization import markers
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


def _render(template: str, tokenizer: Tokenizer, values: Mapping[str, Any], **ours: Any) -> str:
    tokens = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
    try:
        return _compile(template).render(
            {"documents": None, **values, **tokenizer.other_tokens, **tokens, **ours}
        )
    except Exception as error:  # A template can raise anything.
        raise RequestError(f"the chat template failed: {first_line(error)}") from error


@lru_cache(maxsize=8)
def _takes_system(template: str) -> bool:
    probe = secrets.token_hex(8)
    messages = [{"role": "system", "content": probe}, {"role": "user", "content": "Hi"}]
    try:
        return probe in _compile(template).render(messages=messages, bos_token="", eos_token="")
    except Exception:
        return False


def _template_for(tokenizer: Tokenizer, conversation: Conversation) -> str:
    template = (conversation.tools.shown and tokenizer.tool_template) or tokenizer.chat_template
    if template is None:
        raise RequestError(
            "this model has no chat template; send a raw prompt, or give --chat_template"
        )
    return template


def style_for(tokenizer: Tokenizer, conversation: Conversation) -> Style:
    template = _template_for(tokenizer, conversation)
    return style_of(template, takes_system=_takes_system(template))


def render_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], style: Style | None = None
) -> str:
    """The prompt's text, up to where the assistant's answer starts or goes on."""
    conversation = Conversation.of(messages)
    style = style or style_for(tokenizer, conversation)
    tools = conversation.tools.shown
    adapted = style.adapt(conversation.messages, tools)
    end = secrets.token_hex(16)
    if conversation.continue_final_message:  # The space shows whether the template trims.
        adapted[-1] = {**adapted[-1], "content": f"{adapted[-1]['content']}{end} "}
    template = _template_for(tokenizer, conversation)
    text = _render(
        template if style.shows_tools else tokenizer.chat_template or template,
        tokenizer,
        conversation.template_values,
        messages=adapted,
        tools=list(tools) if tools and style.shows_tools else None,
        add_generation_prompt=conversation.add_generation_prompt,
    )
    if not conversation.continue_final_message:
        return text
    text, found, rest = text.rpartition(end)
    if not found:
        raise RequestError("`continue_final_message` needs a last message that the template shows")
    return text if rest.startswith(" ") else text.rstrip()


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            _map_strings(key, change): _map_strings(each, change) for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_strings(each, change) for each in value]
    return value


class Prompt(NamedTuple):
    ids: list[int]
    text: str  # In which the names that the caller typed are still broken up.
    style: Style


def _disarmed(
    tokenizer: Tokenizer, conversation: Conversation, mark: str, cut: str
) -> Conversation:
    """With `mark` all through each special token's name that the caller wrote, and `cut` in each marker."""
    ordinary = [name for name in markers.ALL if name in tokenizer.added]

    def disarm(text: str, spared: Sequence[str] = ()) -> str:
        for name in ordinary:
            if name not in spared:
                text = text.replace(name, name[0] + cut + name[1:])
        return tokenizer.special_pattern.sub(lambda name: mark.join(name[0]), text)

    def disarm_message(message: Message) -> Any:
        # An assistant's turn may come back with its reasoning in its content, as templates expect.
        spared = (markers.THINK, markers.END_THINK) if message["role"] == "assistant" else ()
        return {
            key: _map_strings(each, partial(disarm, spared=spared)) for key, each in message.items()
        }

    return replace(
        conversation,
        messages=tuple(map(disarm_message, conversation.messages)),
        tools=replace(conversation.tools, shown=_map_strings(conversation.tools.shown, disarm)),
        template_values=_map_strings(conversation.template_values, disarm),
    )


def _render_somehow(tokenizer: Tokenizer, conversation: Conversation) -> tuple[str, Style]:
    """A template that describes each parameter itself may fail on a schema that it did not foresee."""
    style = style_for(tokenizer, conversation)
    try:
        return render_chat(tokenizer, conversation, style), style
    except RequestError:
        if not (conversation.tools.shown and style.shows_tools):
            raise
    return render_chat(tokenizer, conversation, style.generic()), style.generic()


def build_prompt(tokenizer: Tokenizer, conversation: Conversation) -> Prompt:
    """Only the template can write special tokens, or the tokens that mark tools and reasoning.

    A special token's name that the caller wrote is broken up with a random mark before rendering,
    so that the split into special tokens passes over it, and is mended afterwards. A marker that is
    an ordinary token is cut in two, and the text on each side is encoded apart.
    """
    mark = secrets.token_hex(16)
    cut = secrets.token_hex(16)
    try:
        text, style = _render_somehow(tokenizer, _disarmed(tokenizer, conversation, mark, cut))
    except RecursionError:
        raise RequestError("`messages` or `tools` are nested too deeply") from None
    ids: list[int] = []
    for piece in text.split(cut):
        parts = [part.replace(mark, "") for part in tokenizer.special_pattern.split(piece)]
        if ids:
            ids += tokenizer.encode_continuing(parts[0]) + tokenizer.encode_parts(["", *parts[1:]])
        else:
            ids += (
                tokenizer.encode_parts(parts) if mark in piece else tokenizer.encode_marked(piece)
            )
    return Prompt(tokenizer.with_bos(ids) if conversation.add_special_tokens else ids, text, style)


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    return build_prompt(tokenizer, Conversation.of(messages)).ids
