"""The requests of `/tokenize` and `/detokenize`."""

from jetllama.errors import Param, RequestError
from jetllama.runtime.input_processor import InputProcessor
from jetllama.server.dialects.bodies import Body, FailFastList, RequestBody
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.fields import unsupported_fields
from jetllama.server.dialects.openai.chat import ChatMessage, ConversationFields
from jetllama.server.limits import MAX_DETOKENIZED


class TokenizeReply(Body):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeReply(Body):
    prompt: str


class TokenizeBody(ConversationFields):
    unsupported = unsupported_fields("documents", "chat_template", "functions", "response_format")

    model: str | None = None
    prompt: str | None = None
    messages: FailFastList[ChatMessage] | None = None
    add_special_tokens: bool | None = None  # By default, for a prompt and not for messages.

    def reply(self, processor: InputProcessor, tenant: str) -> Json:
        if self.prompt is not None and self.messages is None:
            tokens = processor.encode(self.prompt, self.add_special_tokens is not False)
        elif self.messages is not None and self.prompt is None:
            tokens = processor.encode_chat(
                self.conversation(self.messages, add_special_tokens=bool(self.add_special_tokens)),
                tenant,
            )
        else:
            raise RequestError("give either `prompt` or `messages`")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": processor.limits.length}


class DetokenizeBody(RequestBody):
    model: str | None = None
    tokens: FailFastList[int]

    def reply(self, processor: InputProcessor, tenant: str) -> Json:
        limit = max(MAX_DETOKENIZED, processor.limits.length)
        if len(self.tokens) > limit:
            raise RequestError(
                Param("tokens"), f"has {len(self.tokens)} tokens, and the limit is {limit}"
            )
        processor.check_ids(Param("tokens"), self.tokens)
        return {"prompt": processor.tokenizer.decode(self.tokens, specials=True)}
