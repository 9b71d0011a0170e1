"""The request of OpenAI's `/v1/responses`, and the chat messages that its items stand for."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from jetllama.errors import RequestError, UnsupportedError
from jetllama.server.dialects.bodies import Items, Whole
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.openai_bodies import BasicSampling, OpenAIBody


class TextFormat(OpenAIBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # Always so.
    content: dict[str, Any] = Field(default={}, alias="schema")

    def as_schema(self) -> Json | None:
        return {"json_schema": self.content, "json_object": {"type": "object"}}.get(self.type)


class TextOptions(OpenAIBody):
    format: TextFormat = TextFormat()
    verbosity: str | None = None  # A hint, which no model here takes.


class ReasoningOptions(OpenAIBody):
    effort: str | None = None
    summary: str | None = None  # The reasoning itself is given instead.


class ResponsesBody(BasicSampling):
    meaningful = ("store", "metadata")

    model: str | None = None
    input: str | Items[dict[str, Any]] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False
    stream_options: OpenAIBody | None = None
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: Whole | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: Items[Literal["reasoning.encrypted_content"]] | None = None  # Ours is not encrypted.
    truncation: Literal["disabled", "auto"] = "disabled"  # Either way, too much input is refused.
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0


def as_chat_tool(tool: Any) -> Any:
    """Chat nests a function's fields. The same goes for a `tool_choice`."""
    match tool:
        case {"type": "function"}:
            return {"type": "function", "function": tool}
        case {"type": "allowed_tools", "tools": [*tools]}:
            return {"allowed_tools": {**tool, "tools": list(map(as_chat_tool, tools))}}
    return tool


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError("`input` has content that is neither a string nor a list of parts")
    texts = []
    for part in content:
        match part:
            case {
                "type": "input_text" | "output_text" | "reasoning_text" | "summary_text",
                "text": str(text),
            }:
                texts.append(text)
            case {"type": str(kind)}:
                raise UnsupportedError(
                    f"`input` has a part of type {kind[:60]}; only text is supported"
                )
            case _:
                raise RequestError("`input` has a part with no `type`")
    return "\n".join(texts)


def as_messages(items: Iterable[Json]) -> list[Json]:
    """A run of reasoning, text and calls is one turn of the assistant's."""
    messages: list[Json] = []

    def turn(*lacking: str) -> Json:
        """The assistant's last turn if it has none of these yet, or else a new one."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, lacking)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.get("type") or "message", item:
            case "message", {"role": "assistant", "content": content}:
                turn("content")["content"] = _text_of(content)
            case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _text_of(content)})
            case "reasoning", _:
                text = _text_of(item.get("content") or item.get("summary") or "")
                turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = text
            case "function_call", {"call_id": call_id}:
                turn().setdefault("tool_calls", []).append({"id": call_id, "function": item})
            case "function_call_output", {"call_id": call_id, "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": _text_of(output)}
                )
            case "message" | "function_call" | "function_call_output" as kind, _:
                raise RequestError(f"`input` has an item of type {kind} that lacks a field")
            case kind, _:
                raise UnsupportedError(
                    f"`input` has an item of type {kind!s:.60}, which is not supported"
                )
    return messages
