"""The envelope of OpenAI's replies and errors, which chat and completions share."""

import json
import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from typing import ClassVar

from jetllama.api.outputs import Completion, Delta, Logprob
from jetllama.api.request import Request
from jetllama.errors import JetllamaError, PromptTooLongError
from jetllama.runtime.answers import Answers
from jetllama.server.dialects.dialect import HttpDialect, Json, ServedModel, http_status
from jetllama.server.dialects.openai.bodies import GenerationBody

_LOWEST_LOGPROB = -9999.0
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_DONE = "data: [DONE]\n\n"
_STAND_IN = "<text>"
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def finite(logprob: float) -> float:
    """Raises minus infinity, which JSON lacks, to OpenAI's stand-in for it."""
    return max(_LOWEST_LOGPROB, logprob)


def error_json(
    status: int, message: str, *, field: str | None = None, code: str | None = None
) -> Json:
    """An error in OpenAI's shape."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _frame(payload: Json) -> str:
    return f"data: {_to_json(payload)}\n\n"


def _fingerprint(answers: Answers) -> Json:
    return {"system_fingerprint": f"weights-{answers.weight_version}"}


def _usage(answers: Answers) -> Json:
    usage = answers.usage()
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.answer_tokens,
        "total_tokens": usage.prompt_tokens + usage.answer_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class OpenAIDialect(HttpDialect):
    """Wraps a subclass's choices in a response object, or each in a chunk."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: GenerationBody

    def __init__(self, served: ServedModel, model: str | None) -> None:
        self.tokenizer = served.tokenizer
        self.defaults = served.defaults
        self.model = model
        # An answer's later chunks differ only in their text. These are what goes before and after it.
        self._templates: dict[int, tuple[str, str]] = {}
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": served.name_in_reply(model),
        }

    @property
    @abstractmethod
    def has_logprobs(self) -> bool:
        """Whether the body asks for logprobs."""

    @abstractmethod
    def whole_choice(self, answer: int, completion: Completion, answers: Answers) -> Json:
        """An entry of `choices`, in a reply that is not streamed."""

    @abstractmethod
    def streamed_choices(self, delta: Delta, answers: Answers) -> list[Json]:
        """The entry of `choices` in each chunk that is sent for a delta."""

    def about_prompt(self, request: Request, answers: Answers) -> Json:
        """vLLM's fields for the prompt's tokens and their logprobs, where they were asked for."""
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = request.prompt
        if self.body.prompt_logprobs is not None:
            scored = answers.progress[request].prefill.prompt_logprobs
            fields["prompt_logprobs"] = [None, *map(self._ranked, scored)]
        return fields

    def _ranked(self, entry: Logprob) -> Json:
        """The prompt's own token has no rank if it is not among the alternatives."""
        ranks = {token: rank for rank, token in enumerate(entry.top, 1)}
        return {
            str(token): {
                "logprob": finite(logprob),
                "rank": ranks.get(token),
                "decoded_token": self.tokenizer.display_text(token),
            }
            for token, logprob in {entry.token: entry.logprob, **entry.top}.items()
        }

    def spelling(self) -> Mapping[str, str]:
        return {**super().spelling(), "json_schema": "response_format"}

    def whole(self, completions: Sequence[Completion], answers: Answers) -> Json:
        return {
            **self._head,
            "object": self.whole_object,
            **_fingerprint(answers),
            "choices": [self.whole_choice(*each, answers) for each in enumerate(completions)],
            "usage": _usage(answers),
            **self.fields_sent_once(answers),
        }

    def frames(self, deltas: Sequence[Delta], answers: Answers) -> str:
        parts: list[str] = []
        for delta in deltas:
            template = self._templates.get(delta.answer)
            has_more = delta.finish_reason or delta.reasoning_content or delta.tool_calls
            if template and delta.text and not has_more:
                parts += (template[0], _quoted(delta.text), template[1])
                continue
            parts.append(self._chunks(delta, answers))
            only_text_varies = not (self.has_logprobs or self.body.return_token_ids)
            if not template and only_text_varies and parts[-1]:  # The answer has now begun.
                sample = self._chunks(Delta(delta.answer, (), _STAND_IN), answers)
                before, _, after = sample.rpartition(_quoted(_STAND_IN))
                self._templates[delta.answer] = (before, after)
        return "".join(parts)

    def _chunks(self, delta: Delta, answers: Answers) -> str:
        # In a stream that will end with a chunk of usage, the other chunks have a null one.
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        fingerprint = _fingerprint(answers) if delta.finish_reason else {}
        chunks = [
            {**self._head, "object": self.chunk_object, **fingerprint, "choices": [choice], **usage}
            for choice in self.streamed_choices(delta, answers)
        ]
        if chunks:
            chunks[0] |= self.fields_sent_once(answers)
        return "".join(map(_frame, chunks))

    def fields_sent_once(self, answers: Answers) -> Json:
        """Fields beside `choices` that are sent once: in the reply, or in the first chunk."""
        return {}

    def last_frames(self, answers: Answers) -> str:
        if not self.body.stream_options.include_usage:
            return _DONE
        chunk = {**self._head, "object": self.chunk_object, "choices": [], "usage": _usage(answers)}
        return _frame(chunk) + _DONE

    def error_frames(self, error: JetllamaError) -> str:
        return _frame(self.error_body(error)) + _DONE

    @staticmethod
    def error_body(error: JetllamaError) -> Json:
        message = str(error)
        if isinstance(error, PromptTooLongError):  # Clients match on these words, and then compact.
            message = f"This model's maximum context length is {error.limit} tokens: {message}"
        return error_json(http_status(error), message, field=error.field, code=error.code)
