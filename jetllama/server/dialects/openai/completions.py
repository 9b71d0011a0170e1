"""OpenAI's `/v1/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jetllama.api.outputs import Completion, Delta, Logprob
from jetllama.errors import Param, RequestError
from jetllama.runtime.answers import Answers
from jetllama.runtime.input_processor import Query
from jetllama.server.dialects.bodies import FailFastList, LenientInt
from jetllama.server.dialects.dialect import Json, ServedModel
from jetllama.server.dialects.openai.bodies import GenerationBody
from jetllama.server.dialects.openai.envelope import OpenAIDialect, finite
from jetllama.server.dialects.openai.replies import CompletionReply

MAX_PROMPTS = 256


class CompletionBody(GenerationBody):
    prompt: str | FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]]
    echo: bool = False
    logprobs: LenientInt | None = None

    def prompts(self) -> list[Any]:
        """The prompts, each of them text or token ids, whether one was sent or a list."""
        single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if single else list(self.prompt)


def _characters_begun(piece: bytes) -> int:
    """Counts UTF-8 characters by their first bytes, since a token may end inside one."""
    return sum(byte & 0b1100_0000 != 0b1000_0000 for byte in piece)


class OpenAICompletions(OpenAIDialect):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    request_type = CompletionBody
    reply_type = CompletionReply
    body: CompletionBody

    def __init__(self, data: bytes, served: ServedModel) -> None:
        self.body = CompletionBody.parse(data)
        super().__init__(served, self.body.model)
        self._prompts = self.body.prompts()
        self._begun: set[int] = set()  # The answers that have had their first text.
        self._offsets: dict[int, int] = {}  # Where each answer's next token starts in its text.

    def spelling(self) -> Mapping[str, str]:
        echoed = {"prompt_logprobs": "logprobs"} if self.body.prompt_logprobs is None else {}
        return {**super().spelling(), **echoed}

    def query(self) -> Query:
        body = self.body
        scores_echo = body.echo and body.logprobs is not None
        own = {"prompt_logprobs": body.logprobs} if scores_echo else {}
        params = body.params(self.defaults, **own)
        if len(self._prompts) > MAX_PROMPTS:
            raise RequestError(
                Param("prompt"), f"has {len(self._prompts)} prompts, and the limit is {MAX_PROMPTS}"
            )
        return Query(
            prompts=self._prompts,
            params=params,
            stream=body.stream,
            echo=body.echo,
            add_bos=body.add_special_tokens is not False,
        )

    @property
    def has_logprobs(self) -> bool:
        return self.body.logprobs is not None

    def whole_choice(self, answer: int, completion: Completion, answers: Answers) -> Json:
        return self._choice(answer, completion, answers)

    def streamed_choices(self, delta: Delta, answers: Answers) -> list[Json]:
        return [self._choice(delta.answer, delta, answers)]

    def _choice(self, answer: int, part: Delta | Completion, answers: Answers) -> Json:
        extras: Json = {"token_ids": list(part.token_ids)} if self.body.return_token_ids else {}
        text, entries = part.text, part.logprobs
        is_first = answer not in self._begun
        echoes = self.body.echo and is_first
        if is_first:
            self._begun.add(answer)
            extras |= self.about_prompt(answers.requests[answers.request_number(answer)], answers)
        if echoes:
            prompt, prompt_entries = self._echo(answers.request_number(answer), answers)
            text, entries = prompt + text, [*prompt_entries, *entries]
        return {
            "index": answer,
            "text": text,
            "logprobs": self._logprobs(answer, text, entries, echoes)
            if self.has_logprobs
            else None,
            "finish_reason": part.finish_reason,
            **extras,
        }

    def _echo(self, number: int, answers: Answers) -> tuple[str, list[Logprob]]:
        """The text and the logprobs of one of the prompts."""
        request = answers.requests[number]
        if not isinstance(self._prompts[number], str):  # It is decoded once, for all its answers.
            self._prompts[number] = self.tokenizer.decode(self._prompts[number])
        unscored = Logprob(token=request.prompt[0], logprob=0, top={})
        return self._prompts[number], [unscored, *answers.progress[request].prefill.prompt_logprobs]

    def _logprobs(self, answer: int, text: str, entries: Sequence[Logprob], echoes: bool) -> Json:
        scores: list[float | None] = [finite(entry.logprob) for entry in entries]
        tops: list[Json | None] = [self._top(entry) for entry in entries]
        if echoes:
            scores[0] = tops[0] = None  # Nothing comes before the first token.
        return {
            "tokens": [self.tokenizer.display_text(entry.token) for entry in entries],
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": self._text_offsets(answer, text, entries, echoes),
        }

    def _top(self, entry: Logprob) -> Json:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        scores = {**entry.top, entry.token: entry.logprob}
        return {
            self.tokenizer.display_text(token): finite(score) for token, score in scores.items()
        }

    def _text_offsets(
        self, answer: int, text: str, entries: Sequence[Logprob], echoes: bool
    ) -> list[int]:
        """Where each token starts in the answer's whole text, in characters."""
        tokenizer = self.tokenizer
        offsets = []
        at = self._offsets.get(answer, 0)
        for entry in entries:
            offsets.append(at)
            piece = tokenizer.piece(entry.token)
            # Encoding may put a space before the prompt, and after each special token in it.
            if echoes and tokenizer.adds_prefix_space and not text.startswith(" ", at):
                piece = piece.removeprefix(b" ")
            if echoes and not piece:  # A special token takes room if it was typed in the prompt.
                name = tokenizer.display_text(entry.token)
                if text.startswith(name, at):
                    at += len(name)
            at += _characters_begun(piece)
        self._offsets[answer] = at
        return offsets
