"""Beam search, scored and stopped as `transformers` does it by default."""

from typing import NamedTuple

from jetllama.api.outputs import Logprob
from jetllama.scheduler.job import Job, logprob_at, nan_logits_error
from jetllama.scheduler.output_processor import OutputProcessor
from jetllama.scheduler.pages import PageAllocator
from jetllama.scheduler.request_state import RequestState
from jetllama.scheduler.sequence import TokenSequence
from jetllama.step import NO_TOKEN, RAW_LOGPROBS, StepOutput
from jetllama.tokenization.tokenizer import Tokenizer


class _Hypothesis(NamedTuple):
    """A beam's tokens so far, and the sum of their logprobs."""

    total: float
    steps: tuple[Logprob, ...]


class BeamJob(Job):
    """All of a request's answers. Its beams advance together, and share pages until one writes."""

    def __init__(self, state: RequestState, tokenizer: Tokenizer) -> None:
        super().__init__(state, 0, tokenizer)
        request = state.request
        self.width = request.params.num_beams
        self.waits_for_host = True
        self.options = (
            request.params.options()._replace(logprobs=RAW_LOGPROBS, temperature=0).pack()
        )
        self._tokenizer = tokenizer
        self._hypotheses = [_Hypothesis(0.0, ())]  # One for each sequence.
        self._finished: list[_Hypothesis] = []

    def _score(self, hypothesis: _Hypothesis) -> float:
        return float(hypothesis.total / len(hypothesis.steps) ** self.request.params.length_penalty)

    def choose(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        """Keeps the best continuations of all the beams, each as a fork of the beam it continues."""
        if NO_TOKEN in output.tokens[first:end]:
            raise nan_logits_error()
        candidates = [
            (hypothesis.total + logprob, beam, token, logprob)
            for beam, hypothesis in enumerate(self._hypotheses)
            for token, logprob in zip(
                output.top_tokens[first + beam].tolist(), output.top_logprobs[first + beam].tolist()
            )
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        last = len(self.sequences[0].tokens) + 1 == self.limit
        hypotheses: list[_Hypothesis] = []
        parents: list[TokenSequence] = []
        for rank, (total, beam, token, logprob) in enumerate(candidates):
            if len(hypotheses) == self.width or (last and rank == self.width):
                break
            top = logprob_at(output, first + beam, self.request.params.logprobs or 0).top
            hypothesis = _Hypothesis(
                total, (*self._hypotheses[beam].steps, Logprob(token, logprob, top))
            )
            if not (last or token in self.stop_ids):
                hypotheses.append(hypothesis)
                parents.append(self.sequences[beam])
            elif rank < self.width:
                self._finished.append(hypothesis)
        self._finished = sorted(self._finished, key=self._score, reverse=True)[: self.width]
        full = len(self._finished) == self.width
        if not hypotheses or (
            full and self._score(hypotheses[0]) <= self._score(self._finished[-1])
        ):
            self._finish()
            return
        children = list(map(pages.fork, parents))
        for child, hypothesis in zip(children, hypotheses):
            child.tokens.append(hypothesis.steps[-1].token)
        super().release(pages)
        self.sequences = children
        self._hypotheses = hypotheses

    def _finish(self) -> None:
        """Sends the best `n` answers, each whole."""
        request = self.request
        self.done = True
        for index, hypothesis in enumerate(self._finished[: request.params.n]):
            tokens = [step.token for step in hypothesis.steps]
            logprobs = () if request.params.logprobs is None else hypothesis.steps
            output = OutputProcessor(self.state, index, self._tokenizer)
            self.state.send(output.push(tokens, logprobs, ending="length"))

    def release(self, pages: PageAllocator) -> None:
        """Gives up its pages and its progress. Nothing has been sent yet, so it can start again."""
        super().release(pages)
        lead = self.sequences[0]
        prompt = list(self.request.prompt)
        self.sequences = [TokenSequence(prompt, lead.salt, lead.is_long, lead.tiles)]
        self._hypotheses = [_Hypothesis(0.0, ())]
        self._finished = []
