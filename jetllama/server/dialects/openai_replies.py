"""The shapes of OpenAI's replies as we give them, for the OpenAPI description."""

from typing import Any, Literal

from jetllama.server.dialects.bodies import Body


class PromptTokensDetails(Body):
    cached_tokens: int


class Usage(Body):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _Choice(Body):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length"]


class _Reply(Body):
    id: str
    created: int
    model: str
    object: str
    usage: Usage


class CompletionChoice(_Choice):
    text: str


class CompletionReply(_Reply):
    choices: list[CompletionChoice]


class AssistantMessage(Body):
    role: Literal["assistant"]
    content: str


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatReply(_Reply):
    choices: list[ChatChoice]
