"""A proposer that guesses with a small model of the same vocabulary.

It has a cache of its own, and runs only when it is asked: it first catches up on whatever tokens it
has missed. So while a full batch leaves no room for drafts, it costs nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakKeyDictionary

from jetllama.cache_groups import pages_held
from jetllama.engine.layout import Layout
from jetllama.engine.operations import State
from jetllama.engine.runner import Runner
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.sequence import TokenSequence
from jetllama.scheduler.speculation import DraftRequest
from jetllama.step import Row, Span, Step, StepOutput, fed_from
from jetllama.util.arrays import ceil_div

_DECAY = 0.95  # What is left of the evidence on acceptance, after each later draft.
# The share of a large model's step that it takes to launch and verify a guess.
_COST_OF_A_ROW = 0.04


@dataclass
class _Acceptance:
    """How a sequence's drafts have fared. It starts as if three guesses in four had been right."""

    right: float = 3.0
    judged: float = 4.0
    guess: list[int] = field(default_factory=list)
    guessed_at: int = 0

    def judge(self, tokens: list[int]) -> None:
        """Scores the last guess against the real tokens, up to its first wrong one."""
        pairs = list(zip(self.guess, tokens[self.guessed_at :]))
        right = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.right = _DECAY * self.right + right
        self.judged = _DECAY * self.judged + min(right + 1, len(pairs))
        self.guess = []

    @property
    def _chance(self) -> float:
        return self.right / self.judged

    def _rate(self, length: int, cost: float) -> float:
        """Tokens for each step's worth of time, if a guess takes `cost` of a step."""
        return sum(self._chance**right for right in range(length + 1)) / (1 + cost * length)

    def best_length(self, most: int, cost: float) -> int:
        return max(range(1, most + 1), key=lambda length: self._rate(length, cost))

    def repays_another(self, logprob: float, most: int, cost: float) -> bool:
        """Whether to add to a draft, to whose tokens so far the draft model gave `logprob` in all.

        A guess is right more often than the draft model believes: about as the square root.
        """
        usual_rate = self._rate(self.best_length(most, cost), cost)
        return math.exp(logprob / 2) * self._chance > cost * usual_rate


class DraftModel:
    def __init__(self, runner: Runner, target: Layout) -> None:
        self.runner = runner
        self._target = target
        self._cost = runner.layout.weight_bytes / target.weight_bytes + _COST_OF_A_ROW
        # A shadow that lacks more tokens than this catches up in steps of its own.
        self._most_behind = min(
            runner.layout.step_tokens // runner.layout.sequences, runner.layout.page_size
        )
        self._acceptances: WeakKeyDictionary[TokenSequence, _Acceptance] = WeakKeyDictionary()
        self.free_cache()
        self._state: State | None = runner.new_state()

    def free_cache(self) -> None:
        """It is allocated again when it is next needed."""
        layout = self.runner.layout
        self._state = None
        self._pages = PageAllocator(layout.cache_groups, layout.page_size)
        self._shadows: dict[TokenSequence, TokenSequence] = {}  # Each sequence, in our own pages.

    def propose(self, wanted: Sequence[DraftRequest]) -> Sequence[list[int] | None]:
        layout = self.runner.layout
        if len(wanted) > layout.sequences:
            return [[] for _ in wanted]
        if any(each.sequence.pending for each in wanted):
            return [None] * len(wanted)  # A step is in flight, so a guess would be out of date.
        share = self._target.sample_rows // len(wanted) - 1
        lengths = []
        free_pages = [group.pages for group in layout.cache_groups]
        for sequence, most, _ in wanted:
            acceptance = self._acceptances.setdefault(sequence, _Acceptance())
            acceptance.judge(sequence.tokens)
            most = min(most, share, layout.length - len(sequence.tokens))
            left = [free - needed for free, needed in zip(free_pages, self._pages_needed(sequence))]
            drafts = most > 0 and min(left) >= 0
            free_pages = left if drafts else free_pages
            if not layout.backend.shares_the_host:  # The length must be chosen ahead.
                most = acceptance.best_length(max(most, 1), self._cost)
            lengths.append(most if drafts else 0)
        try:
            guesses = self._guess(wanted, lengths)
        except Exception:
            self.free_cache()  # The state was given to the step that failed.
            raise
        for (sequence, _, _), guess in zip(wanted, guesses):
            self._acceptances[sequence].guess = guess
            self._acceptances[sequence].guessed_at = len(sequence.tokens)
        return guesses

    def _pages_needed(self, sequence: TokenSequence) -> list[int]:
        """The most pages of each cache group that the sequence's shadow holds while it drafts."""
        layout = self.runner.layout
        size, ahead = layout.page_size, self._target.draft_tokens
        longest = min(len(sequence.tokens) + ahead, layout.length)
        new_pages = ceil_div(self._most_behind + ahead, size)
        return [
            min(pages_held(group.spec, longest, size) + new_pages, ceil_div(longest, size))
            for group in layout.cache_groups
        ]

    def _guess(self, wanted: Sequence[DraftRequest], lengths: list[int]) -> list[list[int]]:
        """Each step is fed on the device by the one before, so none need be read until the last.

        Where reading costs nothing, a draft ends early once the draft model is unsure of it.
        """
        state = self._state = self._state or self.runner.new_state()
        drafting = {each.sequence: length for each, length in zip(wanted, lengths) if length}
        for sequence in self._shadows.keys() - drafting.keys():
            self._pages.release(self._shadows.pop(sequence))
        shadows = {each: self._catch_up(state, each, length) for each, length in drafting.items()}
        launched = []
        logprobs = [0.0] * len(wanted)

        def goes_on(slot: int, turn: int) -> bool:
            if not 0 < turn < lengths[slot] or not self.runner.layout.backend.shares_the_host:
                return turn < lengths[slot]
            acceptance = self._acceptances[wanted[slot].sequence]
            return acceptance.repays_another(logprobs[slot], lengths[slot], self._cost)

        slots = list(range(len(wanted)))
        for turn in range(max(lengths)):
            step, tokens = Step(), 0
            if not (slots := [slot for slot in slots if goes_on(slot, turn)]):
                break
            for slot in slots:
                sequence, _, options = wanted[slot]
                shadow = shadows[sequence]
                end = len(shadow.tokens) + turn
                new = [fed_from(slot)] if turn else shadow.tokens[shadow.computed :]
                tokens += len(new)
                step.spans.append(Span(new, end, shadow.tables))
                # With the answer's own options and so its noise, a sampled guess is often right too.
                step.rows.append(Row(tokens - 1, position=end, slot=slot, options=options))
            outputs = self.runner.run(state, step)
            launched.append((slots, outputs))
            if self.runner.layout.backend.shares_the_host:
                for slot, logprob in zip(slots, StepOutput.read(outputs).logprobs):
                    logprobs[slot] += float(logprob)
        guesses: list[list[int]] = [[] for _ in wanted]
        for slots, outputs in launched:
            for slot, token in zip(slots, StepOutput.read(outputs).tokens):
                guesses[slot].append(token)
        vocab = range(self._target.model.vocab)
        guesses = [list(takewhile(vocab.__contains__, guess)) for guess in guesses]
        for each, guess in zip(wanted, guesses):
            if each.sequence in shadows:
                self._note_written(shadows[each.sequence], guess[:-1])
        return guesses

    def _note_written(self, shadow: TokenSequence, guessed: list[int]) -> None:
        """Only pages of real tokens are offered for reuse."""
        shadow.computed = len(shadow.tokens)
        self._pages.publish(shadow)
        shadow.tokens += guessed
        shadow.computed = len(shadow.tokens)

    def _catch_up(self, state: State, sequence: TokenSequence, ahead: int) -> TokenSequence:
        """The sequence's shadow, with pages for a draft, and all but its last few tokens computed."""
        layout, pages = self.runner.layout, self._pages
        tokens = sequence.tokens
        shadow = self._shadows.get(sequence)
        if shadow is None:
            shadow = self._shadows[sequence] = TokenSequence(list(tokens), sequence.salt)
            pages.admit(shadow, reusable=len(tokens) - 1, spare=0)  # There are pages for them all.
        agreed = shadow.published * pages.size
        while (
            agreed < min(shadow.computed, len(tokens) - 1)
            and shadow.tokens[agreed] == tokens[agreed]
        ):
            agreed += 1
        shadow.tokens[agreed:] = tokens[agreed:]
        shadow.computed = agreed
        pages.slide(shadow)
        while len(tokens) - shadow.computed > self._most_behind:
            count = min(layout.step_tokens, pages.room(shadow))
            end = min(shadow.computed + count, len(tokens) - 1)
            pages.prepare(shadow, end, [])
            self.runner.run(state, Step([Span(tokens[shadow.computed : end], end, shadow.tables)]))
            shadow.computed = end
            pages.publish(shadow)
            pages.slide(shadow)
        pages.prepare(shadow, len(tokens) + ahead, [])
        return shadow
