"""One answer in progress: what it puts into a step, and what it makes of the result."""

from itertools import islice

from jetllama.errors import StepError
from jetllama.scheduler.pages import PageAllocator, Sequence
from jetllama.scheduler.request import Delta, Logprob, Request
from jetllama.step import NO_TOKEN, Options, Row, Span, Step, StepOutput
from jetllama.tokenization.streaming import TextStream
from jetllama.tokenization.tokenizer import Tokenizer

_SCORE_ONLY = Options(logprobs=True).pack()


def logprob_at(output: StepOutput, row: int, alternatives: int) -> Logprob:
    top = zip(output.top_tokens[row].tolist(), output.top_logprobs[row].tolist())
    return Logprob(output.tokens[row], float(output.logprobs[row]), dict(islice(top, alternatives)))


def not_numbers() -> StepError:
    return StepError("the model's logits are not numbers; the checkpoint may be damaged")


class Job:
    width = 1  # Its share of the batch size.

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer) -> None:
        params = request.params
        self.request, self.index = request, index
        self.sequences = [Sequence(list(request.prompt))]
        self.slot = -1
        self.done = False
        self.waits_for_host = False  # Whether its next step depends on reading the last one.
        self.guess: list[int] = []  # Tokens that it would like verified in its next step.
        # A request for no tokens still runs its prompt; the token that follows is dropped.
        self.limit = len(request.prompt) + max(request.max_tokens, 1)
        self.options = params.options(index).pack()
        self.stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else tokenizer.stop_ids)}
        self.text = TextStream(tokenizer, params.stop, fresh=request.is_chat)
        # Prompt positions from `scored` up to the last still owe a logprob.
        wanted = params.prompt_logprobs is not None and index == 0
        self.scored = 0 if wanted else len(request.prompt) - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from cached pages: a position that yields a logit must be run."""
        owes = self.scored < len(self.request.prompt) - 1
        return self.scored if owes else len(self.sequences[0].tokens) - 1

    def decode_in_place(self, step: Step, offset: int, page_size: int) -> bool:
        """The usual step, done quickly: one token, fed on the device, well inside a page of its own."""
        sequence = self.sequences[0]
        end = sequence.computed + 1
        if not sequence.pending or end % page_size < 2 or end >= self.limit:
            return False
        sequence.computed, sequence.pending = end, sequence.pending + 1
        step.spans.append(Span((-1 - self.slot,), end, sequence.pages))
        step.rows.append(Row(offset, end, self.slot, -1, self.options))
        return True

    def extend(self, step: Step, sequence: Sequence, offset: int, count: int) -> None:
        """Adds the sequence's next `count` tokens to the step, from row `offset`."""
        start, known = sequence.computed, len(sequence.tokens)
        end = sequence.computed = start + count
        tokens = sequence.tokens[start:end] if start < known else [-1 - self.slot]
        step.spans.append(Span(tokens, end, sequence.pages))
        prompt = self.request.prompt
        while self.scored < len(prompt) - 1 and self.scored < end:
            step.rows.append(
                Row(offset + self.scored - start, 0, -1, prompt[self.scored + 1], _SCORE_ONLY)
            )
            self.scored += 1
        if end >= known:
            step.rows.append(Row(offset + count - 1, end, self.slot, -1, self.options))
            sequence.pending += 1

    def record(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        """Takes its rows of a step's output."""
        request = self.request
        wanted = request.params.prompt_logprobs
        if wanted is not None and self.index == 0:
            while first < end and len(request.prompt_logprobs) < len(request.prompt) - 1:
                request.prompt_logprobs.append(logprob_at(output, first, wanted))
                first += 1
        if first < end:
            self.choose(output, first, end, pages)

    def choose(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        self.sequences[0].pending -= 1
        self.accept(output, first)

    def completed_by(self, token: int) -> bool:
        return False

    def accept(self, output: StepOutput, row: int) -> None:
        request, token, tokens = self.request, output.tokens[row], self.sequences[0].tokens
        if token == NO_TOKEN:
            raise not_numbers()
        if request.max_tokens == 0:
            self.done = True
            request.sink(Delta(self.index, (), "", (), "length"))
            return
        tokens.append(token)
        stopped = token in self.stop_ids
        text, reason = "" if stopped else self.text.push(token), None
        stopped = stopped or self.text.stopped or self.completed_by(token)
        if stopped or len(tokens) == self.limit:
            self.done, reason = True, "stop" if stopped else "length"
            text += self.text.flush()
        wanted = request.params.logprobs
        logprobs = () if wanted is None else (logprob_at(output, row, wanted),)
        request.sink(Delta(self.index, (token,), text, logprobs, reason))

    def release(self, pages: PageAllocator) -> None:
        for sequence in self.sequences:
            pages.release(sequence)
