"""Anthropic's `/v1/messages`."""

import secrets
from collections.abc import Mapping

from jetllama.api.params import SamplingParams
from jetllama.errors import JetllamaError, PromptTooLongError
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server.dialects.anthropic.bodies import MessagesBody
from jetllama.server.dialects.blocks import Block, BlockDialect, named_frames
from jetllama.server.dialects.dialect import Json, ServedModel, http_status

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments}


def _usage(answers: Answers) -> Json:
    """Anthropic counts the tokens that came from the cache apart from the rest."""
    usage = answers.usage()
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.answer_tokens,
    }


class AnthropicMessages(BlockDialect):
    request_type = MessagesBody

    def __init__(self, data: bytes, served: ServedModel) -> None:
        super().__init__()
        self.body = MessagesBody.parse(data)
        self._served = served
        self._id = f"msg_{secrets.token_hex(12)}"
        self.model = self.body.model

    @staticmethod
    def api_key(headers: Mapping[str, str]) -> str:
        return headers.get("x-api-key") or BlockDialect.api_key(headers)

    def spelling(self) -> Mapping[str, str]:
        return {
            **super().spelling(),
            "stop": "stop_sequences",
            "json_schema": "output_config.format",
            "prompt": "messages",
        }

    def query(self) -> Query:
        body = self.body
        params = SamplingParams(
            **body.sampling_over(self._served.defaults),
            stop=body.stop_sequences,
            json_schema=body.answer_schema,
        )
        return Query(prompts=[body.conversation()], params=params, stream=body.stream)

    def _ending(self, answers: Answers) -> Json:
        stop = self.stop_reason
        reason = "stop_sequence" if stop else self.finish_reason and _REASONS[self.finish_reason]
        if reason == "max_tokens" and answers.requests[0].max_tokens < self.body.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _message(self, answers: Answers) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._served.name_in_reply(self.body.model),
            "content": list(map(_content, self.blocks)),
            "usage": _usage(answers),
            **self._ending(answers),
        }

    def begun(self, answers: Answers) -> list[Json]:
        message = self._message(answers)
        usage = message["usage"]
        usage["output_tokens"] = min(usage["output_tokens"], 1)  # Later ones are yet to be sent.
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
        ]

    def added(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [
            {
                "type": "content_block_delta",
                "index": block.index,
                "delta": {"type": kind, key: text},
            }
        ]

    def closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def finished(self, answers: Answers) -> Json:
        return self._message(answers)

    def last_frames(self, answers: Answers) -> str:
        ending = {"type": "message_delta", "delta": self._ending(answers), "usage": _usage(answers)}
        return named_frames([ending, {"type": "message_stop"}])

    def keep_alive_frames(self) -> str:
        return named_frames([{"type": "ping"}])

    def error_frames(self, error: JetllamaError) -> str:
        return named_frames([self.error_body(error)])

    @staticmethod
    def error_body(error: JetllamaError) -> Json:
        kind = _ERROR_TYPES.get(http_status(error), "invalid_request_error")
        message = str(error)
        if isinstance(error, PromptTooLongError):  # Clients match on these words, and then compact.
            sizes = f"{error.tokens} tokens > {error.limit} maximum"
            message = f"prompt is too long: {sizes}; {error.remedy}"
        return {"type": "error", "error": {"type": kind, "message": message}}
