"""The request of Anthropic's `/v1/messages`, and the conversation that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from jetllama.chat.content import image_part, text_part, unreadable_part_note
from jetllama.chat.conversation import Conversation
from jetllama.chat.tools import describe_loaded
from jetllama.errors import Param, RequestError, UnsupportedError
from jetllama.server.dialects.bodies import FailFastList, LenientInt, RequestBody
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.fields import note_ignored
from jetllama.server.dialects.sampling_fields import BasicSampling

Content = str | FailFastList[dict[str, Any]]
Tools = dict[str, Json]  # By name, in the shape of chat completions.
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# The client runs these, but only Anthropic's models know what they take.
_WITH_BUILT_IN_SCHEMAS = ("bash_", "text_editor_", "computer_", "memory_", "browser_")
_HOSTED_SEARCH = "tool_search_tool"
_KNOWN_BLOCKS = (
    *("text", "image", "document", "search_result"),
    *("tool_use", "tool_result", "thinking"),
)


class ToolChoice(RequestBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(RequestBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: LenientInt | None = None  # A target, and no limit. Only `max_tokens` is one.
    display: str | None = None


class OutputFormat(RequestBody):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestBody):
    effort: str | None = None
    format: OutputFormat | None = None


class Turn(RequestBody):
    role: Literal["user", "assistant", "system"]
    content: Content
    output_config: OutputConfig = OutputConfig()


def _kind(block: Any) -> str | None:
    return str(block["type"]) if isinstance(block, dict) and "type" in block else None


def _unsupported(block: Any) -> RequestError:
    match block:
        case {"type": "image", "source": {"type": "file"}}:
            return UnsupportedError(
                Param("messages"), "has an image by its file id; send the image itself, as base64"
            )
        case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return UnsupportedError(
                Param("messages"), "has a document that is a PDF or a file; send its text"
            )
    if _kind(block) in _KNOWN_BLOCKS or _kind(block) is None:
        return RequestError(
            Param("messages"), "has a block that lacks a field, or is out of its place"
        )
    return UnsupportedError(
        Param("messages"), f"has a block of type {_kind(block):.60}, which is not supported"
    )


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _loaded(name: str, tools: Tools) -> str:
    return describe_loaded([tools[name]]) if name in tools else f"{name} is no longer available."


def _unpacked(content: Any) -> Iterator[Any]:
    """The blocks, with each document replaced by its title, its context and its own blocks."""
    for block in _blocks(content):
        match block:
            case {
                "type": "document",
                "source": {"type": "text", "data": str(inner)}
                | {"type": "content", "content": str() | list() as inner},
            }:
                about = (block.get("title"), block.get("context"))
                yield from (text_part(each) for each in about if each and isinstance(each, str))
                yield from _blocks(inner)
            case _:
                yield block


def _text_of(content: Any, tools: Tools, *, in_result: bool = False) -> str:
    texts = []
    for block in _unpacked(content):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "search_result", "title": title, "source": source, "content": [*found]}:
                texts.append(f"{title} ({source})\n{_text_of(found, tools)}")
            case (
                {"type": "tool_reference", "tool_name": str(name)}
                | {"type": "tool_addition", "tool": {"name": str(name)}}
                | {"type": "tool_addition", "tool": {"definition": {"name": str(name)}}}
            ):
                texts.append(_loaded(name, tools))
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                texts.append(_loaded(name, {}))
            case {"type": str(kind)} if in_result and kind != "text":
                texts.append(unreadable_part_note(kind))
            case _:
                raise _unsupported(block)
    return "\n".join(texts)


def _part_of(block: Any, tools: Tools, in_result: bool) -> Json:
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return image_part(f"data:;base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return image_part(url)
    return text_part(_text_of([block], tools, in_result=in_result))


def _parts_of(content: Any, tools: Tools, *, in_result: bool = False) -> list[Json]:
    return [_part_of(block, tools, in_result) for block in _unpacked(content)]


def _as_messages(turn: Turn, tools: Tools) -> Iterator[Json]:
    """Each tool result is a message of its own, before the text that came with it."""
    message: Json = {"role": turn.role}
    texts = []
    for block in _blocks(turn.content):
        match turn.role, block:
            case "assistant", {"type": "thinking", "thinking": str(thinking)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + thinking
            case "assistant", {"type": "redacted_thinking"}:
                pass  # Only the model that wrote it could read it.
            case "assistant", {"type": "tool_use", "id": call_id, "name": name}:
                call = {"id": call_id, "function": {"name": name, "arguments": block.get("input")}}
                message.setdefault("tool_calls", []).append(call)
            case "assistant", {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
                note_ignored("hosted tool's block", kind)
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                parts = _parts_of(block.get("content") or "", tools, in_result=True)
                if block.get("is_error") or block.get("status") == "failed":
                    first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
                    parts.insert(0, text_part(f"Error: {first}"))
                yield {"role": "tool", "tool_call_id": call_id, "content": parts}
            case _:
                texts.append(block)
    if texts or turn.role == "assistant" or (turn.role == "user" and not turn.content):
        yield message | {"content": _parts_of(texts, tools)}


def _is_function(tool: Json) -> bool:
    """A hosted tool is left out, since only the vendor's servers could run it."""
    kind = _kind(tool) if tool.get("type") else "custom"
    if str(kind).startswith(_WITH_BUILT_IN_SCHEMAS):
        raise UnsupportedError(
            Param("tools"), f"has one of type {kind!r:.60}; send it with an `input_schema`"
        )
    if kind != "custom":
        note_ignored("hosted tool", kind)
    return kind == "custom"


def _as_chat_tool(tool: Json) -> Json:
    return {"type": "function", "function": {**tool, "parameters": tool.get("input_schema")}}


class CountBody(RequestBody):
    """The request of `/v1/messages/count_tokens`."""

    model: str | None = None
    messages: FailFastList[Turn]
    system: Content = ""
    tools: FailFastList[dict[str, Any]] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    context_management: dict[str, Any] | None = None  # We never edit the context.

    @property
    def answer_schema(self) -> Json | None:
        return self.output_config.format.content if self.output_config.format else None

    def _functions(self) -> list[Json]:
        """Those of `tools` that the client runs, after the changes that system turns have made."""
        tools = list(filter(_is_function, self.tools))
        removed = set()
        for turn in self.messages:
            for block in _blocks(turn.content) if turn.role == "system" else ():
                match block:
                    case {
                        "type": "tool_addition",
                        "tool": {"definition": {"name": str(name)} as tool},
                    }:
                        tools = [each for each in tools if each.get("name") != name]
                        tools += filter(_is_function, [{**tool, "defer_loading": True}])
                        removed.discard(name)
                    case {"type": "tool_addition", "tool": {"name": str(name)}}:
                        removed.discard(name)
                    case {"type": "tool_removal", "tool": {"name": str(name)}}:
                        removed.add(name)
        return [tool for tool in tools if str(tool.get("name")) not in removed]

    def _chat_tool_choice(self) -> str | Json:
        choice = self.tool_choice
        named = [tool for tool in self.tools if choice.name and tool.get("name") == choice.name]
        if not all(map(_is_function, named)):
            raise UnsupportedError(
                Param("tool_choice"),
                f"forces the hosted tool {choice.name!r:.60}, which this server cannot run",
            )
        return _CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}}

    def conversation(self) -> Conversation:
        """A last turn that is the assistant's is a prefill."""
        functions = self._functions()
        by_name = {str(tool.get("name")): _as_chat_tool(tool) for tool in functions}
        system = [{"role": "system", "content": _text_of(self.system, {})}] if self.system else []
        messages = [message for turn in self.messages for message in _as_messages(turn, by_name)]
        efforts = [
            self.output_config.effort,
            *(turn.output_config.effort for turn in self.messages),
        ]
        thinks = {"enable_thinking": self.thinking.type != "disabled"}
        conversation = Conversation.of(
            [*system, *messages] if messages else [],
            tools=list(map(_as_chat_tool, functions)),
            tool_choice=self._chat_tool_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=thinks | self.chat_template_kwargs,
            reasoning_effort=next(filter(None, reversed(efforts)), None),
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )
        # With the hosted search left out, nothing could load a tool, so all are shown.
        if not any(str(_kind(tool)).startswith(_HOSTED_SEARCH) for tool in self.tools):
            deferred = [tool["name"] for tool in functions if tool.get("defer_loading")]
            conversation = conversation.deferring(deferred)
        return conversation.with_answer_schema(self.answer_schema)


class MessagesBody(BasicSampling, CountBody):  # type: ignore[misc, valid-type]
    max_tokens: LenientInt
    stream: bool = False
    stop_sequences: FailFastList[str] = Field(default_factory=list)
