"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from jetllama.chat.answers import Answers
from jetllama.chat.conversation import Conversation, Message
from jetllama.chat.events import Event, Text
from jetllama.errors import RequestError
from jetllama.scheduler.request import Logprob
from jetllama.server.dialects.bodies import Items, Whole
from jetllama.server.dialects.dialect import Json, Query, Served
from jetllama.server.dialects.openai_bodies import GenerationBody, OpenAIBody
from jetllama.server.dialects.openai_replies import ChatReply
from jetllama.server.dialects.openai_shared import OpenAIDialect, finite


class TextPart(OpenAIBody):
    type: Literal["text"]
    text: str


class ChatMessage(OpenAIBody):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]
    name: str | None = None  # No Llama format has a place for it.

    def plain(self) -> Message:
        """The message as templates know it: one string, and `system` for `developer`."""
        role = "system" if self.role == "developer" else self.role
        if isinstance(self.content, str):
            return {"role": role, "content": self.content}
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


def conversation_of(messages: Iterable[ChatMessage]) -> Conversation:
    return Conversation.of(message.plain() for message in messages)


class ChatBody(GenerationBody):
    messages: Items[ChatMessage]
    max_completion_tokens: Whole | None = None
    logprobs: bool = False
    top_logprobs: Whole = 0


class OpenAIChat(OpenAIDialect):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request_type = ChatBody
    reply_type = ChatReply
    body: ChatBody

    def __init__(self, data: bytes, served: Served) -> None:
        super().__init__(served)
        self.body = ChatBody.parse(data)
        if self.body.top_logprobs and not self.body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", field="top_logprobs")
        self._begun: set[int] = set()  # The answers whose role has been sent.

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
        conversation = conversation_of(body.messages)
        return Query(prompts=[conversation], params=params, model=body.model, stream=body.stream)

    @property
    def has_logprobs(self) -> bool:
        return self.body.logprobs

    def choices(self, events: Sequence[Event], answers: Answers) -> list[Json]:
        choices = []
        for event in events:
            if isinstance(event, Text):
                choices.append(self._choice(event.answer, event.text, event.logprobs))
                continue
            # Some clients drop the text of a chunk that has a reason, so the reason goes alone.
            if self.body.stream:
                choices.append(self._choice(event.answer, text="", logprobs=()))
            choices[-1]["finish_reason"] = event.reason
        return choices

    def _choice(self, answer: int, text: str, logprobs: Sequence[Logprob]) -> Json:
        message = {"content": text}
        if answer not in self._begun:
            self._begun.add(answer)
            message = {"role": "assistant", **message}
        return {
            "index": answer,
            "delta" if self.body.stream else "message": message,
            "logprobs": self._logprobs(logprobs) if self.body.logprobs else None,
            "finish_reason": None,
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
