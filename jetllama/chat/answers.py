"""Reads the engine's deltas as events."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jetllama.chat.events import Event, Finish, Text
from jetllama.scheduler.request import Completion, Delta, Request


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt tokens that were found in the prefix cache.
    answer_tokens: int


class Answers:
    """The answers that one call is owed: `n` for its first request, then `n` for the next."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self._first_answer: dict[Request, int] = {}
        self._request_numbers: list[int] = []
        for number, request in enumerate(requests):
            self._first_answer[request] = len(self._request_numbers)
            self._request_numbers += [number] * request.params.n
        self._tokens = 0

    def request_number(self, answer: int) -> int:
        """Which of the call's requests, and so of its prompts, an answer belongs to."""
        return self._request_numbers[answer]

    def read(self, deltas: Iterable[tuple[Request, Delta]]) -> list[Event]:
        """The events in the deltas that have just arrived."""
        events: list[Event] = []
        for request, delta in deltas:
            answer = self._first_answer[request] + delta.answer
            self._tokens += len(delta.token_ids)
            events.append(Text(answer, delta.text, delta.token_ids, delta.logprobs))
            if delta.finish_reason == "stop" and delta.token_ids:
                events.append(Finish(answer, "stop", stopped_by=delta.token_ids[-1]))
            elif delta.finish_reason is not None:
                events.append(Finish(answer, delta.finish_reason))
        return events

    def usage(self) -> Usage:
        """The counts of tokens so far. A prompt counts once, however many answers it has."""
        return Usage(
            prompt_tokens=sum(len(request.prompt) for request in self.requests),
            cached_tokens=sum(request.cached_tokens for request in self.requests),
            answer_tokens=self._tokens,
        )


class Transcript:
    """Joins events as they come, for a reply that is sent whole."""

    def __init__(self) -> None:
        self._texts: dict[int, Completion] = {}
        self._finishes: dict[int, Finish] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Finish):
                self._finishes[event.answer] = event
                continue
            if event.answer not in self._texts:
                self._texts[event.answer] = Completion()
            so_far = self._texts[event.answer]
            so_far.text += event.text
            so_far.token_ids += event.token_ids
            so_far.logprobs += event.logprobs

    def events(self) -> list[Event]:
        """For each finished answer in order, all its text as one event, and then its finish."""
        events: list[Event] = []
        for answer, finish in sorted(self._finishes.items()):
            whole = self._texts[answer]
            events += [Text(answer, whole.text, whole.token_ids, whole.logprobs), finish]
        return events
