"""JetStream's `Decode` call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from jetllama import errors
from jetllama.api.outputs import Delta
from jetllama.api.params import SamplingParams
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query, RawPrompt
from jetllama.server.dialects.dialect import Dialect
from jetllama.server.grpc import protocol
from jetllama.tokenization.tokenizer import Tokenizer

_SALT_KEY = "x-cache-salt"  # In the metadata, since the message has no field for it.
_STATUSES = {
    errors.JetllamaError: grpc.StatusCode.INTERNAL,
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.TooSlowError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}


class JetStreamGrpc(Dialect[Any]):
    """Takes a `DecodeRequest`, whose text is a raw prompt, and makes `DecodeResponse`s."""

    def __init__(
        self, data: bytes, metadata: Mapping[str, str], tokenizer: Tokenizer, params: SamplingParams
    ) -> None:
        """The message has no sampling options, so they come from `params`."""
        try:
            message = protocol.DecodeRequest.FromString(data)
        except DecodeError:
            raise errors.RequestError("the message is not a valid DecodeRequest") from None
        self._message = message
        self._cache_salt = metadata.get(_SALT_KEY)
        self._tokenizer = tokenizer
        self._params = params
        self._is_text = message.HasField("text_content")
        self._samples = message.num_samples or 1

    def spelling(self) -> Mapping[str, str]:
        prompt = "text_content" if self._is_text else "token_content"
        return {
            "n": "num_samples",
            "prompt": prompt,
            "cache_salt": _SALT_KEY,
            "lora": "lora_adapter_id",
        }

    def query(self) -> Query:
        message = self._message
        if message.session_cache:
            raise errors.UnsupportedError(errors.Param("session_cache"), "is not supported")
        params = replace(
            self._params,
            max_tokens=message.max_tokens,
            n=self._samples,
            priority=message.priority,
            cache_salt=self._cache_salt,
        )
        return Query(
            prompts=[self._prompt()],
            params=params,
            lora=message.lora_adapter_id or None,
            stream=True,
            add_bos=not message.has_bos,
        )

    def _prompt(self) -> RawPrompt:
        if self._is_text:
            return str(self._message.text_content.text)
        ids = list(self._message.token_content.token_ids)
        if ids and not self._message.has_bos:
            return self._tokenizer.with_bos(ids)
        return ids

    def frames(self, deltas: Sequence[Delta], answers: Answers) -> Any:
        """One message for the batch. Clients index `samples` by answer, so it has them all."""
        ids: list[list[int]] = [[] for _ in range(self._samples)]
        texts = [""] * self._samples
        for delta in deltas:
            # JetStream leaves the stop token out.
            ids[delta.answer] += delta.token_ids[: -1 if delta.finish_reason == "stop" else None]
            texts[delta.answer] += delta.text
        response = protocol.DecodeResponse()
        for token_ids, text in zip(ids, texts):
            response.stream_content.samples.add(
                token_ids=token_ids, text=text if self._is_text else ""
            )
        return response

    @staticmethod
    def error_status(error: errors.JetllamaError) -> tuple[grpc.StatusCode, str]:
        """The status code and the details with which a call ends."""
        return errors.by_class(_STATUSES, error), str(error)
