"""The caller's record of what has come back for its requests."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jetllama.api.outputs import Completion, Delta, Output, Prefill, Result
from jetllama.api.request import Request
from jetllama.pooling import Pooling, Vector


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # How many of the prompt tokens were found in the prefix cache.
    answer_tokens: int
    reasoning_tokens: int = 0  # How many of the answer tokens were reasoning.


@dataclass(slots=True)
class Progress:
    """How far one request has got."""

    first_answer: int  # The number of its first answer, among all of the call's.
    answers_left: int
    prefill: Prefill = Prefill()
    first_token_at: float | None = None
    tokens: int = 0
    reasoning_tokens: int = 0
    longest_answer: int = 0  # Of those that have ended. A server keeps this for its metrics.


class Answers:
    """The answers that one call is owed: `n` for its first request, then `n` for the next."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.unfinished = set(requests)
        self.progress: dict[Request, Progress] = {}
        self._request_numbers: list[int] = []  # By answer.
        for number, request in enumerate(requests):
            self.progress[request] = Progress(len(self._request_numbers), request.params.n)
            self._request_numbers += [number] * request.params.n

    @property
    def count(self) -> int:
        return len(self._request_numbers)

    @property
    def weight_version(self) -> int:
        """All of a call's requests run on the same weights. It is known from the first delta on."""
        return max((each.prefill.weight_version for each in self.progress.values()), default=0)

    def request_number(self, answer: int) -> int:
        """Which of the call's requests, and so of its prompts, an answer belongs to."""
        return self._request_numbers[answer]

    def add(self, request: Request, output: Output) -> Delta | None:
        """Counts an output, or raises it if it is an error.

        A delta is returned, with its answer numbered through all of the call's requests.
        """
        progress = self.progress[request]
        if not isinstance(output, Delta):
            if not isinstance(output, Prefill):
                raise output
            progress.prefill = output
            return None
        progress.tokens += len(output.token_ids)
        progress.reasoning_tokens += output.reasoning_tokens
        if progress.first_token_at is None:
            progress.first_token_at = time.monotonic()
        if output.finish_reason is not None:
            output = output._replace(weight_version=progress.prefill.weight_version)
            progress.answers_left -= 1
            if not progress.answers_left:
                self.unfinished.remove(request)
        if progress.first_answer:
            return output._replace(answer=progress.first_answer + output.answer)
        return output

    def usage(self) -> Usage:
        """The counts of tokens so far. A prompt counts once, however many answers it has."""
        progress = self.progress.values()
        return Usage(
            prompt_tokens=sum(len(request.prompt) for request in self.requests),
            cached_tokens=sum(each.prefill.cached_tokens for each in progress),
            answer_tokens=sum(each.tokens for each in progress),
            reasoning_tokens=sum(each.reasoning_tokens for each in progress),
        )

    def _pooled(self) -> Iterator[tuple[Pooling, Vector]]:
        for request, progress in self.progress.items():
            assert request.pooling is not None and progress.prefill.pooled is not None
            yield request.pooling, progress.prefill.pooled

    def embeddings(self, dimensions: int | None = None) -> list[Vector]:
        return [pooling.embedding(vector, dimensions) for pooling, vector in self._pooled()]

    def scores(self) -> list[float]:
        return [pooling.score(vector) for pooling, vector in self._pooled()]

    def new_completions(self) -> list[Completion]:
        """An empty completion for each answer, to add its deltas to."""
        return [Completion() for _ in range(self.count)]

    def results(self, completions: list[Completion]) -> list[Result]:
        """Groups the completions by request."""
        return [
            Result(
                request.prompt,
                completions[progress.first_answer : progress.first_answer + request.params.n],
                list(progress.prefill.prompt_logprobs),
                progress.prefill.cached_tokens,
                progress.prefill.weight_version,
            )
            for request, progress in self.progress.items()
        ]
