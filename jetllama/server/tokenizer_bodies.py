"""The requests of `/tokenize` and `/detokenize`."""

from jetllama.errors import RequestError
from jetllama.runtime.intake import Intake
from jetllama.server.dialects.bodies import Items
from jetllama.server.dialects.dialect import Json
from jetllama.server.dialects.openai_bodies import OpenAIBody
from jetllama.server.dialects.openai_chat import ChatMessage, conversation_of


class TokenizeBody(OpenAIBody):
    model: str | None = None
    prompt: str | None = None
    messages: Items[ChatMessage] | None = None
    add_special_tokens: bool = True

    def reply(self, intake: Intake) -> Json:
        if self.prompt is not None and self.messages is None:
            tokens = intake.encode(self.prompt, self.add_special_tokens)
        elif self.messages is not None and self.prompt is None:
            tokens = intake.encode_chat(conversation_of(self.messages))
        else:
            raise RequestError("give either `prompt` or `messages`")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": intake.layout.length}


class DetokenizeBody(OpenAIBody):
    model: str | None = None
    tokens: Items[int]

    def reply(self, intake: Intake) -> Json:
        intake.check_ids("`tokens`", self.tokens)
        return {"prompt": intake.tokenizer.decode(self.tokens)}
