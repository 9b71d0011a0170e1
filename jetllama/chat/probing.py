"""Learns what a chat template does by rendering test conversations, not reading its source."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jetllama.api.request import AnswerFormat
from jetllama.chat.conversation import Message
from jetllama.chat.jinja import ChatTemplate, TemplateError
from jetllama.chat.parser import AnswerParser
from jetllama.chat.profile import (
    PROBE_NAME,
    PROBE_SCHEMA,
    PROBE_TOOLS,
    ReasoningField,
    TemplateProfile,
)
from jetllama.chat.reasoning_formats import REASONING_FORMATS, ReasoningFormat
from jetllama.chat.tool_formats import TOOL_FORMATS, ToolFormat
from jetllama.chat.tools import ToolSet
from jetllama.grammar.schemas import Schema
from jetllama.grammar.spec import ToolSchema

_SYSTEM, _USER, _ASSISTANT = (
    {"role": role, "content": "zq"} for role in ("system", "user", "assistant")
)
_SHORT_ID = "a1b2c3d4e"
_LONG_ID = "call_0123456789abcdef01234567"
# Arguments that are hard to write. If these survive a render and a parse, any will.
_AWKWARD_ARGUMENTS = {"text": 'It\'s "7",\nor so.', "count": 7, "flags": [True, False]}
# A template that prints a whole list of parts, and does not read it, escapes this line break.
_TWO_LINES = "zq\nthought"
_PROBE_TOOL_SET = ToolSet(
    PROBE_TOOLS, (ToolSchema(PROBE_NAME, json.dumps(PROBE_SCHEMA), strict=False),)
)


def _call(
    arguments: Any = _AWKWARD_ARGUMENTS,
    content: str | None = "",
    ids: Sequence[str] = (_SHORT_ID,),
) -> Message:
    function = {"name": PROBE_NAME, "arguments": arguments}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _result(call_id: str = _SHORT_ID) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": "zq"}


def _rendered(
    profile: TemplateProfile,
    messages: Sequence[Message],
    tools: Sequence[Any] = (),
    values: Mapping[str, Any] | None = None,
    *,
    add_generation_prompt: bool = True,
) -> str:
    """The rendered prompt, or "" if the template fails."""
    try:
        return profile.render(
            messages, tools, values or {}, add_generation_prompt=add_generation_prompt
        )
    except TemplateError:
        return ""


def _rendered_turn(profile: TemplateProfile, turn: Message) -> str:
    """The text of an assistant's turn, from where plain content would begin."""
    plain, own = (
        _rendered(profile, [_USER, each], PROBE_TOOLS, add_generation_prompt=False)
        for each in (_ASSISTANT, turn)
    )
    start = next((offset for offset, (a, b) in enumerate(zip(plain, own)) if a != b), len(own))
    return own[start:]


def _arguments_in(text: str, tool_format: ToolFormat) -> str | None:
    """The arguments of the probe call in `text`, or None if it has none in this format."""
    trigger = tool_format.trigger(_PROBE_TOOL_SET, beside_schema=False)
    answer_format = AnswerFormat(call_trigger=trigger, tool_format=tool_format.name)
    property_types = Schema(PROBE_SCHEMA, strict=False).property_types()
    parser = AnswerParser(answer_format, {PROBE_NAME: property_types})
    _, _, calls = parser.push(text, last=True)
    names = [call["function"]["name"] for call in calls if "id" in call]
    arguments = "".join(call["function"]["arguments"] for call in calls)
    return arguments if parser.made_calls and names == [PROBE_NAME] else None


def _detect_tool_format(profile: TemplateProfile) -> ToolFormat | None:
    """The format in which the template renders calls, or else the one that it prompts for."""
    # Some templates render a call only if it has no content, or has its arguments as a string.
    turns = [
        _call(each, content) for content in ("", None) for each in ({"count": 7}, '{"count": 7}')
    ]
    written = [text for turn in turns if PROBE_NAME in (text := _rendered_turn(profile, turn))]
    for tool_format in TOOL_FORMATS.values():
        if any(_arguments_in(text, tool_format) is not None for text in written):
            return tool_format
    prompt = "" if written else _rendered(profile, [_USER], PROBE_TOOLS)
    marked = (each for each in TOOL_FORMATS.values() if each.marker and each.marker in prompt)
    return next(marked, None)


def _round_trips(text: str, tool_format: ToolFormat) -> bool:
    try:
        return bool(json.loads(_arguments_in(text, tool_format) or "") == _AWKWARD_ARGUMENTS)
    except ValueError:
        return False


def _with_tool_traits(profile: TemplateProfile) -> TemplateProfile:
    if (tool_format := _detect_tool_format(profile)) is None:
        return profile
    shows_tools = profile.keeps([_USER], with_tools=True)

    def keeps(*messages: Message) -> bool:
        return profile.keeps([_USER, *messages], with_tools=shows_tools)

    known = replace(profile, tool_format=tool_format, has_own_format=True, shows_tools=shows_tools)
    written = _rendered_turn(profile, _call())
    if not (_round_trips(written, tool_format) and keeps(_call(), _result(), _call(), _result())):
        return replace(known, shows_results=keeps(_ASSISTANT, _result(), _ASSISTANT))
    other_id = _SHORT_ID[::-1]
    return replace(
        known,
        shows_calls=True,
        shows_results=True,
        needs_short_ids=not keeps(_call(ids=[_LONG_ID]), _result(_LONG_ID)),
        takes_parallel_calls=keeps(_call(ids=[_SHORT_ID, other_id]), _result(), _result(other_id)),
        keeps_text_beside_calls=all(
            keeps(_call(content="zq"), _result(), *later) for later in ([], [_ASSISTANT, _USER])
        ),
        call_prefix=written.partition(PROBE_NAME)[0],
    )


def _with_turn_traits(profile: TemplateProfile) -> TemplateProfile:
    def keeps(*conversations: Sequence[Message]) -> bool:
        return all(
            profile.keeps(messages, with_tools=with_tools)
            for messages in conversations
            for with_tools in {False, profile.shows_tools}
        )

    system, user, assistant = _SYSTEM, _USER, _ASSISTANT
    return replace(
        profile,
        keeps_system=keeps([system, user], [system, user, assistant]),
        keeps_several_systems=keeps([system, system, user]),
        keeps_later_system=keeps([user, system], [system, user, assistant, system, user]),
        needs_user_first=not keeps([assistant, user], [assistant]),
        alternates=not keeps([user, user], [user, assistant, assistant, user]),
    )


def _rendered_with_reasoning(profile: TemplateProfile) -> str:
    """A plain question, an answer that had reasoning, and a call that had, with thinking on and off."""
    reasoning = {"reasoning_content": _TWO_LINES}
    conversations: list[list[Message]] = [
        [_USER],
        [_USER, {**_ASSISTANT, **reasoning}],
        [_USER, {**_call(), **reasoning}, _result()],
    ]
    switches = [dict.fromkeys(["enable_thinking", "thinking"], on) for on in (True, False)]
    return "".join(_rendered(profile, each, (), on) for each in conversations for on in switches)


def _strips_reasoning(profile: TemplateProfile, form: ReasoningFormat) -> bool:
    past = {**_ASSISTANT, "content": f"{form.start}Hm.{form.end}zq-answer"}
    text = _rendered(profile, [_USER, past, _USER])
    return "zq-answer" in text and form.end not in text


def _with_reasoning_traits(profile: TemplateProfile) -> TemplateProfile:
    tried = (replace(profile, reasoning_field=field) for field in ReasoningField)
    profile = next(
        (each for each in tried if _TWO_LINES in _rendered_with_reasoning(each)), profile
    )
    text = _rendered_with_reasoning(profile)
    forms = (
        form
        for form in REASONING_FORMATS.values()
        if form.is_in(text) or _strips_reasoning(profile, form)
    )
    return replace(profile, reasoning_format=next(forms, None))


def _with_content_traits(profile: TemplateProfile) -> TemplateProfile:
    def shows(content: Any) -> bool:
        return _TWO_LINES in _rendered(profile, [{**_USER, "content": content}])

    takes_parts = shows([{"type": "text", "text": "zq"}, {"type": "text", "text": _TWO_LINES}])
    return replace(
        profile, takes_parts=takes_parts, needs_parts=takes_parts and not shows(_TWO_LINES)
    )


@lru_cache(maxsize=32)
def probe(template: ChatTemplate) -> TemplateProfile:
    profile = TemplateProfile(template)
    if not _rendered(profile, [_USER]):
        profile = replace(profile, needs_list_of_tools=True)
    profile = _with_content_traits(profile)
    if not _rendered(profile, [_USER, {**_ASSISTANT, "content": ""}, _USER]):
        profile = replace(profile, needs_text_in_answers=True)
    return _with_turn_traits(_with_tool_traits(_with_reasoning_traits(profile)))
