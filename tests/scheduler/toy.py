"""The real loop over a toy device, whose next token is a hash of the cache as the pages show it.

A wrong page table, a missed copy or a stale page therefore changes the tokens. Each slot of
the cache holds a token's whole context, so that every cache group can check all that it sees.
"""

import copy
import zlib
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

from jetllama import JetllamaError, SamplingParams
from jetllama.api.outputs import Prefill
from jetllama.cache_groups import CacheGroup, FullCache, WindowCache
from jetllama.grammar.constraint import allows
from jetllama.runtime.input_processor import Query
from jetllama.runtime.local_client import LocalClient
from jetllama.runtime.loop import EngineLoop
from jetllama.scheduler.costs import Costs
from jetllama.scheduler.request_state import RequestState
from jetllama.step import (
    FIRST_TILE_ROW,
    NO_ADAPTER,
    NO_HIDDEN_STATE,
    NO_TARGET,
    OPTIONS_DTYPE,
    TOP_CANDIDATES,
    Adapter,
    CopyPage,
    EncodeTile,
    Forward,
    ForwardWithImages,
    LoadAdapter,
    LoadSlot,
    RestorePage,
    Sample,
    SavePage,
    fed_from,
)
from jetllama.tokenization.tokenizer import ByteTokenizer
from jetllama.vision import Tile

PAGE = 4
LONGEST = 32
TILE = 6  # Tokens in a tile, so that each crosses the edge of a page.
PLACEHOLDER = 255
STOP = 0
TOKENIZER = ByteTokenizer(256)
LOGPROBS = -np.sqrt(np.arange(1, TOP_CANDIDATES + 1, dtype=np.float32))  # By rank.
# A grammar that is simple enough to follow by hand: a token from each set in turn, 16 in all.
REGEX = r"([\x01\x02][\x03\x04]){8}"
_TURNS = ({1, 2}, {3, 4})
_REGEX_LENGTH = 16


# An adapter adds its one byte to each token that goes into the cache.
ADAPTERS = {name: Adapter(name, bytes([shift]), {}) for shift, name in enumerate("abc", 1)}


def cached(token, adapter):
    return (token + adapter.digest[0]) % 256 if adapter else token


def tile_at(start, image):
    """An image is a small number. The toy's tower makes a token of each of its pixels."""
    pixels = np.arange(TILE, dtype=np.uint8) + 100 + TILE * image
    return Tile(start, start + TILE, bytes([image]), pixels)


def prompt_as_seen(request):
    tokens = list(request.prompt)
    for tile in request.tiles:
        tokens[tile.start : tile.end] = tile.pixels.tolist()
    return tokens


def ranking(context):
    """Tokens, likeliest first. The first is often the token before last, so drafts are often right."""
    digest = zlib.crc32(bytes(context))
    choice = digest % 20
    best = choice if choice < 6 or len(context) < 2 else context[-2]
    others = [(token + digest // 20) % TOP_CANDIDATES for token in range(TOP_CANDIDATES)]
    return [best, *(token for token in others if token != best)][:TOP_CANDIDATES]


def solo(request):
    """The greedy answer, worked out with no scheduler, pages or llguidance."""
    params = request.params
    prompt, answer = prompt_as_seen(request), []
    while len(answer) < request.max_tokens and answer[-1:] != [STOP]:
        context = [cached(token, ADAPTERS.get(request.lora)) for token in prompt + answer]
        candidates = [*params.logit_bias, *ranking(context)]
        if params.regex:
            if len(answer) == _REGEX_LENGTH:
                break
            candidates = [token for token in candidates if token in _TURNS[len(answer) % 2]]
        answer.append(candidates[0])
    return answer


@dataclass
class _State:
    kv_cache: dict = field(default_factory=dict)  # By group, page and offset in the page.
    host_cache: dict = field(default_factory=dict)  # The same.
    contexts: list = field(default_factory=list)  # Of each token of the last forward pass.
    last: dict = field(default_factory=dict)  # By slot.
    bias: dict = field(default_factory=dict)  # By slot. Any bias makes its token the likeliest.
    adapters: dict = field(default_factory=dict)  # By LoRA slot.
    tile_rows: dict = field(default_factory=dict)  # By the id that stands for the row in a span.


def spec_of(kind):
    """A kind of cache is None for a full one, or a window, or its spec itself."""
    if kind is None:
        return FullCache()
    return WindowCache(kind) if isinstance(kind, int) else kind


def _slot(group, tables, position):
    return group, tables[group][position // PAGE], position % PAGE


def _state(group, tables, length):
    return group, tables[group][(length - 1) // PAGE], 0


def _copy(group, source, source_page, target, target_page):
    for offset in range(PAGE):
        target[group, target_page, offset] = source.get((group, source_page, offset))


def _embed(state, span):
    """The span with its tiles' rows. It may not end inside a tile."""
    last_row = span.tokens[-1] - FIRST_TILE_ROW
    assert last_row < 0 or last_row % TILE == TILE - 1
    return span._replace(tokens=[state.tile_rows.get(token, token) for token in span.tokens])


@dataclass
class _Output:
    runner: "ToyRunner"
    words: np.ndarray
    is_lost: bool

    def __array__(self, *_, **__):
        if self.is_lost:
            raise RuntimeError("device lost")
        self.runner.unread -= 1
        return self.words


class ToyRunner:
    load_seconds = 0.0
    compiled = 0
    replaced_kernels = ()

    def __init__(self, layout):
        self.layout = layout
        self.steps = []
        self.launches = []  # Each with `unread` at the time. A step that has masks may take two.
        self.unread = 0  # Launches that have an output which the host has not yet waited for.
        self.states = 0
        self.next_failure = None  # "launch" or "read": where the next step goes wrong.
        self.failures = 0

    def new_state(self):
        self.states += 1
        return _State()

    def run(self, state, step):
        self.launches.append((step, self.unread))
        if step.spans or step.preparations:
            self.steps.append(step)
        failure = self.next_failure if step.rows else None
        if failure:
            self.next_failure = None
            self.failures += 1
            if failure == "launch":
                raise RuntimeError("device lost")
        outputs = []
        for operation in step.operations(self.layout.sample_rows):
            match operation:
                case CopyPage(group, source, target):
                    _copy(group, state.kv_cache, source, state.kv_cache, target)
                case SavePage(group, page, host_page):
                    assert host_page < self.layout.cache_groups[group].host_pages
                    _copy(group, state.kv_cache, page, state.host_cache, host_page)
                case RestorePage(group, host_page, page):
                    _copy(group, state.host_cache, host_page, state.kv_cache, page)
                case LoadSlot(slot=slot, bias=bias):
                    state.bias[slot] = bias
                case LoadAdapter(lora_slot, adapter):
                    state.adapters[lora_slot] = adapter
                case EncodeTile(tile_slot, pixels):
                    assert tile_slot < self.layout.tile_slots
                    first_row = FIRST_TILE_ROW + tile_slot * TILE
                    state.tile_rows.update(enumerate(pixels.tolist(), first_row))
                case ForwardWithImages(spans):
                    state.contexts = self._forward(state, [_embed(state, each) for each in spans])
                case Forward(spans):
                    state.contexts = self._forward(state, spans)
                case Sample(rows, masks):
                    packed = [self._sample(state, row, masks.get(i)) for i, row in enumerate(rows)]
                    outputs.append(np.stack(packed))
        if outputs:
            self.unread += 1
            outputs[0] = _Output(self, outputs[0], is_lost=bool(failure))
        return outputs

    def _forward(self, state, spans):
        """Writes the tokens, and only then checks what each one sees. Returns their contexts."""
        written = []
        groups = self.layout.cache_groups
        paged = [index for index, each in enumerate(groups) if not each.has_states]
        recurrent = [index for index, each in enumerate(groups) if each.has_states]
        states_before = dict(state.kv_cache)  # No span may need a state that another writes now.
        for tokens, length, tables, lora_slot, _ in spans:
            adapter = None if lora_slot == NO_ADAPTER else state.adapters[lora_slot]
            start = length - len(tokens)
            context = state.kv_cache[_slot(0, tables, start - 1)] if start else ()
            assert len(context) == start and max(tokens) < FIRST_TILE_ROW
            for position, token in enumerate(tokens, start):
                context += (cached(state.last[fed_from(token)] if token < 0 else token, adapter),)
                for group in paged:
                    state.kv_cache[_slot(group, tables, position)] = context
                written.append((tables, context))
            for group in recurrent:
                source, target = (_state(group, tables, each) for each in (start, length))
                assert (
                    not start or states_before[source] == state.kv_cache[source] == context[:start]
                )
                state.kv_cache[target] = context
        for tables, context in written:
            for group in paged:
                spec = groups[group].spec
                for at in range(spec.first_visible(len(context) - 1), len(context)):
                    assert state.kv_cache[_slot(group, tables, at)] == context[: at + 1]
        assert len(spans) <= self.layout.sequences and len(written) <= self.layout.step_tokens
        return [context for _, context in written]

    def _sample(self, state, row, mask):
        if row.hidden == NO_HIDDEN_STATE:
            return np.zeros(2 * (1 + TOP_CANDIDATES), np.int32)
        ranked = ranking(state.contexts[row.hidden])
        (options,) = np.frombuffer(row.options, OPTIONS_DTYPE)
        candidates = [*state.bias[row.slot], *ranked] if options["adjusted"] else ranked
        if options["masked"]:
            candidates = [token for token in candidates if allows(mask, token)]
        token = candidates[0] if row.target == NO_TARGET else row.target
        state.last[row.slot] = token
        logprobs = np.concatenate([LOGPROBS[:1], LOGPROBS])
        return np.concatenate([np.array([token, *ranked], np.int32), logprobs.view(np.int32)])


class Toy:
    """Has no thread: each `step` is one turn of the loop."""

    def __init__(
        self,
        pages,
        batch_size,
        budget,
        drafts=0,
        rows=None,
        max_queue=None,
        *,
        host_pages=0,
        costs=None,
        longest=LONGEST,
    ):
        """`pages` is a count, or a dict that has one for each group's kind. See `spec_of`."""
        counts = pages if isinstance(pages, dict) else {None: pages}
        groups = [
            CacheGroup(spec_of(kind), (layer,), count, host_pages)
            for layer, (kind, count) in enumerate(counts.items())
        ]
        layout = SimpleNamespace(
            model=SimpleNamespace(
                vocab=256,
                max_length=longest,
                rope=SimpleNamespace(long_after=None),
                pooling=None,
                pooled_width=0,
                vision=None,
            ),
            pages=max(counts.values()),
            host_pages=host_pages,
            cache_groups=groups,
            restored_pages_per_step=3,
            page_size=PAGE,
            length=longest,
            context=longest,
            sequences=batch_size,
            step_tokens=budget,
            sample_rows=rows or budget,
            draft_tokens=drafts,
            lora_slots=2,
            tile_slots=budget // TILE + batch_size,
        )
        self.runner = ToyRunner(layout)
        self.loop = EngineLoop(
            self.runner, TOKENIZER, max_queue, threaded=False, costs=costs or Costs()
        )
        self.scheduler = self.loop.scheduler
        self.client = LocalClient([self.loop])
        self.states = {}
        self.prefills = {}
        self.deltas = {}
        self.errors = {}

    def submit(self, prompt, max_tokens, adapter=None, tenant="", images=None, **options):
        """`images` has the image of each tile, by where it starts. Those tokens are replaced."""
        tiles = tuple(tile_at(*each) for each in sorted((images or {}).items()))
        prompt = list(prompt)
        for tile in tiles:
            prompt[tile.start : tile.end] = [PLACEHOLDER] * TILE
        if "regex" not in options:
            options["stop_token_ids"] = [STOP]
        params = SamplingParams(max_tokens=max_tokens, **options)
        (request,) = self.client.input_processor.admit(Query([prompt], params, adapter), tenant)
        request = replace(request, tiles=tiles)
        self.deltas[request] = []
        grammar = request.grammar and self.client.grammars.compile(request.grammar)
        self.states[request] = RequestState(request, self._sink, ADAPTERS.get(adapter), grammar)
        self.loop.submit([self.states[request]])
        return request

    def _sink(self, request, output):
        assert request not in self.errors
        if isinstance(output, JetllamaError):
            self.errors[request] = output
        elif isinstance(output, Prefill):
            assert request not in self.prefills
            self.prefills[request] = copy.deepcopy(output)  # As it would cross to another process.
        else:
            assert request in self.prefills
            self.deltas[request].append(output)

    def step(self):
        """Returns the step that was launched last."""
        self.loop.turn()
        # The loop recovers from any error, the toy's own assertions among them.
        assert self.runner.states <= 1 + self.runner.failures, "a step failed unasked"
        return self.runner.steps[-1] if self.runner.steps else None

    def finish(self):
        for _ in range(1000):
            if not self.loop.unfinished:
                return
            self.step()
        raise AssertionError("some request does not end")

    def tokens(self, request, answer=0):
        deltas = [delta for delta in self.deltas[request] if delta.answer == answer]
        return [token for delta in deltas for token in delta.token_ids]

    def finished(self, request):
        """How many of the request's answers have ended."""
        return sum(delta.finish_reason is not None for delta in self.deltas[request])
