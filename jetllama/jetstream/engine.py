"""JetStream's Engine: prefill, insert and generate, each as the one step or a page copy.

That API can neither refuse nor preempt, so each slot owns a fixed range of pages.
"""

import logging
from array import array
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jetllama.arrays import ceil_div, round_up
from jetllama.engine import programs
from jetllama.engine.config import EngineConfig
from jetllama.engine.devices import find_devices, refuse_other_hosts
from jetllama.engine.layout import SPLIT, Layout, bucket_for, buckets
from jetllama.engine.operations import ONLY_SIZE, State
from jetllama.engine.prefix_queues import Role
from jetllama.engine.runner import Runner, warm_up
from jetllama.engine.source import Source
from jetllama.errors import ConfigError, RequestError
from jetllama.jetstream.compat import import_jetstream
from jetllama.jetstream.tokenizer import BOS_IF_NEEDED, VERBATIM, JetStreamTokenizer
from jetllama.kernels.batch import Pool
from jetllama.models.decoder import Decoder
from jetllama.scheduler.params import SamplingParams
from jetllama.step import NO_TOKEN, Options, Row, Span, Step, StepOutput, fed_from
from jetllama.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
api = import_jetstream("engine.engine_api")
_Base: Any = api.Engine
_SHORTEST_PREFIX = 256  # Tokens. Each size of Prefix is compiled, and a small one saves little.


class Prefix(struct.PyTreeNode):
    """A prompt's own small pool. It shares nothing, so it can be deleted or moved to another mesh."""

    pool: Pool
    tokens: tuple[int, ...] = struct.field(pytree_node=False)  # The first of each sample.
    length: int = struct.field(pytree_node=False)  # 0 if the prompt was refused.
    options: tuple[bytes, ...] = struct.field(pytree_node=False)


@dataclass
class _Slot:
    prompt: int
    sent: int  # Tokens that the orchestrator has. At 0, the first is waiting in `sampler.last`.
    options: bytes


@dataclass
class DecodeState:
    device: State
    slots: dict[int, _Slot]


def _result_tokens(data: jax.Array, samples: int = 1) -> Any:
    return api.ResultTokens(
        data=data, tokens_idx=(0, 1), valid_idx=(1, 2), length_idx=(2, 3), samples_per_slot=samples
    )


@jax.jit
def _report(
    tokens: jax.Array, previous: jax.Array, counts: jax.Array, stops: jax.Array, filler: int
) -> jax.Array:
    """[slots, 3]: token, valid, length. Later JetStreams overlook a stop token that comes first."""
    valid = (counts > 0) & ~((counts == 2) & (previous[:, None] == stops).any(1))
    return jnp.stack([jnp.where(valid, tokens, filler), valid, counts], axis=1)


class JetStreamEngine(_Base):  # type: ignore[misc]
    """A model behind the API that JetStream's orchestrator drives. `create` makes one."""

    samples_per_slot = 1
    colocated_cpus = None
    use_chunked_prefill = False  # `prefill` does its own chunking.

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, options: Options | None = None
    ) -> None:
        self.runner = runner
        self.layout = runner.layout
        self.tokenizer = tokenizer
        self._options = options or Options()
        self._stops = np.array(sorted(tokenizer.stop_ids), np.int32)
        # Later JetStreams send the client even an invalid row's token, so it is a stop token.
        self._filler = min(tokenizer.stop_ids, default=0)
        self._random = np.random.default_rng()
        layout = self.layout
        longest = ceil_div(layout.context, layout.page_size)
        self._prefillers = [
            Runner(self._prefix_layout(pages), runner.model)
            for pages in buckets(_SHORTEST_PREFIX // layout.page_size, longest)
        ]

    @classmethod
    def create(
        cls,
        config: EngineConfig,
        devices: list[Any] | None = None,
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> "JetStreamEngine":
        """JetStream's requests carry no sampling options, so these hold for all of them."""
        try:
            SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p)  # Checks them.
        except RequestError as error:
            raise ConfigError(str(error)) from error
        config.refuse_replicas("here; create an engine for each group of devices")
        devices = devices or find_devices()
        refuse_other_hosts(devices)
        # An engine that has all the devices leaves none for another to prefill or generate on.
        role = Role.INTERLEAVED if len(devices) == jax.local_device_count() else Role.UNKNOWN
        source = Source.open(config)
        tokenizer = source.tokenizer()
        runner = source.load(source.layout(devices, role))
        return cls(runner, tokenizer, Options.sampling(temperature, top_k, top_p))

    def _prefix_layout(self, pages: int) -> Layout:
        length = pages * self.layout.page_size
        tokens = min(self.layout.step_tokens, length)
        return replace(
            self.layout,
            sequences=1,
            pages=pages,
            length=length,
            step_tokens=tokens,
            sample_rows=1,
            fewest_tokens=min(64, tokens),
        )

    def warm_up(self, prefill: bool = True, generate: bool = True) -> None:
        """Compiles all that serving will run. JetStream's own warm-up steps no filled slot."""
        work: list[Any] = []
        for runner in self._prefillers if prefill else ():
            work += [(runner, programs.lower_forward, n) for n in runner.layout.token_buckets]
            work += [(runner, programs.lower_sample, runner.layout.row_buckets[0])]
            work += [(runner, programs.lower_state, ONLY_SIZE)]
        if generate:
            layout = self.layout
            runner = self.runner
            for lowering, sizes in (
                (programs.lower_forward, layout.token_buckets),
                (programs.lower_sample, layout.row_buckets),
            ):
                largest = bucket_for(sizes, layout.sequences)
                work += [(runner, lowering, n) for n in sizes if n <= largest]
            work += [(runner, programs.lower_insert, r.layout.pages) for r in self._prefillers]
            self.generate(None, self.init_decode_state())
        warm_up(work)

    @property
    def max_concurrent_decodes(self) -> int:
        return self.layout.sequences

    @property
    def max_prefill_length(self) -> int:
        """JetStream takes only these powers of two. There must be room for the two marks."""
        return bucket_for(buckets(16, 32768), min(self.layout.context + 2, 32768))

    @property
    def prefill_chunk_size(self) -> int:
        return self.layout.step_tokens

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.layout.mesh

    def load_params(self, *_: Any, **__: Any) -> Decoder:
        return self.runner.model

    def get_prefix_destination_sharding(self) -> Any:
        """Split as the cache is, so that each device queues only its own heads."""
        return jax.sharding.NamedSharding(self.mesh, SPLIT)

    def get_tokenizer(self) -> Any:
        return import_jetstream("engine.tokenizer_pb2").TokenizerParameters()

    def build_tokenizer(self, metadata: Any = None) -> JetStreamTokenizer:
        return JetStreamTokenizer(self.tokenizer)

    def init_decode_state(self, *_: Any, **__: Any) -> DecodeState:
        return DecodeState(self.runner.new_state(), {})

    def _prompt(self, padded_tokens: jax.Array, true_length: int) -> list[int]:
        """Empty if it cannot be run. An exception here would kill JetStream's process."""
        ids: list[int] = np.asarray(padded_tokens)[:true_length].tolist()
        cut = len(ids) < true_length
        if ids[:2] == [BOS_IF_NEEDED, VERBATIM]:
            ids = ids[2:]
        elif ids[:1] == [BOS_IF_NEEDED]:
            ids = self.tokenizer.with_bos(ids[1:])
        fits = 0 < len(ids) <= min(self.layout.context, self.layout.length - 1) and not cut
        if fits and min(ids) >= 0 and max(ids) < self.layout.model.vocab:
            return ids
        logger.warning("A prompt of %d tokens was empty, too long or out of range", true_length)
        return []

    def prefill(
        self,
        *,
        params: Decoder | None = None,
        existing_prefix: Prefix | None = None,
        padded_tokens: jax.Array,
        true_length: int,
        sampler: Any = None,
        request_id: Any = None,
        rng: Any = None,
        num_samples: int = 1,
    ) -> tuple[Prefix, Any]:
        if existing_prefix is not None or sampler is not None:
            raise NotImplementedError("`existing_prefix` and `sampler` are not supported")
        prompt = self._prompt(padded_tokens, int(true_length))
        runner = next(r for r in self._prefillers if r.layout.length >= len(prompt))
        state = runner.new_state()
        chunk = runner.layout.step_tokens
        pages = array("i", range(runner.layout.pages))
        for start in range(0, len(prompt), chunk):
            tokens = prompt[start : start + chunk]
            runner.run(state, Step([Span(tokens, start + len(tokens), pages)]))
        seeds = self._random.integers(1 << 32, size=num_samples)
        options = tuple(self._options._replace(seed_low=int(seed)).pack() for seed in seeds)
        first = np.empty(num_samples, np.int32)
        for sample, packed in enumerate(options):
            row = Row(hidden=(len(prompt) - 1) % chunk, position=len(prompt), options=packed)
            first[sample] = StepOutput.read(runner.run(state, Step(rows=[row]))).tokens[0]
        valid = (first != NO_TOKEN) & bool(prompt)
        data = np.stack([np.where(valid, first, self._filler), valid, np.ones_like(first)], axis=1)
        # JetStream 0.2.2 gives this the prefix's sharding too, so its columns must split as heads do.
        columns = round_up(data.shape[1], self.layout.partition.kv_heads)
        data = np.pad(data, ((0, 0), (0, columns - data.shape[1])))
        prefix = Prefix(state.pool, tuple(np.maximum(first, 0).tolist()), len(prompt), options)
        return prefix, _result_tokens(jax.device_put(data), num_samples)

    prefill_multisampling = prefill

    def insert(
        self, prefix: Any, decode_state: DecodeState, slot: int, request_id: Any = None
    ) -> DecodeState:
        return self.bulk_insert(prefix, decode_state, [slot])

    def bulk_insert(self, prefix: Any, decode_state: DecodeState, slots: list[int]) -> DecodeState:
        # JetStream 0.2.2 hands over all that `prefill` returned, and waits for the first token
        # from `generate`. Later versions have sent it already.
        prefix, sent = (prefix[0], 0) if isinstance(prefix, tuple) else (prefix, 1)
        state = decode_state.device
        pool = jax.device_put(prefix.pool, state.pool[0].values.sharding)
        program = self.runner.program(programs.lower_insert, len(pool[0].values))
        for index, slot in enumerate(slots):
            if not 0 <= slot < self.layout.sequences:
                raise IndexError(f"slot {slot} is not one of this engine's {self.layout.sequences}")
            sample = index % len(prefix.options)
            token = np.array([prefix.tokens[sample]], np.int32)
            state.pool, last = program(state.pool, state.sampler.last, pool, token, np.int32(slot))
            state.sampler = state.sampler.replace(last=last)
            decode_state.slots[slot] = _Slot(prefix.length, sent, prefix.options[sample])
        return decode_state

    def generate(
        self, params: Any, decode_state: DecodeState, sampler: Any = None
    ) -> tuple[DecodeState, Any]:
        """Nobody says when a request has ended, so a slot runs until it is full or used again."""
        if sampler is not None:
            raise NotImplementedError("`sampler` is not supported")
        state = decode_state.device
        width = self.layout.table_width
        spans: list[Span] = []
        rows: list[Row] = []
        counts = np.zeros(self.layout.sequences, np.int32)
        for index, slot in decode_state.slots.items():
            length = slot.prompt + slot.sent
            if slot.prompt == 0 or length >= self.layout.length:
                continue
            if slot.sent:
                rows.append(
                    Row(hidden=len(spans), position=length, slot=index, options=slot.options)
                )
                used = ceil_div(length, self.layout.page_size)
                pages = array("i", range(index * width, index * width + used))
                spans.append(Span([fed_from(index)], length, pages))
            slot.sent += 1
            counts[index] = slot.sent
        previous = jnp.copy(state.sampler.last)
        if spans:
            self.runner.run(state, Step(spans, rows))
        report = _report(state.sampler.last, previous, counts, self._stops, self._filler)
        return decode_state, _result_tokens(report)

    def free_resource(self, slot: int) -> None:
        """Ignored: it comes from another thread, and may arrive after the slot's next insert."""
