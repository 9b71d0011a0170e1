"""An answer as a list of blocks, each opened, added to and closed. Two protocols stream it so."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from jetllama.api.outputs import Completion, Delta
from jetllama.runtime.answers import Answers
from jetllama.server.dialects.dialect import HttpDialect, Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    text: str = ""  # A call's text is the JSON of its arguments.
    call_id: str = ""
    name: str = ""
    is_whole: bool = True  # False if the answer ran out of tokens in this block.

    @property
    def arguments(self) -> Json:
        """A call's arguments. It has none if it has only begun, or was cut short."""
        try:
            return dict(json.loads(self.text))
        except (ValueError, RecursionError):
            return {}


def named_frames(payloads: Iterator[Json] | Sequence[Json]) -> str:
    """Server-sent events, each named by its payload's type."""
    return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in payloads)


class BlockDialect(HttpDialect):
    """A dialect that has one answer. A subclass gives the payloads that its protocol sends at each moment."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._has_begun = False

    @abstractmethod
    def begun(self, answers: Answers) -> list[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def finished(self, answers: Answers) -> Json:
        """The whole reply, once `blocks` has all of the answer."""

    def frames(self, deltas: Sequence[Delta], answers: Answers) -> str:
        payloads = [] if self._has_begun else self.begun(answers)
        self._has_begun = True
        for delta in deltas:
            payloads += self._take(delta)
        return named_frames(payloads)

    def whole(self, completions: Sequence[Completion], answers: Answers) -> Json:
        (answer,) = completions
        blocks = self.blocks
        if answer.reasoning_content:
            blocks.append(Block("reasoning", 0, answer.reasoning_content))
        if answer.text or not (blocks or answer.tool_calls):
            blocks.append(Block("text", len(blocks), answer.text))
        for call in answer.tool_calls:
            function = call["function"]
            blocks.append(
                Block("call", len(blocks), function["arguments"], call["id"], function["name"])
            )
        self._finish(answer)
        return self.finished(answers)

    def _take(self, delta: Delta) -> Iterator[Json]:
        """Adds a delta to `blocks`, and yields what a stream sends for it."""
        yield from self._add("reasoning", delta.reasoning_content)
        yield from self._add("text", delta.text)
        for call in delta.tool_calls:
            function = call["function"]
            if "id" in call:
                yield from self._open(
                    Block("call", len(self.blocks), call_id=call["id"], name=function["name"])
                )
            yield from self._add("call", function["arguments"])
        if delta.finish_reason is not None:
            if not self.blocks:
                yield from self._open(Block("text", 0))
            self._finish(delta)
            yield from self.closed(self.blocks[-1])

    def _add(self, kind: Kind, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(kind, len(self.blocks)))
        self.blocks[-1].text += text
        yield from self.added(self.blocks[-1], text)

    def _finish(self, end: Delta | Completion) -> None:
        self.finish_reason, self.stop_reason = end.finish_reason, end.stop_reason
        self.blocks[-1].is_whole = end.finish_reason != "length"

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)
