"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jetllama.api.request import Logprob
from jetllama.chat.conversation import Conversation
from jetllama.chat.events import Arguments, CallStart, Event, Finish, Reasoning, Text
from jetllama.errors import RequestError
from jetllama.runtime.answers import Answers, Transcript
from jetllama.server.dialects.bodies import FailFastList, LenientInt
from jetllama.server.dialects.dialect import Json, Query, ServedModel
from jetllama.server.dialects.fields import unsupported_fields
from jetllama.server.dialects.openai.bodies import GenerationBody, OpenAIBody
from jetllama.server.dialects.openai.envelope import OpenAIDialect, finite
from jetllama.server.dialects.openai.replies import ChatReply


class ChatMessage(OpenAIBody):
    unsupported = unsupported_fields("function_call", "audio", "prefix", "partial")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[dict[str, Any]] | None = None
    name: str | None = None  # Templates have a place only for a tool's.
    reasoning_content: str | None = None
    reasoning: str | None = None  # Its other name.
    tool_calls: FailFastList[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None  # What another model said in place of content.


class ConversationFields(OpenAIBody):
    """Those that go with `messages`. `Conversation.of` checks them, as it does for Python callers."""

    tools: FailFastList[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(
        self, messages: Sequence[ChatMessage], *, add_special_tokens: bool
    ) -> Conversation:
        options = {name: getattr(self, name) for name in ConversationFields.model_fields}
        plain = [
            dict(each) | ({"content": each.refusal} if each.refusal else {}) for each in messages
        ]
        return Conversation.of(plain, add_special_tokens=add_special_tokens, **options)


class ChatBody(ConversationFields, GenerationBody):
    unsupported = GenerationBody.unsupported

    messages: FailFastList[ChatMessage]
    max_completion_tokens: LenientInt | None = None
    logprobs: bool = False
    top_logprobs: LenientInt = 0


class OpenAIChat(OpenAIDialect):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request_type = ChatBody
    reply_type = ChatReply
    body: ChatBody

    def __init__(self, data: bytes, served: ServedModel) -> None:
        self.body = ChatBody.parse(data)
        super().__init__(served, self.body.model)
        if self.body.top_logprobs and not self.body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", field="top_logprobs")
        self._begun: set[int] = set()  # The answers whose role has been sent.
        self._described_prompt = False

    def field_names(self) -> Mapping[str, str]:
        names = {**super().field_names(), "prompt": "messages", "logprobs": "top_logprobs"}
        if self.body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names

    def query(self) -> Query:
        body = self.body
        own: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        if body.max_completion_tokens is not None:
            own["max_tokens"] = body.max_completion_tokens
        elif body.max_tokens is None:
            own["max_tokens"] = None  # A chat has no limit unless it sets one.
        params = body.params(self.defaults, **own)
        conversation = body.conversation(
            body.messages, add_special_tokens=bool(body.add_special_tokens)
        )
        return Query(prompts=[conversation], params=params, model=body.model, stream=body.stream)

    @property
    def has_logprobs(self) -> bool:
        return self.body.logprobs

    def once(self, answers: Answers) -> Json:
        if self._described_prompt:
            return {}
        self._described_prompt = True
        return self.about_prompt(answers.requests[0])

    def choices(self, events: Sequence[Event], answers: Answers) -> list[Json]:
        if not self.body.stream:
            return self._whole_choices(events)
        is_parsed = answers.requests[0].framing is not None
        shows_tokens = self.body.logprobs or self.body.return_token_ids
        return [
            self._chunk_choice(event)
            for event in events
            if not (is_parsed and isinstance(event, Text) and not event.text and not shows_tokens)
        ]

    def _whole_choices(self, events: Sequence[Event]) -> list[Json]:
        transcript = Transcript()
        transcript.add(events)
        choices = []
        for answer, whole in transcript.completions.items():
            message = whole.message
            if whole.tool_calls and not whole.text:
                message["content"] = None
            text = Text(answer, whole.text, whole.token_ids, whole.logprobs)
            choices.append(self._choice(text, {"message": message}, whole.finish_reason))
        return choices

    def _chunk_choice(self, event: Event) -> Json:
        """Some clients drop the text of a chunk that has a reason, so the reason goes alone."""
        delta: Json = {} if event.answer in self._begun else {"role": "assistant"}
        self._begun.add(event.answer)
        match event:
            case Text():
                return self._choice(event, {"delta": delta | {"content": event.text}}, None)
            case Reasoning():
                delta["reasoning_content"] = event.text
            case CallStart():
                function = {"name": event.name, "arguments": ""}
                call = {
                    "index": event.number,
                    "id": event.id,
                    "type": "function",
                    "function": function,
                }
                delta["tool_calls"] = [call]
            case Arguments():
                delta["tool_calls"] = [
                    {"index": event.number, "function": {"arguments": event.text}}
                ]
            case Finish():
                delta["content"] = ""
        reason = event.reason if isinstance(event, Finish) else None
        return self._choice(Text(event.answer, "", (), ()), {"delta": delta}, reason)

    def _choice(self, tokens: Text, content: Json, reason: str | None) -> Json:
        return {
            "index": tokens.answer,
            **content,
            "logprobs": self._logprobs(tokens.logprobs) if self.body.logprobs else None,
            "finish_reason": reason,
            **({"token_ids": list(tokens.token_ids)} if self.body.return_token_ids else {}),
        }

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        content = []
        for entry in entries:
            top = [self._scored(token, logprob) for token, logprob in entry.top.items()]
            content.append({**self._scored(entry.token, entry.logprob), "top_logprobs": top})
        return {"content": content}

    def _scored(self, token: int, logprob: float) -> Json:
        return {
            "token": self.tokenizer.label(token),
            "logprob": finite(logprob),
            "bytes": list(self.tokenizer.piece(token)) or None,
        }
