"""The shapes of OpenAI's replies as we give them, for the OpenAPI description."""

from typing import Any, Literal

from jetllama.server.dialects.bodies import Body


class PromptTokensDetails(Body):
    cached_tokens: int


class CompletionTokensDetails(Body):
    reasoning_tokens: int


class Usage(Body):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class _AboutPrompt(Body):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, Any] | None] | None = None


class _Choice(Body):
    index: int
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] | None = None


class _Reply(Body):
    id: str
    created: int
    model: str
    object: str
    system_fingerprint: str
    usage: Usage


class CompletionChoice(_Choice, _AboutPrompt):
    text: str


class CompletionReply(_Reply):
    choices: list[CompletionChoice]


class AssistantMessage(Body):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatReply(_Reply, _AboutPrompt):
    choices: list[ChatChoice]
