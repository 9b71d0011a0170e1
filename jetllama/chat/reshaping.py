"""Rewrites whatever a chat template would drop or refuse as turns that it keeps."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from jetllama.chat.conversation import Conversation, Message
from jetllama.chat.profile import TemplateProfile, leading_system_count
from jetllama.chat.results import with_results_paired
from jetllama.chat.tool_formats import ToolFormat
from jetllama.tokenization import markers

_SHORT_ID_LENGTH = 9
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "its value"}}
_TOOL_INSTRUCTIONS = """\
You can call these functions:
{functions}

To call one, write:
{example}
Its result will come in the next message. If no function is needed, just answer."""
_SCHEMA_INSTRUCTIONS = "Give your answer as JSON that fits this schema:\n{schema}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _turn(role: str, content: str = "") -> Message:
    return {"role": role, "content": content}


def _merged(first: Message, second: Message) -> Message:
    """Merges two turns' texts into one turn, with the role and the calls of the second."""
    texts = {
        key: "\n\n".join(filter(None, [first.get(key), second.get(key)]))
        for key in ("content", "reasoning_content")
        if key in first or key in second
    }
    return {**second, **texts}


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _with_calls_as_text(message: Message, tool_format: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = tool_format.write([call["function"] for call in message["tool_calls"]])
    gap = "\n" if tool_format.after_text is None else tool_format.after_text
    return {
        **_without_calls(message),
        "content": gap.join(filter(None, [message["content"], calls])),
    }


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Turns each run of tool results into one user turn."""
    turns: list[Message] = []
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            start, end = markers.TOOL_RESPONSE, markers.END_TOOL_RESPONSE
            turns.append(_turn("user", "\n".join(f"{start}\n{m['content']}\n{end}" for m in run)))
        else:
            turns += run
    return turns


def _with_text_apart_from_calls(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield _without_calls(message)
            yield {**_turn("assistant"), "tool_calls": message["tool_calls"]}
        else:
            yield message


def _with_one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """A turn with several calls becomes a turn for each, with its result after it."""
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        between = []  # Turns that came before the results, and now follow them.
        for call in message["tool_calls"]:
            yield {**message, "tool_calls": [call]}
            message = _turn("assistant")
            while rest and rest[0]["role"] != "tool" and "tool_calls" not in rest[0]:
                between.append(rest.popleft())
            if rest and rest[0]["role"] == "tool":
                yield rest.popleft()
        yield from between


def _with_short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        if len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum():
            return call_id
        digest = hashlib.sha256(_json(call_id).encode(errors="replace")).hexdigest()
        return digest[:_SHORT_ID_LENGTH]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [{**call, "id": short(call["id"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _with_tool_use(profile: TemplateProfile, messages: Sequence[Message]) -> list[Message]:
    """Rewrites tool calls and results in a form that the template renders."""
    turns = with_results_paired(messages)
    if not profile.takes_parallel_calls:
        turns = list(_with_one_call_a_turn(turns))
    if not profile.keeps_text_beside_calls and profile.tool_format.after_text is None:
        turns = list(_with_text_apart_from_calls(turns))
    if profile.needs_short_ids:
        turns = list(map(_with_short_ids, turns))
    if not profile.shows_calls:
        turns = [_with_calls_as_text(each, profile.tool_format) for each in turns]
    # No template expects a result before anyone has spoken.
    spoken = (n for n, each in enumerate(turns) if each["role"] in ("user", "assistant"))
    as_text = next(spoken, len(turns)) if profile.shows_results else len(turns)
    return [*_with_results_as_text(turns[:as_text]), *turns[as_text:]]


def _with_instructions(messages: Sequence[Message], text: str) -> list[Message]:
    """Adds `text` to the last of the leading system messages, or as a new system message."""
    system_count = leading_system_count(messages)
    last = max(system_count - 1, 0)
    added = _turn("system", text)
    return [
        *messages[:last],
        _merged(messages[last], added) if system_count else added,
        *messages[system_count:],
    ]


def _with_schema(conversation: Conversation, messages: list[Message]) -> list[Message]:
    """Adds the schema after the last question, so that the prefix before it stays cached."""
    text = _SCHEMA_INSTRUCTIONS.format(schema=_json(conversation.answer_schema))
    finished = messages[:-1] if conversation.continue_final_message else messages
    questions = [n for n, each in enumerate(finished) if each["role"] == "user"]
    if not questions:
        return _with_instructions(messages, text)
    last = questions[-1]
    return [*messages[:last], _merged(messages[last], _turn("user", text)), *messages[last + 1 :]]


def _with_roles(profile: TemplateProfile, messages: Sequence[Message]) -> list[Message]:
    """Gives the user's role to each message whose own role the template would not keep there."""
    system_count = leading_system_count(messages)
    leading = list(messages[:system_count])
    if system_count > 1 and not profile.keeps_several_systems:
        leading = [_turn("system", "\n\n".join(each["content"] for each in leading))]
    if not profile.keeps_system:
        leading = [{**each, "role": "user"} for each in leading]
    kept = {"assistant", "tool", "system"} if profile.keeps_later_system else {"assistant", "tool"}
    later = [
        each if each["role"] in kept else {**each, "role": "user"}
        for each in messages[system_count:]
    ]
    turns = [*leading, *later]
    first = leading_system_count(turns)
    if profile.needs_user_first and (first == len(turns) or turns[first]["role"] != "user"):
        turns.insert(first, _turn("user"))
    return turns


def _with_alternating_roles(messages: Sequence[Message]) -> list[Message]:
    """Merges neighbouring turns that have the same role. Calls and results count as no turn.

    If only calls and results separate two turns of one role, the other role gets an empty turn.
    """
    turns: list[Message] = []
    last_speaker = None
    for message in messages:
        role = message["role"]
        speaks = role in ("user", "assistant") and "tool_calls" not in message
        if turns and turns[-1]["role"] == role == last_speaker and "tool_calls" not in turns[-1]:
            turns[-1] = _merged(turns[-1], message)
            last_speaker = role if speaks else "user"
            continue
        if speaks and role == last_speaker:
            turns.append(_turn("assistant" if role == "user" else "user"))
        turns.append(message)
        last_speaker = role if speaks else last_speaker
    return turns


def _as_transcript(profile: TemplateProfile, messages: Sequence[Message]) -> list[Message]:
    turns = [_with_calls_as_text(each, profile.tool_format) for each in messages]
    return [_turn("user", "\n\n".join(f"{each['role']}: {each['content']}" for each in turns))]


def reshape(
    profile: TemplateProfile, conversation: Conversation, *, shows_tools: bool
) -> list[Message]:
    """Rewrites the messages so that the template drops nothing, and only where that is needed.

    Unless the template `shows_tools`, the tools are described in the system message.
    """
    messages = list(conversation.messages)
    if conversation.answer_schema is not None:
        messages = _with_schema(conversation, messages)
    messages = _with_tool_use(profile, messages)
    tools = conversation.tools.shown
    if tools and not shows_tools:
        functions = "\n".join(_json(tool["function"]) for tool in tools)
        example = profile.tool_format.write([_EXAMPLE_CALL])
        text = _TOOL_INSTRUCTIONS.format(functions=functions, example=example)
        messages = _with_instructions(messages, text)

    def candidates() -> Iterator[list[Message]]:
        # A template may move the system message to the last turn only if nothing else was
        # rewritten. An agent's conversation therefore keeps its order and its cached prefix.
        is_untouched = messages == list(conversation) and not any(map(profile.drops_text, messages))
        if profile.keeps_system or not leading_system_count(messages) or is_untouched:
            yield messages
        with_roles = _with_roles(profile, messages)
        yield _with_alternating_roles(with_roles) if profile.alternates else with_roles
        yield _as_transcript(profile, messages)

    def is_kept(candidate: list[Message]) -> bool:
        return profile.keeps(
            candidate,
            with_tools=bool(tools) and shows_tools,
            values=conversation.template_values,
            add_generation_prompt=conversation.add_generation_prompt,
        )

    # If the template keeps no candidate, rendering the messages will show the caller why.
    return next(filter(is_kept, candidates()), messages)
