"""An answer that follows a grammar."""

from functools import cached_property

from llguidance import LLMatcher

from jetllama.errors import RequestError
from jetllama.scheduler.grammar import complaint
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import Sequence
from jetllama.scheduler.request import Request
from jetllama.step import Step
from jetllama.tokenization.streaming import TextStream
from jetllama.tokenization.tokenizer import Tokenizer


class GuidedJob(Job):
    def __init__(self, request: Request, index: int, tokenizer: Tokenizer) -> None:
        super().__init__(request, index, tokenizer)
        assert request.grammar is not None
        self.waits_for_host = True
        self.options = request.params.options(index)._replace(masked=True).pack()
        self.text = TextStream(tokenizer, fresh=False)  # Even a leading space is the grammar's.
        self._grammar, self._mask = request.grammar, request.grammar.first_mask

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._grammar.matcher.deep_copy()

    def extend(self, step: Step, sequence: Sequence, offset: int, count: int) -> None:
        super().extend(step, sequence, offset, count)
        if sequence.pending:
            step.masks[len(step.rows) - 1] = self._mask

    def completed_by(self, token: int) -> bool:
        matcher = self._matcher
        if matcher.consume_token(token) and not matcher.is_stopped():
            self._mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"the schema or regex is too complex: {complaint(matcher)}")
        return matcher.is_stopped()
