"""Speculation by prompt lookup: guess that the text goes on as it did when it last ended this way.

Each position's token is chosen as it would have been without a draft, with the same noise, and
the draft only says how many of those choices were made on the right context.
"""

from collections import Counter

from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator, Sequence
from jetllama.scheduler.request import Request
from jetllama.step import Row, Span, Step, StepOutput
from jetllama.tokenization.tokenizer import Tokenizer

_MATCH_LENGTHS = (8, 4, 3, 2)
_LONGEST_REST = 16  # Tokens.


class DraftingJob(Job):
    def __init__(
        self, request: Request, index: int, tokenizer: Tokenizer, most: int, counts: Counter[str]
    ) -> None:
        super().__init__(request, index, tokenizer)
        self._most, self._counts = most, counts
        self._history = "".join(map(chr, request.prompt))  # A character a token, for `rfind`.
        self._draft: list[int] = []
        self._misses = self._rest = 0

    def _look_up(self) -> list[int]:
        history = self._history
        for size in _MATCH_LENGTHS:
            if (at := history.rfind(history[-size:], 0, -1)) >= 0:
                # A short match is weak evidence. A match close to the end is a loop.
                most = min(self._most, 3) if size == 2 else self._most
                count = min(most, self.limit - len(history) - 1)
                return [*map(ord, (history[at + size : at + size + count] * count)[:count])]
        return []

    def extend(self, step: Step, sequence: Sequence, offset: int, count: int) -> None:
        known = len(sequence.tokens)
        if sequence.pending or sequence.computed + count <= known:
            super().extend(step, sequence, offset, count)
            return
        self._draft, self.waits_for_host = self.guess[: count - 1], True
        sequence.computed += count
        step.spans.append(
            Span([sequence.tokens[-1], *self._draft], sequence.computed, sequence.pages)
        )
        step.rows += [Row(offset + i, known + i, -1, -1, self.options) for i in range(count)]

    def choose(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        tokens = self.sequences[0].tokens
        if not self._draft:
            super().choose(output, first, end, pages)
            self._rest -= 1
        else:
            self._verify(output, first)
        self._history += "".join(map(chr, tokens[len(self._history) :]))
        self.guess = [] if self._rest > 0 or self.done else self._look_up()

    def _verify(self, output: StepOutput, first: int) -> None:
        sequence, accepted = self.sequences[0], 0
        self.accept(output, first)
        while (
            accepted < len(self._draft)
            and not self.done
            and sequence.tokens[-1] == self._draft[accepted]
        ):
            accepted += 1
            self.accept(output, first + accepted)
        sequence.computed = len(sequence.tokens) - 1  # What the rest wrote will be written over.
        self._counts.update(draft_tokens=len(self._draft), accepted_draft_tokens=accepted)
        self._misses = 0 if accepted else min(self._misses + 1, _LONGEST_REST)
        self._rest = min(2**self._misses // 4, _LONGEST_REST)
        self._draft, self.waits_for_host = [], False
