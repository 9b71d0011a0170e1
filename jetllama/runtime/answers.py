"""Reads the engine's deltas as events."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jetllama.api.request import Completion, Delta, Request
from jetllama.chat.events import Arguments, CallStart, Event, Finish, Reasoning, Text
from jetllama.chat.parser import Reader


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt tokens that were found in the prefix cache.
    answer_tokens: int
    reasoning_tokens: int = 0  # Those of the answer tokens that were reasoning.


def _finish(answer: int, delta: Delta) -> Finish:
    if delta.finish_reason == "stop" and delta.token_ids:
        return Finish(answer, "stop", stopped_by=delta.token_ids[-1])
    return Finish(answer, str(delta.finish_reason))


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
        self._reasoning_tokens = 0
        self._readers: dict[int, Reader] = {}

    def request_number(self, answer: int) -> int:
        """Which of the call's requests, and so of its prompts, an answer belongs to."""
        return self._request_numbers[answer]

    def read(self, deltas: Iterable[tuple[Request, Delta]]) -> list[Event]:
        """The events in the deltas that have just arrived."""
        events: list[Event] = []
        for request, delta in deltas:
            answer = self._first_answer[request] + delta.answer
            self._tokens += len(delta.token_ids)
            if request.framing is not None:
                events += self._parse(answer, request, delta)
                continue
            events.append(Text(answer, delta.text, delta.token_ids, delta.logprobs))
            if delta.finish_reason is not None:
                events.append(_finish(answer, delta))
        return events

    def _parse(self, answer: int, request: Request, delta: Delta) -> list[Event]:
        assert request.framing is not None
        if answer not in self._readers:
            tools = request.grammar.tools if request.grammar else ()
            self._readers[answer] = Reader(answer, request.framing, tools)
        reader = self._readers[answer]
        was_reasoning = reader.is_reasoning
        parts = list(reader.read(delta.text, last=delta.finish_reason is not None))
        if was_reasoning or reader.is_reasoning:
            self._reasoning_tokens += len(delta.token_ids)
        text = "".join(part.text for part in parts if isinstance(part, Text))
        events: list[Event] = [
            *(part for part in parts if isinstance(part, Reasoning)),
            Text(answer, text, delta.token_ids, delta.logprobs),
            *(part for part in parts if isinstance(part, CallStart | Arguments)),
        ]
        if delta.finish_reason == "stop" and reader.made_calls:
            events.append(Finish(answer, "tool_calls"))
        elif delta.finish_reason is not None:
            events.append(_finish(answer, delta))
        return events

    def usage(self) -> Usage:
        """The counts of tokens so far. A prompt counts once, however many answers it has."""
        return Usage(
            prompt_tokens=sum(len(request.prompt) for request in self.requests),
            cached_tokens=sum(request.cached_tokens for request in self.requests),
            answer_tokens=self._tokens,
            reasoning_tokens=self._reasoning_tokens,
        )


class Transcript:
    """Joins events as they come, for a reply that is sent whole."""

    def __init__(self) -> None:
        self.completions: defaultdict[int, Completion] = defaultdict(Completion)  # By answer.
        self._finishes: dict[int, Finish] = {}

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            so_far = self.completions[event.answer]
            if isinstance(event, Text):
                so_far.text += event.text
                so_far.token_ids += event.token_ids
                so_far.logprobs += event.logprobs
            elif isinstance(event, Reasoning):
                so_far.reasoning_content += event.text
            elif isinstance(event, CallStart):
                function = {"name": event.name, "arguments": ""}
                so_far.tool_calls.append({"id": event.id, "type": "function", "function": function})
            elif isinstance(event, Arguments):
                so_far.tool_calls[event.number]["function"]["arguments"] += event.text
            else:
                so_far.finish_reason = event.reason
                self._finishes[event.answer] = event

    def events(self) -> list[Event]:
        """For each finished answer in order: each of its parts as one event, and then its finish."""
        events: list[Event] = []
        for answer, finish in sorted(self._finishes.items()):
            whole = self.completions[answer]
            if whole.reasoning_content:
                events.append(Reasoning(answer, whole.reasoning_content))
            events.append(Text(answer, whole.text, whole.token_ids, whole.logprobs))
            for number, call in enumerate(whole.tool_calls):
                events.append(CallStart(answer, number, call["id"], call["function"]["name"]))
                events.append(Arguments(answer, number, call["function"]["arguments"]))
            events.append(finish)
        return events
