"""Turns a conversation into a prompt."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jetllama.chat.conversation import Conversation, Message
from jetllama.chat.jinja import ChatTemplate, TemplateError
from jetllama.chat.probing import probe
from jetllama.chat.profile import TemplateProfile
from jetllama.chat.reshaping import reshape
from jetllama.errors import Param, RequestError, flag
from jetllama.tokenization import markers
from jetllama.tokenization.tokenizer import Tokenizer


def profile_of(tokenizer: Tokenizer, *, with_tools: bool) -> TemplateProfile:
    """A checkpoint may have a second template for tools. It serves if we know its format."""
    if with_tools and tokenizer.tool_template:
        profile = probe(ChatTemplate.of(tokenizer.tool_template, tokenizer))
        if profile.has_own_format or tokenizer.chat_template is None:
            return profile
    if tokenizer.chat_template is None:
        raise RequestError(
            f"this model has no chat template; send a raw prompt, or give {flag('chat_template')}"
        )
    return probe(ChatTemplate.of(tokenizer.chat_template, tokenizer))


def _render(profile: TemplateProfile, conversation: Conversation, *, shows_tools: bool) -> str:
    messages = reshape(profile, conversation, shows_tools=shows_tools)
    return profile.render(
        messages,
        conversation.tools.shown if shows_tools else (),
        conversation.template_values,
        add_generation_prompt=conversation.add_generation_prompt,
    )


def render_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> str:
    """The prompt's text, up to where the assistant's answer starts or goes on."""
    conversation = Conversation.of(messages)
    profile = profile_of(tokenizer, with_tools=bool(conversation.tools.shown))
    end = secrets.token_hex(16)
    if conversation.continue_final_message:  # The space shows whether the template trims.
        *earlier, last = conversation.messages
        marked = (*earlier, {**last, "content": f"{last['content']}{end} "})
        conversation = replace(conversation, messages=marked)
    try:
        text = _render(profile, conversation, shows_tools=profile.shows_tools)
    except TemplateError:
        if not (conversation.tools.shown and profile.shows_tools):
            raise
        # A template that describes each parameter itself may fail on a schema that it did not
        # foresee. Then we describe the tools, and still ask for calls in the model's own format.
        text = _render(profile, conversation, shows_tools=False)
    if not conversation.continue_final_message:
        return text
    text, found, rest = text.rpartition(end)
    if not found:
        raise RequestError(
            Param("continue_final_message"), "needs a last message that the template shows"
        )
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


class RenderedChat(NamedTuple):
    ids: list[int]
    text: str  # Special tokens' names that the caller typed are still broken up in it.
    profile: TemplateProfile


def _escape_special_tokens(
    tokenizer: Tokenizer, conversation: Conversation, mark: str, cut: str
) -> Conversation:
    """Puts `mark` all through each special token's name that the caller wrote, and `cut` in each marker."""
    ordinary = [name for name in markers.ALL if name in tokenizer.added]

    def escape(text: str, spared: Sequence[str] = ()) -> str:
        for name in ordinary:
            if name not in spared:
                text = text.replace(name, name[0] + cut + name[1:])
        return tokenizer.special_pattern.sub(lambda name: mark.join(name[0]), text)

    def escape_message(message: Message) -> Any:
        # An assistant's turn may come back with its reasoning in its content, as templates expect.
        spared = (markers.THINK, markers.END_THINK) if message["role"] == "assistant" else ()
        return {
            key: _map_strings(each, partial(escape, spared=spared)) for key, each in message.items()
        }

    return replace(
        conversation,
        messages=tuple(map(escape_message, conversation.messages)),
        tools=replace(conversation.tools, shown=_map_strings(conversation.tools.shown, escape)),
        template_values=_map_strings(conversation.template_values, escape),
        answer_schema=_map_strings(conversation.answer_schema, escape),
    )


def render_and_encode(
    tokenizer: Tokenizer, conversation: Conversation, write_images: Callable[[str], str] = str
) -> RenderedChat:
    """Only the template can write special tokens, or the tokens that mark tools and reasoning.

    A special token's name that the caller wrote is broken up with a random mark before rendering,
    so that the split into special tokens passes over it, and is mended afterwards. A marker that is
    an ordinary token is cut in two, and the text on each side is encoded apart.

    `write_images` replaces the images' marks in the rendered text.
    """
    mark = secrets.token_hex(16)
    cut = secrets.token_hex(16)
    try:
        text = render_chat(tokenizer, _escape_special_tokens(tokenizer, conversation, mark, cut))
    except RecursionError:
        raise RequestError(Param("messages"), "or `tools` are nested too deeply") from None
    ids: list[int] = []
    for piece in write_images(text).split(cut):
        parts = [part.replace(mark, "") for part in tokenizer.special_pattern.split(piece)]
        if ids:
            ids += tokenizer.encode_continuing(parts[0]) + tokenizer.encode_parts(["", *parts[1:]])
        else:
            ids += (
                tokenizer.encode_parts(parts)
                if mark in piece
                else tokenizer.encode_with_specials(piece)
            )
    profile = profile_of(tokenizer, with_tools=bool(conversation.tools.shown))
    return RenderedChat(
        tokenizer.with_bos(ids) if conversation.add_special_tokens else ids, text, profile
    )


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    return render_and_encode(tokenizer, Conversation.of(messages)).ids
