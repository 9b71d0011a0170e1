"""Beam search, scored and stopped as `transformers` does it by default."""

from typing import NamedTuple

from jetllama.api.request import Delta, Logprob, Request
from jetllama.scheduler.job import Job, logprob_at, not_numbers, text_stream
from jetllama.scheduler.pages import PageAllocator, TokenSequence
from jetllama.step import NO_TOKEN, StepOutput
from jetllama.tokenization.tokenizer import Tokenizer


class _Path(NamedTuple):
    """A beam's tokens so far, and the sum of their logprobs."""

    total: float
    steps: tuple[Logprob, ...]


class BeamJob(Job):
    """All of a request's answers. Its beams advance together, and share pages until one writes."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        super().__init__(request, 0, tokenizer)
        self.width = request.params.num_beams
        self.waits_for_host = True
        self.options = request.params.options()._replace(logprobs=True, temperature=0).pack()
        self._tokenizer = tokenizer
        self._paths = [_Path(0.0, ())]  # One for each sequence.
        self._finished: list[_Path] = []

    def _score(self, path: _Path) -> float:
        return float(path.total / len(path.steps) ** self.request.params.length_penalty)

    def choose(self, output: StepOutput, first: int, end: int, pages: PageAllocator) -> None:
        """Keeps the best continuations of all the beams, each as a fork of the beam it continues."""
        if NO_TOKEN in output.tokens[first:end]:
            raise not_numbers()
        candidates = [
            (path.total + logprob, beam, token, logprob)
            for beam, path in enumerate(self._paths)
            for token, logprob in zip(
                output.top_tokens[first + beam].tolist(), output.top_logprobs[first + beam].tolist()
            )
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        last = len(self.sequences[0].tokens) + 1 == self.limit
        paths: list[_Path] = []
        parents: list[TokenSequence] = []
        for rank, (total, beam, token, logprob) in enumerate(candidates):
            if len(paths) == self.width or (last and rank == self.width):
                break
            top = logprob_at(output, first + beam, self.request.params.logprobs or 0).top
            path = _Path(total, (*self._paths[beam].steps, Logprob(token, logprob, top)))
            if not (last or token in self.stop_ids):
                paths.append(path)
                parents.append(self.sequences[beam])
            elif rank < self.width:
                self._finished.append(path)
        self._finished = sorted(self._finished, key=self._score, reverse=True)[: self.width]
        full = len(self._finished) == self.width
        if not paths or (full and self._score(paths[0]) <= self._score(self._finished[-1])):
            self._finish()
            return
        children = list(map(pages.fork, parents))
        for child, path in zip(children, paths):
            child.tokens.append(path.steps[-1].token)
        super().release(pages)
        self.sequences = children
        self._paths = paths

    def _finish(self) -> None:
        """Sends the best `n` answers, each whole."""
        request = self.request
        self.done = True
        for index, path in enumerate(self._finished[: request.params.n]):
            tokens = [step.token for step in path.steps]
            stopped = tokens[-1] in self.stop_ids
            stream = text_stream(request, self._tokenizer)
            spoken = tokens[:-1] if stopped else tokens
            text = "".join(map(stream.push, spoken)) + stream.flush()
            logprobs = () if request.params.logprobs is None else path.steps
            request.sink(Delta(index, tokens, text, logprobs, "stop" if stopped else "length"))

    def release(self, pages: PageAllocator) -> None:
        """Gives up its pages and its progress. Nothing has been sent yet, so it can start again."""
        super().release(pages)
        self.sequences = [TokenSequence(list(self.request.prompt), self.request.salt)]
        self._paths = [_Path(0.0, ())]
        self._finished = []
