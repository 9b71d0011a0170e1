"""The request of OpenAI's `/v1/responses`, and the chat messages that its items stand for."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from jetllama.chat.content import image_part, text_part, unreadable_part_note
from jetllama.chat.tools import describe_loaded
from jetllama.errors import Param, RequestError, UnsupportedError
from jetllama.server.dialects.bodies import FailFastList, LenientInt, RequestBody
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.fields import note_ignored
from jetllama.server.dialects.openai.bodies import NamedSchema
from jetllama.server.dialects.responses.tools import (
    CUSTOM_INPUT,
    TOOL_SEARCH,
    function_name,
    offered_tools,
)
from jetllama.server.dialects.sampling_fields import BasicSampling

# Records of what a hosted tool did, in a conversation that began at another server.
_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)
_NOT_SAID = ("additional_tools", "configuration_update")  # These change the request's settings.


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    def as_schema(self) -> Json | None:
        return {"json_schema": self.described(), "json_object": {"type": "object"}}.get(self.type)

    def echoed(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True) | {"name": self.name or "", "strict": True}


class TextOptions(RequestBody):
    format: TextFormat = TextFormat()


class ReasoningOptions(RequestBody):
    effort: str | None = None
    summary: str | None = None  # The reasoning itself is given instead.
    context: str | None = None  # The template decides which past reasoning is shown.


class ResponsesBody(BasicSampling):  # type: ignore[misc, valid-type]
    model: str | None = None
    input: str | FailFastList[dict[str, Any]] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False
    stream_options: RequestBody | None = None
    tools: FailFastList[dict[str, Any]] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: LenientInt | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # We encrypt nothing and host no tools, so there is nothing more to include.
    include: FailFastList[str] = Field(default_factory=list)
    truncation: Literal["disabled", "auto"] = "disabled"  # Either way, too much input is refused.
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    # These are only sent back.
    max_tool_calls: LenientInt | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


def effort_of(body: ResponsesBody, items: Iterable[Json]) -> str | None:
    effort = body.reasoning.effort
    for item in items:
        match item:
            case {"type": "configuration_update", "reasoning": {"effort": str(effort)}}:
                pass
    return effort


def _text_of(content: Any, *, in_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(
            Param("input"), "has content that is neither a string nor a list of parts"
        )
    texts = []
    for part in content:
        match part:
            case {
                "type": "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text",
                "text": str(text),
            } | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if in_result:
                texts.append(unreadable_part_note(kind))
            case {"type": "input_image", "file_id": str()}:
                raise UnsupportedError(
                    Param("input"), "has an image by its file id; send it as a data URL"
                )
            case {"type": "input_image"}:
                raise RequestError(
                    Param("input"),
                    "has an input_image that lacks an `image_url`, or is out of its place",
                )
            case {"type": str(kind)}:
                raise UnsupportedError(
                    Param("input"),
                    f"has a part of type {kind[:60]}; only text and images are supported",
                )
            case _:
                raise RequestError(Param("input"), "has a part with no `type`")
    return "\n".join(texts)


def _content_of(content: Any, *, in_result: bool = False) -> str | list[Json]:
    """Content that may have images, as chat completions spell it."""

    def as_chat_part(part: Any) -> Json:
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                return image_part(url)
        return text_part(_text_of([part], in_result=in_result))

    return list(map(as_chat_part, content)) if isinstance(content, list) else _text_of(content)


def _as_call(kind: str, item: Json) -> Json:
    name = TOOL_SEARCH if kind == "tool_search_call" else function_name(item)
    is_custom = kind == "custom_tool_call"
    arguments = {CUSTOM_INPUT: item.get("input", "")} if is_custom else item.get("arguments")
    return {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}


def _as_result(item: Json, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}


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
        kind = str(item.get("type") or "message")
        match kind, item:
            case "message", {"role": "assistant", "content": content}:
                turn("content")["content"] = _text_of(content)
            case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
                messages.append({"role": role, "content": _content_of(content)})
            case "agent_message", {"author": author, "content": content}:
                text = _text_of(content, in_result=True)
                messages.append({"role": "user", "content": f"From {author}:\n{text}"})
            case "reasoning", _:
                if text := _text_of(item.get("content") or item.get("summary") or ""):
                    turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = text
            case ("function_call" | "custom_tool_call", {"name": str()}) | ("tool_search_call", _):
                turn().setdefault("tool_calls", []).append(_as_call(kind, item))
            case "function_call_output" | "custom_tool_call_output", {"output": output}:
                messages.append(_as_result(item, _content_of(output, in_result=True)))
            case "tool_search_output", _:
                found = [tool.chat_tool for tool in offered_tools(item.get("tools"))]
                messages.append(_as_result(item, describe_loaded(found)))
            case _ if kind in _HOSTED_ITEMS:
                note_ignored("hosted tool's item", kind)
            case _ if kind in _NOT_SAID:
                pass
            case _ if kind.startswith(("message", "agent_message", "function_call", "custom_tool")):
                raise RequestError(
                    Param("input"), f"has an item of type {kind:.60} that lacks a field"
                )
            case _:
                raise UnsupportedError(
                    Param("input"), f"has an item of type {kind:.60}, which is not supported"
                )
    return messages
