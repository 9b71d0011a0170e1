"""Turns what a user sent into a Request that the scheduler can trust."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, NamedTuple

from jetllama.api.params import SamplingParams
from jetllama.api.request import Request
from jetllama.chat.answer_format import expect
from jetllama.chat.conversation import Conversation, Message
from jetllama.chat.templates import Prompt, build_prompt
from jetllama.errors import PromptTooLongError, RequestError
from jetllama.grammar.compiler import Grammars
from jetllama.grammar.spec import GrammarSpec
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.arrays import ceil_div

if TYPE_CHECKING:
    from jetllama.engine.layout import Layout


class RequestLimits(NamedTuple):
    """The sizes of a `Layout` that a request must fit. A process without JAX can hold these."""

    vocab: int
    context: int
    length: int
    sequences: int
    page_size: int
    pages: int
    model_length: int  # The most that `length` could be.

    @classmethod
    def of(cls, layout: "Layout") -> "RequestLimits":
        return cls(
            vocab=layout.model.vocab,
            context=layout.context,
            length=layout.length,
            sequences=layout.sequences,
            page_size=layout.page_size,
            pages=layout.pages,
            model_length=layout.model.max_length,
        )

    def too_long(self, size: str, tokens: int) -> PromptTooLongError:
        """The refusal of a prompt, whose `size` is in words."""
        if self.context < self.length:
            remedy = "shorten it, or raise --context_length"
        elif self.length < self.model_length:
            remedy = f"shorten it, or raise --max_cache_length, up to {self.model_length}"
        else:
            remedy = "shorten it, since --max_cache_length is at the model's own limit"
        return PromptTooLongError.of(size, tokens=tokens, limit=self.context, remedy=remedy)


@contextmanager
def naming_prompt(index: int, of: int) -> Iterator[None]:
    """Makes an error that is raised inside say which prompt is at fault, if there are several."""
    try:
        yield
    except RequestError as error:
        if of > 1:
            error.args = (f"{error} (at index {index} of {of} prompts)",)
        raise


class InputProcessor:
    """Tokenizes and checks requests, on their callers' threads."""

    def __init__(
        self, tokenizer: Tokenizer, limits: RequestLimits, *, constrains: bool = True
    ) -> None:
        """Unless it `constrains`, grammars are left for the engine's own intake to compile."""
        self.tokenizer = tokenizer
        self.limits = limits
        self._constrains = constrains
        self.grammars = Grammars(tokenizer)

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        """Refuses anything that is not a token of the model. The error calls the ids `name`."""
        vocab = self.limits.vocab
        for token in ids:
            whole = type(token) is int or (
                isinstance(token, Integral) and not isinstance(token, bool)
            )
            if not (whole and 0 <= token < vocab):
                raise RequestError(f"{name} has {token!r:.40}; token ids run from 0 to {vocab - 1}")

    def _check_text(self, text: str, may_be_cut: bool) -> None:
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise RequestError(
                "the prompt is not valid Unicode: it has a lone surrogate"
            ) from error
        fewest_tokens = ceil_div(size, self.tokenizer.longest_token)
        if fewest_tokens > self.limits.context and not may_be_cut:
            raise self.limits.too_long(f"{size} bytes", fewest_tokens)

    def encode(self, text: str, bos: bool = True, *, may_be_cut: bool = False) -> list[int]:
        self._check_text(text, may_be_cut)
        return self.tokenizer.encode(text) if bos else self.tokenizer.encode_marked(text)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        return self._prompt(Conversation.of(messages), may_be_cut=False).ids

    def _prompt(self, conversation: Conversation, may_be_cut: bool) -> Prompt:
        written = [conversation.messages, conversation.tools.shown, conversation.template_values]
        self._check_text(
            json.dumps([written, conversation.answer_schema], ensure_ascii=False, default=str),
            may_be_cut,
        )
        return build_prompt(self.tokenizer, conversation)

    def chat(self, messages: Sequence[Message], params: SamplingParams) -> Request:
        conversation = Conversation.of(messages).answered_in(params.json_schema)
        if conversation.tools.allowed and params.num_beams > 1:
            raise RequestError("`tools` cannot be used with `num_beams`")
        prompt = self._prompt(conversation, params.truncate_prompt_tokens is not None)
        request = self.request(prompt.ids, params, is_chat=not conversation.continue_final_message)
        expected = expect(prompt.profile, conversation, prompt.text, request.grammar)
        request.grammar, request.framing = expected
        return request

    def request(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        is_chat: bool = False,
        *,
        bos: bool = True,
    ) -> Request:
        """A checked request, whose grammar is yet to be compiled.

        With `bos`, text gets one if the model uses one. Ids are run as they are.
        """
        kept = params.truncate_prompt_tokens
        ids = self.encode(prompt, bos, may_be_cut=bool(kept)) if isinstance(prompt, str) else prompt
        if len(prompt) == 0 or len(ids) == 0:
            raise RequestError("the prompt is empty")
        if kept:
            room = self.limits.length - min(params.max_tokens or 1, self.limits.length - 1)
            ids = ids[-(kept if kept > 0 else min(self.limits.context, room)) :]
        if len(ids) > self.limits.context:
            raise self.limits.too_long(f"{len(ids)} tokens", len(ids))
        self.check_ids("the prompt", ids)
        self.check_ids("`logit_bias`", params.logit_bias)
        self.check_ids("`stop_token_ids`", params.stop_token_ids)
        room = self.limits.length - len(ids)
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if params.num_beams > 1:
            fitting = self._room_for_beams(params.num_beams, len(ids))
            if max_tokens > fitting and (max_tokens < room or fitting < 1):
                raise RequestError(
                    f"{params.num_beams} beams of {max_tokens} tokens do not fit the cache; "
                    "lower `max_tokens`"
                )
            max_tokens = min(max_tokens, fitting)
        grammar = GrammarSpec.of(params)
        return Request(list(map(int, ids)), params, max_tokens, is_chat, grammar=grammar)

    def constrain(self, request: Request) -> Request:
        """Compiles the request's grammar, if it has one and that has not been done."""
        if self._constrains and request.grammar and request.new_constraint is None:
            grammar = self.grammars.compile(request.grammar, request.tenant)
            request.new_constraint = grammar.new_constraint
        return request

    def _room_for_beams(self, beams: int, prompt: int) -> int:
        """The longest answer that a search could finish alone. A longer would block the queue."""
        limits = self.limits
        if beams > limits.sequences:
            raise RequestError(
                f"`num_beams` is {beams}, and this engine's batch size is {limits.sequences}"
            )
        shared_pages = prompt // limits.page_size
        own_pages = (limits.pages - shared_pages) // beams
        return (shared_pages + own_pages) * limits.page_size - prompt
