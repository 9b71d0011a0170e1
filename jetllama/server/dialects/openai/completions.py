"""OpenAI's `/v1/completions`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jetllama.api.request import Logprob
from jetllama.chat.events import Event, Finish, Text
from jetllama.errors import RequestError
from jetllama.runtime.answers import Answers
from jetllama.server.dialects.bodies import FailFastList, LenientInt
from jetllama.server.dialects.dialect import Json, Query, ServedModel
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

    def field_names(self) -> Mapping[str, str]:
        echoed = {"prompt_logprobs": "logprobs"} if self.body.prompt_logprobs is None else {}
        return {**super().field_names(), **echoed}

    def query(self) -> Query:
        body = self.body
        scores_echo = body.echo and body.logprobs is not None
        own = {"prompt_logprobs": body.logprobs} if scores_echo else {}
        params = body.params(self.defaults, **own)
        if len(self._prompts) > MAX_PROMPTS:
            raise RequestError(
                f"`prompt` has {len(self._prompts)} prompts, and the limit is {MAX_PROMPTS}",
                field="prompt",
            )
        return Query(
            prompts=self._prompts,
            params=params,
            model=body.model,
            stream=body.stream,
            echo=body.echo,
            bos=body.add_special_tokens is not False,
        )

    @property
    def has_logprobs(self) -> bool:
        return self.body.logprobs is not None

    def choices(self, events: Sequence[Event], answers: Answers) -> list[Json]:
        choices = []
        for event in events:
            if isinstance(event, Text):
                choices.append(self._choice(event, answers))
            elif isinstance(event, Finish):
                choices[-1]["finish_reason"] = event.reason
        return choices

    def _choice(self, event: Text, answers: Answers) -> Json:
        extras: Json = {"token_ids": list(event.token_ids)} if self.body.return_token_ids else {}
        is_first = event.answer not in self._begun
        if is_first:
            self._begun.add(event.answer)
            extras |= self.about_prompt(answers.requests[answers.request_number(event.answer)])
        echoes = self.body.echo and is_first
        if echoes:
            event = self._after_prompt(event, answers)
        return {
            "index": event.answer,
            "text": event.text,
            "logprobs": None if self.body.logprobs is None else self._logprobs(event, echoes),
            "finish_reason": None,
            **extras,
        }

    def _after_prompt(self, event: Text, answers: Answers) -> Text:
        """An answer's first text, with its prompt's text and logprobs put in front."""
        number = answers.request_number(event.answer)
        request = answers.requests[number]
        if not isinstance(self._prompts[number], str):  # It is decoded once, for all its answers.
            self._prompts[number] = self.tokenizer.decode(self._prompts[number])
        unscored = Logprob(token=request.prompt[0], logprob=0, top={})
        return event._replace(
            text=self._prompts[number] + event.text,
            logprobs=[unscored, *request.prompt_logprobs, *event.logprobs],
        )

    def _logprobs(self, event: Text, echoes: bool) -> Json:
        entries = event.logprobs
        scores: list[float | None] = [finite(entry.logprob) for entry in entries]
        tops: list[Json | None] = [self._top(entry) for entry in entries]
        if echoes:
            scores[0] = tops[0] = None  # Nothing comes before the first token.
        return {
            "tokens": [self.tokenizer.label(entry.token) for entry in entries],
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": self._text_offsets(event, echoes),
        }

    def _top(self, entry: Logprob) -> Json:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        scores = {**entry.top, entry.token: entry.logprob}
        return {self.tokenizer.label(token): finite(score) for token, score in scores.items()}

    def _text_offsets(self, event: Text, echoes: bool) -> list[int]:
        """Where each token starts in the answer's whole text, in characters."""
        tokenizer = self.tokenizer
        offsets = []
        at = self._offsets.get(event.answer, 0)
        for entry in event.logprobs:
            offsets.append(at)
            piece = tokenizer.piece(entry.token)
            # Encoding may put a space before the prompt, and after each special token in it.
            if echoes and tokenizer.adds_space and not event.text.startswith(" ", at):
                piece = piece.removeprefix(b" ")
            if echoes and not piece:  # A special token takes room if it was typed in the prompt.
                name = tokenizer.label(entry.token)
                if event.text.startswith(name, at):
                    at += len(name)
            at += _characters_begun(piece)
        self._offsets[event.answer] = at
        return offsets
