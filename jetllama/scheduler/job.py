"""One answer in progress: what it puts into a step, and what it makes of the result."""

import math
from itertools import islice

from jetllama.api.outputs import Delta, Logprob
from jetllama.errors import StepError
from jetllama.grammar.constraint import AtLeast
from jetllama.scheduler.output_processor import OutputProcessor
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request_state import RequestState
from jetllama.scheduler.sequence import TokenSequence
from jetllama.scheduler.speculation import Speculation
from jetllama.step import (
    NO_ADAPTER,
    NO_SLOT,
    NO_TARGET,
    NO_TOKEN,
    RAW_LOGPROBS,
    Row,
    Span,
    Step,
    StepOutput,
    fed_from,
)
from jetllama.tokenization.tokenizer import Tokenizer

# A length that leaves 0 over fills a page, and one that leaves 1 starts a page. Those two steps
# may need the allocator, to publish the one page or to find the other.
_CLEAR_OF_PAGE_EDGE = 2
# A named tuple's constructor is a Python function. For each token, this makes one without it.
_make = tuple.__new__


def logprob_at(output: StepOutput, row: int, alternatives: int) -> Logprob:
    """A row's token and logprob, with up to that many of the likeliest tokens that are possible."""
    top = zip(output.top_tokens[row].tolist(), output.top_logprobs[row].tolist())
    possible = {
        token: logprob for token, logprob in islice(top, alternatives) if logprob > -math.inf
    }
    return Logprob(output.tokens[row], float(output.logprobs[row]), possible)


def nan_logits_error() -> StepError:
    return StepError("the model's logits are not numbers; the checkpoint may be damaged")


class Job:
    """Answer number `index` of a request. It may have a constraint, speculation, both or neither."""

    width = 1  # Its share of the batch size.
    runs_whole = False  # Whether its prompt must run in one step, and shares no page.

    def __init__(
        self,
        state: RequestState,
        index: int,
        tokenizer: Tokenizer,
        speculation: Speculation | None = None,
    ) -> None:
        self.state = state
        self.request = request = state.request
        params = request.params
        self.index = index
        self.sequences = [state.new_sequence()]
        self.done = False
        self.move_to(NO_SLOT)
        self.lora_slot = NO_ADAPTER  # Set while it runs.
        self.cached_pages = 0  # Its prefix that was cached when it began to wait for another job.
        self.missed_turns = 0  # How many steps have had no room for its next tile.
        # A request for no tokens still runs its prompt; the token that follows is dropped.
        self.limit = len(request.prompt) + max(request.max_tokens, 1)
        self.output = OutputProcessor(state, index, tokenizer)
        # `record_plain` runs for every token, so what it needs is kept close at hand.
        self.stop_ids = frozenset(self.output.stop_tokens)
        self._send = state.send
        self._prompt_length = len(request.prompt)
        self._decode = self.output.decoder.push

        self.constraint = state.grammar.new_constraint() if state.grammar else None
        if params.min_tokens:
            vocab = len(tokenizer.pieces)
            self.constraint = AtLeast(params.min_tokens, self.stop_ids, vocab, self.constraint)
        constrained = self.constraint is not None
        options = params.options(index)
        self.options = options._replace(masked=constrained).pack()
        self.draft_options = options._replace(logprobs=RAW_LOGPROBS).pack() if speculation else b""
        self.waits_for_host = False  # Whether its next tokens depend on reading the last step.

        self.speculation = speculation
        self.guess: list[int] = []  # Tokens that it would like verified in its next step.
        self._guess_masks: list[bytes] = []  # The constraint's mask after each guessed token.
        self.wants_draft = False  # Whether a proposer has a guess, or will after the next read.

        # Prompt positions from `scored` up to the last still owe a logprob.
        scores_prompt = params.prompt_logprobs is not None and index == 0
        self.scored = 0 if scores_prompt else len(request.prompt) - 1
        self._prompt_options = params.prompt_options().pack() if scores_prompt else b""
        # Whether a step gives it one token at most, which needs nothing done but decoding.
        special = scores_prompt or constrained or speculation or request.is_beam_search
        self.plain = not special and params.logprobs is None and self.output.only_decodes

    def move_to(self, slot: int) -> None:
        self.slot = slot
        self._fed_token = (fed_from(slot),)

    @property
    def reusable(self) -> int:
        """How many tokens may come from cached pages: a position that yields a logit must be run."""
        if self.runs_whole:
            return 0
        owes_logprobs = self.scored < len(self.request.prompt) - 1
        return self.scored if owes_logprobs else len(self.sequences[0].tokens) - 1

    @property
    def uncomputed(self) -> int:
        """How many of its tokens have yet to be run. That is 1 while it decodes."""
        sequence = self.sequences[0]
        return len(sequence.tokens) + sequence.pending - sequence.computed

    def longest_draft(self) -> int:
        """How many guessed tokens it could use now. A draft's step also yields one token more."""
        if self.speculation is None or self.speculation.rest > 0 or self.done:
            return 0
        length = len(self.sequences[0].tokens)
        if length == len(self.request.prompt):
            return 0
        return min(self.speculation.most, self.limit - length - 1)

    def take_guess(self, guess: list[int] | None) -> None:
        """Keeps as much of a proposer's guess as the constraint allows."""
        if guess is None:
            self.wants_draft = True
            return
        if self.constraint is not None:
            self._guess_masks = self.constraint.preview(guess)
            guess = guess[: len(self._guess_masks)]
        self.guess = guess
        self.wants_draft = bool(guess)

    def decode_in_place(self, step: Step, offset: int, page_size: int) -> bool:
        """Adds the usual step's work, quickly: one token, fed on the device, inside its own page.

        Returns false, having done nothing, if this step is any other kind.
        """
        sequence = self.sequences[0]
        end = sequence.computed + 1
        if not sequence.pending or end % page_size < _CLEAR_OF_PAGE_EDGE or end >= self.limit:
            return False
        sequence.computed = end
        sequence.pending += 1
        fields = (self._fed_token, end, sequence.tables, self.lora_slot, sequence.is_long)
        step.spans.append(_make(Span, fields))
        step.rows.append(_make(Row, (offset, end, self.slot, NO_TARGET, self.options)))
        return True

    def extend(self, step: Step, sequence: TokenSequence, offset: int, count: int) -> None:
        """Adds the sequence's next `count` tokens to a step that has `offset` tokens so far."""
        known = len(sequence.tokens)
        start = sequence.computed
        end = start + count
        sequence.computed = end
        if end > known + sequence.pending:
            self._add_draft(step, offset, self.guess[: count - 1])
            return
        tokens = sequence.tokens[start:end] if start < known else self._fed_token
        step.spans.append(Span(tokens, end, sequence.tables, self.lora_slot, sequence.is_long))
        prompt = self.request.prompt
        while self.scored < min(len(prompt) - 1, end):
            hidden = offset + self.scored - start
            step.rows.append(
                Row(hidden, target=prompt[self.scored + 1], options=self._prompt_options)
            )
            self.scored += 1
        if end >= known:
            last = offset + count - 1
            step.rows.append(Row(last, position=end, slot=self.slot, options=self.options))
            sequence.pending += 1

    def _add_draft(self, step: Step, offset: int, draft: list[int]) -> None:
        """Adds the last known token and the draft, with a row after each.

        The rows have no slot, since only the host can tell which of their tokens is the last.
        """
        assert self.speculation is not None
        self.speculation.verifying = draft
        self.waits_for_host = True
        sequence = self.sequences[0]
        tokens = [sequence.tokens[-1], *draft]
        step.spans.append(
            Span(tokens, sequence.computed, sequence.tables, self.lora_slot, sequence.is_long)
        )
        if self.constraint is not None:
            masks = [self.constraint.mask, *self._guess_masks[: len(draft)]]
            step.masks.update(enumerate(masks, start=len(step.rows)))
        known = len(sequence.tokens)
        step.rows += [
            Row(offset + index, position=known + index, options=self.options)
            for index in range(len(tokens))
        ]

    def add_mask(self, step: Step, first: int, end: int) -> None:
        """Masks the row that chooses its next token. Its earlier tokens must all be recorded."""
        if self.constraint is not None and first < end and step.rows[end - 1].slot != NO_SLOT:
            step.masks[end - 1] = self.constraint.mask

    def record_plain(self, token: int) -> bool:
        """Takes the usual step's result, quickly: one token in the middle of a `plain` answer.

        Returns false, having done nothing, if the token is the answer's first or its last.
        """
        sequence = self.sequences[0]
        tokens = sequence.tokens
        is_in_the_middle = self._prompt_length < len(tokens) < self.limit - 1
        if token in self.stop_ids or token == NO_TOKEN or not is_in_the_middle:
            return False
        sequence.pending -= 1
        tokens.append(token)
        fields = (self.index, (token,), self._decode(token), (), None, "", (), None, 0, None)
        self._send(_make(Delta, fields))
        return True

    def record(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        """Takes its rows of a step's output, `first` up to `end`. The prompt's scores come first."""
        wanted = self.request.params.prompt_logprobs
        if wanted is not None and self.index == 0:
            scored = self.state.prompt_logprobs
            while first < end and len(scored) < self._prompt_length - 1:
                scored.append(logprob_at(output, first, wanted))
                first += 1
        if first < end:
            self.state.send_prefill_once()
            self.choose(output, first, end, pages)

    def choose(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        """Takes the rows that chose tokens."""
        speculation = self.speculation
        if speculation is not None:
            self.guess = []
            self.wants_draft = False
            if speculation.verifying:
                self._verify(speculation, output, first)
                return
            speculation.rest -= 1
        self.sequences[0].pending -= 1
        self._accept(output, first)

    def _verify(self, speculation: Speculation, output: StepOutput, first: int) -> None:
        """Accepts each row's token, for as long as the row before it chose what the draft said."""
        sequence = self.sequences[0]
        self._accept(output, first)
        accepted = 0
        for guessed in speculation.verifying:
            if self.done or sequence.tokens[-1] != guessed:
                break
            accepted += 1
            self._accept(output, first + accepted)
        sequence.computed = len(sequence.tokens) - 1  # What the rest wrote will be written over.
        speculation.verified(accepted)
        self.waits_for_host = False

    def _accept(self, output: StepOutput, row: int) -> None:
        """Adds a row's token to the answer, and sends it on."""
        request = self.request
        token = output.tokens[row]
        if token == NO_TOKEN:
            raise nan_logits_error()
        if request.max_tokens == 0:
            self.done = True
            self._send(self.output.push((), ending="length"))
            return
        tokens = self.sequences[0].tokens
        tokens.append(token)
        ending = "length" if len(tokens) == self.limit else None
        if self.constraint and token not in self.stop_ids and self.constraint.advance(token):
            ending = "stop"
        wanted = request.params.logprobs
        logprobs = () if wanted is None else (logprob_at(output, row, wanted),)
        delta = self.output.push((token,), logprobs, ending)
        self.done = delta.finish_reason is not None
        self._send(delta)

    def release(self, pages: PageAllocator) -> None:
        """Gives up its pages. If it runs again, its tokens are recomputed."""
        for sequence in self.sequences:
            pages.release(sequence)
