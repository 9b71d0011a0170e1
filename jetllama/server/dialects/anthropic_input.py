"""The request of Anthropic's `/v1/messages`, and the conversation that it stands for."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from jetllama.chat.conversation import Conversation
from jetllama.errors import RequestError, UnsupportedError
from jetllama.server.dialects.bodies import Items, Whole
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.openai_bodies import BasicSampling, OpenAIBody

Content = str | Items[dict[str, Any]]
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Turn(OpenAIBody):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(OpenAIBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(OpenAIBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Whole | None = None  # A target, and no limit. Only `max_tokens` is one.
    display: str | None = None


class OutputFormat(OpenAIBody):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputConfig(OpenAIBody):
    effort: str | None = None
    format: OutputFormat | None = None


def _unsupported(block: Any) -> RequestError:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind in ("text", "tool_use", "tool_result", "thinking", None):
        return RequestError("`messages` has a block that lacks a field, or is out of its place")
    return UnsupportedError(f"`messages` has a block of type {kind!s:.60}, which is not supported")


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _text_of(content: Any) -> str:
    texts = []
    for block in _blocks(content):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case _:
                raise _unsupported(block)
    return "\n".join(texts)


def _as_messages(turn: Turn) -> Iterator[Json]:
    """Each tool result is a message of its own, before the text that came with it."""
    message: Json = {"role": turn.role}
    texts = []
    has_results = False
    for block in _blocks(turn.content):
        match turn.role, block:
            case "assistant", {"type": "thinking", "thinking": str(thinking)}:
                message["reasoning_content"] = thinking
            case "assistant", {"type": "redacted_thinking"}:
                pass  # Only the model that wrote it could read it.
            case "assistant", {"type": "tool_use", "id": call_id, "name": name, "input": arguments}:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                message.setdefault("tool_calls", []).append(call)
            case "user", {"type": "tool_result", "tool_use_id": call_id}:
                has_results = True
                text = _text_of(block.get("content") or "")
                if block.get("is_error"):
                    text = f"Error: {text}"
                yield {"role": "tool", "tool_call_id": call_id, "content": text}
            case _:
                texts.append(block)
    if texts or not has_results:
        yield message | {"content": _text_of(texts)}


def _as_chat_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        return tool  # A hosted one, which is refused by its type.
    return {"type": "function", "function": {**tool, "parameters": tool.get("input_schema")}}


class CountBody(OpenAIBody):
    """The request of `/v1/messages/count_tokens`."""

    model: str | None = None
    messages: Items[Turn]
    system: Content = ""
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    context_management: dict[str, Any] | None = None  # We never edit the context.

    def conversation(self) -> Conversation:
        """A last turn that is the assistant's is a prefill."""
        system = [{"role": "system", "content": _text_of(self.system)}] if self.system else []
        messages = [message for turn in self.messages for message in _as_messages(turn)]
        choice = self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        thinks = {"enable_thinking": self.thinking.type != "disabled"}
        return Conversation.of(
            [*system, *messages] if messages else [],
            tools=list(map(_as_chat_tool, self.tools)),
            tool_choice=_CHOICES.get(choice.type) or named,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            chat_template_kwargs=thinks | self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )


class MessagesBody(BasicSampling, CountBody):
    max_tokens: Whole
    stream: bool = False
    stop_sequences: Items[str] = Field(default_factory=list)
