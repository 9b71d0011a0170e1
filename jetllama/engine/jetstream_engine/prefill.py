"""Runs a prompt in a small KV cache of its own, which `insert` later copies to a slot."""

from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from flax import struct

from jetllama.checkpoint_convert.readers.peft import DIGEST_BYTES
from jetllama.engine import page_programs, programs
from jetllama.engine.fixed_pages import fixed_tables
from jetllama.engine.layout import Layout, buckets
from jetllama.engine.operations import ONLY_SIZE, Lowering, State
from jetllama.engine.runner import Runner
from jetllama.kernels.batch import KVCache
from jetllama.models.decoder import Decoder
from jetllama.step import NO_ADAPTER, NO_TOKEN, Adapter, LoadAdapter, Row, Span, Step, StepOutput
from jetllama.util.arrays import Leaf, ceil_div

_MIN_PREFIX_TOKENS = 256  # Each size of `Prefix` is compiled, and a smaller one saves little.


class PrefixCacheEntry(TypedDict):
    """What JetStream passes from chunk to chunk and keeps in its prefix cache: only arrays."""

    kv_cache: KVCache
    length: Leaf  # The number of tokens in `kv_cache`.
    adapter: Leaf  # The digest of the adapter that computed those tokens.


def _digest(adapter: Adapter | None) -> Leaf:
    return np.frombuffer(adapter.digest if adapter else bytes(DIGEST_BYTES), np.uint8)


class Prefix(struct.PyTreeNode):
    """A prompt's own small KV cache. It shares nothing, so it can be deleted or resharded."""

    kv_cache: KVCache
    tokens: tuple[int, ...] = struct.field(pytree_node=False)  # Each sample's first token.
    length: int = struct.field(pytree_node=False)  # 0 if the prompt was refused.
    options: tuple[bytes, ...] = struct.field(pytree_node=False)
    adapter: Adapter | None = struct.field(pytree_node=False, default=None)

    def __getitem__(self, key: str) -> PrefixCacheEntry:
        """JetStream reads `prefix["cache"]`."""
        if key != "cache":
            raise KeyError(key)
        length = np.array(self.length, np.int32)
        return PrefixCacheEntry(
            kv_cache=self.kv_cache, length=length, adapter=_digest(self.adapter)
        )


class CachedPrefix(NamedTuple):
    """A cache entry that JetStream says holds the first `length` tokens of a prompt."""

    cache: PrefixCacheEntry
    length: int

    def usable(self, adapter: Adapter | None, is_recurrent: bool) -> bool:
        """Whether the entry is valid for this prompt and adapter.

        JetStream matches by tokens alone, so it may be another adapter's or a refused prompt's.
        A recurrent state serves only a prompt that starts with all of the entry's tokens.
        """
        same_adapter = np.array_equal(self.cache["adapter"], _digest(adapter))
        cached = int(self.cache["length"])
        return (
            same_adapter and (cached if is_recurrent else 1) <= self.length <= cached and cached > 0
        )


def _page_count(kv_cache: KVCache) -> int:
    return max(len(pages.values) for pages in kv_cache)


class Prefiller:
    """Runs prompts, with a runner for each size of KV cache.

    With adapters, the runners share one LoRA slot, which holds the latest adapter.
    """

    def __init__(self, layout: Layout, model: Decoder) -> None:
        max_pages = ceil_div(layout.context, layout.page_size)
        self.sizes = buckets(_MIN_PREFIX_TOKENS // layout.page_size, max_pages)  # In pages.
        self.takes_adapters = layout.lora_slots > 0
        self._runners = [Runner(self._layout(layout, pages), model) for pages in self.sizes]
        self._is_recurrent = layout.model.is_recurrent
        self._is_long = layout.may_be_long
        self._bank: list[jax.Array] | None = None
        self._loaded_adapter: Adapter | None = None

    def _layout(self, engine_layout: Layout, pages: int) -> Layout:
        length = pages * engine_layout.page_size
        tokens = min(engine_layout.step_tokens, length)
        return replace(
            engine_layout,
            sequences=1,
            pages=pages,
            host_pages=0,
            has_fixed_slots=True,
            length=length,
            step_tokens=tokens,
            sample_rows=1,
            min_token_bucket=min(64, tokens),
            lora_slots=int(self.takes_adapters),
        )

    def use_weights(self, model: Decoder) -> None:
        for runner in self._runners:
            runner.use_weights(model)

    @property
    def model(self) -> Decoder:
        return self._runners[0].model

    def programs(self, chunked: bool) -> list[tuple[Runner, Lowering, int]]:
        """Every program that `run` can need."""
        work: list[tuple[Runner, Lowering, int]] = []
        for runner in self._runners:
            layout = runner.layout
            work += [(runner, programs.lower_forward, size) for size in layout.token_buckets]
            work += [(runner, programs.lower_sample, layout.row_buckets[0])]
            work += [(runner, programs.lower_state, ONLY_SIZE)]
            if chunked:
                work += [
                    (runner, page_programs.lower_insert, n) for n in self.sizes if n <= layout.pages
                ]
            if self.takes_adapters:
                work += [(runner, programs.lower_load_adapter, ONLY_SIZE)]
        if self.takes_adapters:
            work += [(self._runners[0], programs.lower_empty_bank, ONLY_SIZE)]
        return work

    def run(
        self,
        prompt: list[int],
        options: tuple[bytes, ...],
        adapter: Adapter | None,
        cached_prefix: CachedPrefix | None,
    ) -> Prefix:
        """Prefills, and samples a token for each of `options`: NO_TOKEN for an empty prompt."""
        if not (prompt and cached_prefix and cached_prefix.usable(adapter, self._is_recurrent)):
            cached_prefix = None
        runner, state = self._start(len(prompt), adapter, cached_prefix)
        chunk = runner.layout.step_tokens
        tables = fixed_tables(runner.layout, len(prompt))
        lora_slot = NO_ADAPTER if adapter is None else 0
        tokens: list[int] = []
        for start in range(cached_prefix.length if cached_prefix else 0, len(prompt), chunk):
            tokens = prompt[start : start + chunk]
            runner.run(
                state, Step([Span(tokens, start + len(tokens), tables, lora_slot, self._is_long)])
            )

        def first_token(packed: bytes) -> int:
            row = Row(hidden=len(tokens) - 1, position=len(prompt), options=packed)
            return int(StepOutput.read(runner.run(state, Step(rows=[row]))).tokens[0])

        first = tuple(first_token(packed) if prompt else NO_TOKEN for packed in options)
        return Prefix(state.kv_cache, first, len(prompt), options, adapter)

    def _start(
        self, length: int, adapter: Adapter | None, cached_prefix: CachedPrefix | None
    ) -> tuple[Runner, State]:
        """A runner and a new KV cache. `cached_prefix` is copied in, since it may be reused."""
        min_pages = _page_count(cached_prefix.cache["kv_cache"]) if cached_prefix else 0
        runner = next(
            r for r in self._runners if r.layout.length >= length and r.layout.pages >= min_pages
        )
        if self._bank is None:
            self._bank = self._runners[0].new_bank()
        state = runner.new_state_with(self._bank)
        if adapter is not None and adapter is not self._loaded_adapter:
            runner.run(state, Step(preparations=[LoadAdapter(0, adapter)]))
            self._bank = state.lora_bank
            self._loaded_adapter = adapter
        if cached_prefix:
            copy_to_slot(
                runner,
                state,
                cached_prefix.cache["kv_cache"],
                cached_prefix.length,
                slot=0,
                token=0,
            )
        return runner, state


def copy_to_slot(
    runner: Runner, state: State, kv_cache: KVCache, length: int, slot: int, token: int
) -> None:
    """Copies a prefix's KV cache to a slot's pages, and makes `token` the slot's last token."""
    placed: Any = jax.device_put(kv_cache, state.kv_cache[0].values.sharding)
    program = runner.program(page_programs.lower_insert, _page_count(kv_cache))
    where = np.array([slot, length, token], np.int32)
    state.kv_cache, last = program(state.kv_cache, state.sampler.last, placed, where)
    state.sampler = state.sampler.replace(last=last)
