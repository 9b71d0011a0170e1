"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jetllama.api.outputs import Completion, Delta, Logprob
from jetllama.chat.conversation import Conversation
from jetllama.errors import Param, RequestError
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server.dialects.bodies import FailFastList, LenientInt, RequestBody
from jetllama.server.dialects.dialect import Json, ServedModel
from jetllama.server.dialects.fields import unsupported_fields
from jetllama.server.dialects.openai.bodies import GenerationBody
from jetllama.server.dialects.openai.envelope import OpenAIDialect, finite
from jetllama.server.dialects.openai.replies import ChatReply

_NO_TOKENS = Delta(answer=0, token_ids=(), text="")


class ChatMessage(RequestBody):
    unsupported = unsupported_fields("function_call", "audio", "prefix", "partial")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[dict[str, Any]] | None = None
    name: str | None = None  # Templates show only a tool's name.
    reasoning_content: str | None = None
    reasoning: str | None = None  # Another name for `reasoning_content`.
    tool_calls: FailFastList[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None  # What another model said in place of content.


class ConversationFields(RequestBody):
    """The fields that go with `messages`. `Conversation.of` checks them, as it does for Python callers."""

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
            raise RequestError(Param("top_logprobs"), "needs `logprobs` to be true")
        self._begun: set[int] = set()  # The answers whose role has been sent.
        self._described_prompt = False

    def spelling(self) -> Mapping[str, str]:
        names = {**super().spelling(), "prompt": "messages", "logprobs": "top_logprobs"}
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
        return Query([conversation], params, stream=body.stream)

    @property
    def has_logprobs(self) -> bool:
        return self.body.logprobs

    def fields_sent_once(self, answers: Answers) -> Json:
        if self._described_prompt:
            return {}
        self._described_prompt = True
        return self.about_prompt(answers.requests[0], answers)

    def whole_choice(self, answer: int, completion: Completion, answers: Answers) -> Json:
        message = completion.message
        if completion.tool_calls and not completion.text:
            message["content"] = None
        return self._choice(answer, {"message": message}, completion, completion.finish_reason)

    def streamed_choices(self, delta: Delta, answers: Answers) -> list[Json]:
        """Each part has a chunk of its own. Some clients drop the text of one that has a reason."""
        choices = []

        def add(part: Json, tokens: Delta = _NO_TOKENS, reason: str | None = None) -> None:
            role = {} if delta.answer in self._begun else {"role": "assistant"}
            self._begun.add(delta.answer)
            choices.append(self._choice(delta.answer, {"delta": role | part}, tokens, reason))

        if delta.reasoning_content:
            add({"reasoning_content": delta.reasoning_content})
        is_only_text = answers.requests[0].answer_format is None
        if delta.text or is_only_text or self.body.logprobs or self.body.return_token_ids:
            add({"content": delta.text}, delta)
        for call in delta.tool_calls:
            add({"tool_calls": [call]})
        if delta.finish_reason is not None:
            add({"content": ""}, reason=delta.finish_reason)
        return choices

    def _choice(
        self, answer: int, content: Json, tokens: Delta | Completion, reason: str | None
    ) -> Json:
        return {
            "index": answer,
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
            "token": self.tokenizer.display_text(token),
            "logprob": finite(logprob),
            "bytes": list(self.tokenizer.piece(token)) or None,
        }
