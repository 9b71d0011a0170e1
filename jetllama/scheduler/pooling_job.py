"""The work for one text that is embedded, or one pair that is scored."""

import numpy as np

from jetllama.errors import StepError
from jetllama.pooling import SECOND_TEXT
from jetllama.scheduler.job import Job
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request_state import RequestState
from jetllama.step import StepOutput
from jetllama.tokenization.tokenizer import Tokenizer


class PoolingJob(Job):
    """It runs its prompt, and its one row is the pooled vector."""

    def __init__(self, state: RequestState, tokenizer: Tokenizer, runs_whole: bool) -> None:
        super().__init__(state, 0, tokenizer)
        self.plain = False
        self.runs_whole = runs_whole
        tokens, second = self.sequences[0].tokens, self.request.second_text
        for index in second:
            tokens[index] += SECOND_TEXT

    def choose(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        self.done = True
        self._send(self.output.push((), ending="stop"))

    def record(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        if first < end:
            assert output.vectors is not None
            if not np.isfinite(output.vectors[first]).all():
                raise StepError("the model's output is not numbers; the checkpoint may be damaged")
            self.state.pooled = output.vectors[first].copy()
            super().record(output, first, end, pages)
