"""Shapes deltas into OpenAI's response objects, whole or as a stream's chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from jetllama.scheduler.request import Completion, Delta, Logprob, Request
from jetllama.tokenization.tokenizer import Tokenizer

Json = dict[str, Any]


def _finite(logprob: float) -> float:
    return max(-9999.0, logprob)  # JSON has no infinity.


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        self.requests, self.tokenizer = requests, tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._numbers = {request: number for number, request in enumerate(requests)}
        self._answers: dict[int, tuple[Request, Completion]] = {}
        self._tokens = 0

    @abstractmethod
    def choice(self, request: Request, index: int, part: Delta | Completion, first: bool) -> Json:
        """A Delta for a chunk, or a Completion for a whole response."""

    def add(self, request: Request, delta: Delta) -> tuple[int, bool]:
        """Returns the choice's index, and whether this was its first delta."""
        index = self._numbers[request] * request.params.n + delta.answer
        first = index not in self._answers
        if first:
            self._answers[index] = request, Completion()
        self._answers[index][1].add(delta)
        self._tokens += len(delta.token_ids)
        return index, first

    def _choice(self, request: Request, index: int, part: Delta | Completion, first: bool) -> Json:
        return {
            "index": index,
            **self.choice(request, index, part, first),
            "finish_reason": part.finish_reason,
        }

    def chunk(self, request: Request, delta: Delta, counted: bool) -> Json:
        """In a stream that will end with `usage_chunk`, the other chunks have a null `usage`."""
        index, first = self.add(request, delta)
        return {
            **self._head,
            "object": self.chunk_object,
            "choices": [self._choice(request, index, delta, first)],
            **({"usage": None} if counted else {}),
        }

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [
            self._choice(r, index, answer, True)
            for index, (r, answer) in sorted(self._answers.items())
        ]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in self.requests)},
        }


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, requests: list[Request], model: str, tokenizer: Tokenizer, echo: Sequence[Any]
    ) -> None:
        """`echo` holds the prompts as they were sent, or nothing."""
        super().__init__(requests, model, tokenizer)
        self._echo = dict(zip(requests, echo))
        self._offsets: dict[int, int] = {}

    def choice(self, request: Request, index: int, part: Delta | Completion, first: bool) -> Json:
        text, entries = part.text, list(part.logprobs)
        echoes = first and request in self._echo
        if echoes:
            prompt = self._echo[request]
            text = (prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)) + text
            entries = [Logprob(request.prompt[0], 0, {}), *request.prompt_logprobs, *entries]
        if request.params.logprobs is None:
            return {"text": text, "logprobs": None}
        label = self.tokenizer.label
        scores: list[Any] = [_finite(entry.logprob) for entry in entries]
        tops: list[Any] = [
            {label(token): _finite(score) for token, score in {**e.top, e.token: e.logprob}.items()}
            for e in entries
        ]
        if echoes:
            scores[0] = tops[0] = None  # Nothing comes before the first token.
        logprobs = {
            "tokens": [label(entry.token) for entry in entries],
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": self._text_offsets(index, entries, text if echoes else None),
        }
        return {"text": text, "logprobs": logprobs}

    def _text_offsets(self, index: int, entries: list[Logprob], echoed: str | None) -> list[int]:
        """Characters are counted by their first bytes, since a token may end inside one."""
        tokenizer, offsets, at = self.tokenizer, [], self._offsets.get(index, 0)
        for token, _, _ in entries:
            offsets.append(at)
            piece = tokenizer.piece(token)
            if echoed and not at and tokenizer.adds_space:
                piece = piece.removeprefix(b" ")
            if echoed and not piece and echoed.startswith(tokenizer.label(token), at):
                at += len(tokenizer.label(token))  # A special token that was typed in the prompt.
            at += sum(byte & 0xC0 != 0x80 for byte in piece)
        self._offsets[index] = at
        return offsets


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _scored(self, token: int, logprob: float) -> Json:
        return {
            "token": self.tokenizer.label(token),
            "logprob": _finite(logprob),
            "bytes": list(self.tokenizer.piece(token)) or None,
        }

    def choice(self, request: Request, index: int, part: Delta | Completion, first: bool) -> Json:
        message = {"role": "assistant", "content": part.text} if first else {"content": part.text}
        content = [
            {
                **self._scored(e.token, e.logprob),
                "top_logprobs": [self._scored(*t) for t in e.top.items()],
            }
            for e in part.logprobs
        ]
        logprobs = None if request.params.logprobs is None else {"content": content}
        return {"delta" if isinstance(part, Delta) else "message": message, "logprobs": logprobs}
