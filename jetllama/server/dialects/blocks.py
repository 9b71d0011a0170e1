"""An answer as a list of blocks, each opened, added to and closed. Two protocols stream it so."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from jetllama.chat.events import Arguments, CallStart, Event, Finish, Reasoning
from jetllama.runtime.answers import Answers
from jetllama.server.dialects.dialect import HttpDialect, Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    text: str = ""  # For a call, its arguments.
    call_id: str = ""
    name: str = ""
    is_whole: bool = True  # Or else the answer ran out of tokens in it.

    @property
    def arguments(self) -> Json:
        """Those of a call. It has none if it has only begun, or was cut short."""
        try:
            return dict(json.loads(self.text))
        except (ValueError, RecursionError):
            return {}


def named_frames(payloads: Iterator[Json] | Sequence[Json]) -> str:
    """Server-sent events, each named by its payload's type."""
    return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in payloads)


class BlockDialect(HttpDialect):
    """For one answer. A subclass gives the payloads that its protocol sends at each moment."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish: Finish | None = None
        self._has_begun = False

    @abstractmethod
    def begun(self, answers: Answers) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    def frames(self, events: Sequence[Event], answers: Answers) -> str:
        return named_frames(self.payloads(events, answers))

    def payloads(self, events: Sequence[Event], answers: Answers) -> list[Json]:
        """Takes the events into `blocks` and `finish`, and returns what a stream sends for them."""
        payloads = [] if self._has_begun else self.begun(answers)
        self._has_begun = True
        for event in events:
            payloads += self._take(event)
        return payloads

    def _take(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Finish):
            self.finish = event
            if not self.blocks:
                yield from self._open(Block("text", 0))
            self.blocks[-1].is_whole = event.reason != "length"
            yield from self.closed(self.blocks[-1])
        elif isinstance(event, CallStart):
            yield from self._open(
                Block("call", len(self.blocks), call_id=event.id, name=event.name)
            )
        elif event.text:
            if not isinstance(event, Arguments):
                kind: Kind = "reasoning" if isinstance(event, Reasoning) else "text"
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._open(Block(kind, len(self.blocks)))
            self.blocks[-1].text += event.text
            yield from self.added(self.blocks[-1], event.text)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)
