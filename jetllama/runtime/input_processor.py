"""The one way in: every caller's `Query` is rendered, tokenized and checked here, into `Request`s."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

from jetllama.api.config import EngineConfig
from jetllama.api.params import SamplingParams
from jetllama.api.request import Request
from jetllama.cache_groups import CacheGroup, pages_held
from jetllama.chat.answer_format import grammar_and_format
from jetllama.chat.conversation import Conversation
from jetllama.chat.templates import RenderedChat, render_and_encode
from jetllama.errors import Param, PromptTooLongError, RequestError, flag
from jetllama.grammar.spec import GrammarSpec
from jetllama.images.reader import ImageReader
from jetllama.pooling import Pooling
from jetllama.runtime import image_inputs, pooling_inputs
from jetllama.runtime.pooling_inputs import PoolingInput
from jetllama.runtime.request_defaults import RequestDefaults
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.arrays import ceil_div
from jetllama.vision import Tile, Vision

RawPrompt = str | Sequence[int]  # Text or token ids, to be continued with no chat template.
Prompt = RawPrompt | Conversation | PoolingInput


@dataclass(frozen=True)
class Query:
    """What one call asks for, whether it came over HTTP or gRPC, in a batch file or from Python.

    `params` and `lora` are each one value for all of the prompts, or a list with one for each.
    """

    prompts: Sequence[Prompt]
    params: SamplingParams | Sequence[SamplingParams]
    lora: str | Sequence[str | None] | None = None  # The name of an adapter.
    stream: bool = False
    echo: bool = False  # Whether each answer repeats its prompt.
    add_bos: bool = True  # Whether text gets a BOS, if the model uses one. Ids are run as they are.

    @property
    def has_chat(self) -> bool:
        return any(isinstance(prompt, Conversation) for prompt in self.prompts)

    def params_by_prompt(self) -> Sequence[SamplingParams]:
        count = len(self.prompts)
        if isinstance(self.params, SamplingParams):
            return [self.params] * count
        if len(self.params) != count:
            raise RequestError(f"there are {count} prompts but {len(self.params)} SamplingParams")
        return self.params

    def loras_by_prompt(self) -> Sequence[str | None]:
        count = len(self.prompts)
        names = (
            [self.lora] * count if self.lora is None or isinstance(self.lora, str) else self.lora
        )
        if not (
            isinstance(names, Sequence) and all(isinstance(each, str | None) for each in names)
        ):
            raise RequestError(
                Param("lora"), "must be an adapter's name, or a list with one for each prompt"
            )
        if len(names) != count:
            raise RequestError(Param("lora"), f"has {len(names)} names, for {count} prompts")
        return names


class RequestLimits(NamedTuple):
    """The sizes of a `Layout` that a request must fit. A process without JAX can hold these."""

    vocab: int
    context: int
    length: int
    sequences: int
    page_size: int
    pages: int
    model_length: int  # The most that `length` could be.
    cache_groups: tuple[CacheGroup, ...] = ()
    pooling: Pooling | None = None
    pooled_width: int = 0
    vision: Vision | None = None

    def too_long(self, size: str, tokens: int) -> PromptTooLongError:
        """The refusal of a prompt, whose `size` is in words."""
        if self.context < self.length:
            remedy = f"shorten it, or raise {flag('context_length')}"
        elif self.length < self.model_length:
            remedy = f"shorten it, or raise {flag('max_cache_length')}, up to {self.model_length}"
        else:
            remedy = f"shorten it, since {flag('max_cache_length')} is at the model's own limit"
        return PromptTooLongError.of(size, tokens=tokens, limit=self.context, remedy=remedy)


@contextmanager
def naming_prompt(index: int, of: int) -> Iterator[None]:
    """Makes an error that is raised inside say which prompt is at fault, if there are several."""
    try:
        yield
    except RequestError as error:
        if of > 1:
            error.args += (f"(at index {index} of {of} prompts)",)
        raise


class InputProcessor:
    """Its work is done on the caller's thread, and never on the engine's."""

    def __init__(
        self, tokenizer: Tokenizer, limits: RequestLimits, config: EngineConfig | None = None
    ) -> None:
        config = config or EngineConfig()
        self._defaults = RequestDefaults(config)
        self.tokenizer = tokenizer
        self.limits = limits
        self._images = (
            ImageReader(limits.vision, config.max_images, config.allowed_media_domains or ())
            if limits.vision
            else None
        )

    def admit(self, query: Query, tenant: str = "") -> list[Request]:
        """A request for each of the query's prompts, which the scheduler can trust."""
        requests = []
        wanted = zip(query.prompts, query.params_by_prompt(), query.loras_by_prompt())
        for index, (prompt, params, lora) in enumerate(wanted):
            if query.stream and params.num_beams > 1:
                raise RequestError(
                    Param("stream"),
                    "cannot be used with `num_beams`: beam search cannot be streamed, since its "
                    "best answer is known only at the end",
                )
            params = self._defaults.for_params(params)
            pooling_inputs.check_task(self.limits.pooling, prompt)
            with naming_prompt(index, of=len(query.prompts)):
                if isinstance(prompt, PoolingInput):
                    requests.append(self._pooling_request(prompt, params, lora, tenant))
                else:
                    requests.append(self._request(prompt, params, query.add_bos, lora, tenant))
        return requests

    def encode(self, text: str, add_bos: bool = True, *, may_be_cut: bool = False) -> list[int]:
        self._check_text(text, may_be_cut)
        if add_bos and self.limits.pooling:
            return self.tokenizer.encode_input(text, None)[0]
        return self.tokenizer.encode(text) if add_bos else self.tokenizer.encode_with_specials(text)

    def encode_chat(self, conversation: Conversation, tenant: str = "") -> list[int]:
        chat, _ = self._render(conversation, tenant, may_be_cut=False)
        return chat.ids

    def check_ids(self, name: str | Param, ids: Iterable[int]) -> None:
        """Refuses anything that is not a token of the model. The error calls the ids `name`."""
        vocab = self.limits.vocab
        for token in ids:
            whole = type(token) is int or (
                isinstance(token, Integral) and not isinstance(token, bool)
            )
            if not (whole and 0 <= token < vocab):
                raise RequestError(name, f"has {token!r:.40}; token ids run from 0 to {vocab - 1}")

    def _request(
        self,
        prompt: RawPrompt | Conversation,
        params: SamplingParams,
        add_bos: bool,
        lora: str | None,
        tenant: str,
    ) -> Request:
        may_be_cut = params.truncate_prompt_tokens is not None
        grammar = GrammarSpec.of(params.json_schema, params.regex)
        answer_format = None
        starts_turn = False
        tiles: tuple[Tile, ...] = ()
        ids: Sequence[int]
        if isinstance(prompt, Conversation):
            conversation = prompt.with_answer_schema(params.json_schema)
            if conversation.tools.allowed and params.num_beams > 1:
                raise RequestError(Param("tools"), "cannot be used with `num_beams`")
            chat, tiles = self._render(conversation, tenant, may_be_cut)
            ids = chat.ids
            starts_turn = not conversation.continue_final_message
            grammar, answer_format = grammar_and_format(chat, conversation, grammar)
        elif isinstance(prompt, str):
            ids = self.encode(prompt, add_bos, may_be_cut=may_be_cut) if prompt else []
        else:
            ids = prompt
        uncut_length, ids = len(ids), self._fit_prompt(ids, params)
        if tiles and len(ids) < uncut_length:
            raise RequestError(
                Param("truncate_prompt_tokens"), "cannot cut a prompt that has images"
            )
        self.check_ids(Param("logit_bias"), params.logit_bias)
        self.check_ids(Param("stop_token_ids"), params.stop_token_ids)
        max_tokens = self._fit_answer(len(ids), params)
        return Request(
            ids, params, max_tokens, starts_turn, grammar, answer_format, lora, tenant, tiles=tiles
        )

    def _pooling_request(
        self, given: PoolingInput, params: SamplingParams, lora: str | None, tenant: str
    ) -> Request:
        pooling, width = self.limits.pooling, self.limits.pooled_width
        assert pooling is not None
        if given.dimensions is not None and not 0 < given.dimensions <= width:
            raise RequestError(Param("dimensions"), f"is {given.dimensions}; use 1 to {width}")
        ids, second = pooling_inputs.encode(given, pooling, self.tokenizer, self.limits.context)
        self.check_ids("the input", ids)
        return Request(
            list(map(int, ids)),
            params,
            max_tokens=0,
            lora=lora,
            tenant=tenant,
            pooling=pooling,
            second_text=second,
        )

    def _render(
        self, conversation: Conversation, tenant: str, may_be_cut: bool
    ) -> tuple[RenderedChat, tuple[Tile, ...]]:
        conversation = self._defaults.for_conversation(conversation)
        written = [conversation.messages, conversation.tools.shown, conversation.template_values]
        self._check_text(
            json.dumps([written, conversation.answer_schema], ensure_ascii=False, default=str),
            may_be_cut,
        )
        if not conversation.images:
            return render_and_encode(self.tokenizer, conversation), ()
        if self._images is None or self.limits.vision is None:
            return render_and_encode(self.tokenizer, image_inputs.without_images(conversation)), ()
        sources = [image.source for image in conversation.images]
        images = self._images.read(sources, tenant, self._check_image_tokens)
        return image_inputs.render_with_images(
            self.tokenizer, self.limits.vision, conversation, images
        )

    def _check_image_tokens(self, tokens: int) -> None:
        if tokens > self.limits.context:
            raise self.limits.too_long(f"{tokens} tokens of images alone", tokens)

    def _check_text(self, text: str, may_be_cut: bool) -> None:
        """Refuses text that cannot fit, without the cost of tokenizing it."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise RequestError(
                "the prompt is not valid Unicode: it has a lone surrogate"
            ) from error
        fewest_tokens = ceil_div(size, self.tokenizer.longest_token)
        if fewest_tokens > self.limits.context and not may_be_cut:
            raise self.limits.too_long(f"{size} bytes", fewest_tokens)

    def _fit_prompt(self, ids: Sequence[int], params: SamplingParams) -> list[int]:
        """The prompt's checked ids, cut only if the caller asked for that."""
        limits = self.limits
        if len(ids) == 0:
            raise RequestError("the prompt is empty")
        if kept := params.truncate_prompt_tokens:
            room = limits.length - min(params.max_tokens or 1, limits.length - 1)
            ids = ids[-(kept if kept > 0 else min(limits.context, room)) :]
        if len(ids) > limits.context:
            raise limits.too_long(f"{len(ids)} tokens", len(ids))
        self.check_ids("the prompt", ids)
        return list(map(int, ids))

    def _fit_answer(self, prompt_length: int, params: SamplingParams) -> int:
        """The most tokens that an answer may have."""
        room = self.limits.length - prompt_length
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        if params.num_beams == 1:
            return max_tokens
        fitting = self._room_for_beams(params.num_beams, prompt_length)
        if max_tokens > fitting and (max_tokens < room or fitting < 1):
            raise RequestError(
                f"{params.num_beams} beams of {max_tokens} tokens do not fit the cache; lower",
                Param("max_tokens"),
            )
        return min(max_tokens, fitting)

    def _room_for_beams(self, beams: int, prompt_length: int) -> int:
        """The longest answer that a search could finish alone. A longer would block the queue."""
        limits = self.limits
        if beams > limits.sequences:
            raise RequestError(
                Param("num_beams"),
                f"is {beams}, and this engine's batch size is {limits.sequences}",
            )
        prompt_pages = prompt_length // limits.page_size
        longest = limits.length
        for group in limits.cache_groups:
            held = pages_held(group.spec, limits.length, limits.page_size)
            if group.pages < beams * held:
                own_pages = (group.pages - min(prompt_pages, held)) // beams
                longest = min(longest, (prompt_pages + own_pages) * limits.page_size)
        return longest - prompt_length
