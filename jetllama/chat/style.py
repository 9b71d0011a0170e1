"""What a chat template knows of tools and reasoning, and how the rest is made up for it."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

from jetllama.chat.conversation import Message
from jetllama.chat.tool_formats import Hermes, Llama, Mistral, ToolFormat
from jetllama.tokenization import markers

_MISTRAL_ID_LENGTH = 9
_INSTRUCTIONS = f"""\
You can call these functions:
%s

To call one, write:
{markers.TOOL_CALL}
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
{markers.END_TOOL_CALL}
Its result will come in the next message. If no function is needed, just answer."""


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_calls_as_text(message: Message) -> Message:
    calls = [
        f"{markers.TOOL_CALL}\n{_json(call['function'])}\n{markers.END_TOOL_CALL}"
        for call in message.get("tool_calls", ())
    ]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_result_as_text(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    text = f"{markers.TOOL_RESPONSE}\n{message['content']}\n{markers.END_TOOL_RESPONSE}"
    return {"role": "user", "content": text}


def _joined(messages: Sequence[Message], pairs: Collection[tuple[str, str]]) -> list[Message]:
    """Adds a message's content to the one before it, wherever their roles are one of `pairs`."""
    joined: list[Message] = []
    for message in messages:
        if joined and (joined[-1]["role"], message["role"]) in pairs:
            joined[-1] = {
                **joined[-1],
                "content": f"{joined[-1]['content']}\n\n{message['content']}",
            }
        else:
            joined.append(message)
    return joined


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """A turn with several calls becomes a turn for each, with its result after it."""
    rest = deque(messages)
    split: list[Message] = []
    while rest:
        message = rest.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        order = {call["id"]: place for place, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for place, call in enumerate(calls):
            split += [{**message, "tool_calls": [call]}, *results[place : place + 1]]
        split += results[len(calls) :]
    return split


def _with_short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        if len(call_id) == _MISTRAL_ID_LENGTH and call_id.isalnum():
            return call_id
        digest = hashlib.sha256(_json(call_id).encode(errors="replace")).hexdigest()
        return digest[:_MISTRAL_ID_LENGTH]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [{**call, "id": short(call["id"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


@dataclass(frozen=True)
class Style:
    tool_format: ToolFormat
    shows_tools: bool  # If not, it is told of them in plain words, and writes Hermes's tags.
    shows_calls: bool
    takes_system: bool
    reasons: bool
    alternates: bool  # Whether it refuses two turns of the user's in a row.

    def generic(self) -> "Style":
        """For the same template, as if it knew nothing of tools."""
        return replace(self, tool_format=Hermes(), shows_tools=False, shows_calls=False)

    def adapt(self, messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
        """Messages that the template will take, and in which it will drop no tool, call or result."""
        adapted = list(messages)
        if isinstance(self.tool_format, Mistral):
            adapted = list(map(_with_short_ids, adapted))
        if isinstance(self.tool_format, Llama):
            adapted = _one_call_a_turn(adapted)
        if not self.shows_calls:
            adapted = list(map(_with_calls_as_text, adapted))
        if not self.shows_tools:
            adapted = list(map(_with_result_as_text, adapted))
        if tools and not self.shows_tools:
            text = _INSTRUCTIONS % "\n".join(_json(tool["function"]) for tool in tools)
            after_system = len(list(takewhile(lambda each: each["role"] == "system", adapted)))
            adapted.insert(after_system, {"role": "system", "content": text})
        if not self.takes_system and (tools or self.alternates):
            adapted = [{**m, "role": "user"} if m["role"] == "system" else m for m in adapted]
        pairs = [("system", "system")] if tools or self.alternates else []
        if self.alternates:
            pairs += [("user", "user"), ("tool", "user")]
        return _joined(adapted, pairs)


def _own_format(template: str) -> ToolFormat | None:
    if not re.search(r"\btools\b", template):
        return None
    if markers.MISTRAL_CALLS in template and "[ARGS]" not in template:
        return Mistral()
    if markers.TOOL_CALL in template and "<function=" not in template:
        return Hermes()
    return Llama() if "ipython" in template and '"parameters"' in template else None


@lru_cache(maxsize=8)
def style_of(template: str, *, takes_system: bool) -> Style:
    own = _own_format(template)
    return Style(
        tool_format=own or Hermes(),
        shows_tools=own is not None,
        shows_calls=own is not None and "tool_calls" in template,
        takes_system=takes_system,
        reasons=markers.END_THINK in template,
        alternates="must alternate" in template,
    )
