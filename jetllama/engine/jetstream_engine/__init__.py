"""JetStream's Engine API: prefill and generate run our step, and insert copies pages.

That API can neither refuse nor preempt, so each slot owns a fixed range of pages.
"""

import logging
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jetllama.api.config import EngineConfig
from jetllama.api.params import SamplingParams
from jetllama.engine import page_programs, programs
from jetllama.engine.devices import find_devices, refuse_other_hosts
from jetllama.engine.fixed_pages import fixed_tables
from jetllama.engine.jetstream_engine.importing import import_jetstream
from jetllama.engine.jetstream_engine.lora_handles import LoraHandles
from jetllama.engine.jetstream_engine.prefill import CachedPrefix, Prefiller, Prefix, copy_to_slot
from jetllama.engine.jetstream_engine.tokenizer import BOS_IF_NEEDED, VERBATIM, JetStreamTokenizer
from jetllama.engine.layout import SHARDED_SPEC, bucket_for, buckets
from jetllama.engine.loading import memory
from jetllama.engine.loading.model_loader import ModelLoader
from jetllama.engine.loading.prefix_queues import Role
from jetllama.engine.operations import ONLY_SIZE, State
from jetllama.engine.runner import Runner, warm_up
from jetllama.errors import ConfigError, RequestError, flag
from jetllama.models.decoder import Decoder
from jetllama.scheduler.lora_slots import LoraSlots
from jetllama.step import NO_TOKEN, Adapter, Row, SamplingOptions, Span, Step, fed_from
from jetllama.tokenization.tokenizer import Tokenizer
from jetllama.util.arrays import round_up

logger = logging.getLogger(__name__)
api = import_jetstream("engine.engine_api")
_Base: Any = api.Engine
_MAX_PREFILL_LENGTH = 32768  # JetStream keeps only the end of a longer list of ids.


@dataclass
class _Slot:
    prompt_length: int
    # Tokens that the orchestrator has received. At 0, the first is waiting in `sampler.last`.
    tokens_sent: int
    options: bytes
    lora_slot: int


@dataclass
class DecodeState:
    device: State
    lora_slots: LoraSlots
    slots: dict[int, _Slot] = field(default_factory=dict)

    def replace(self, *, lora_state: Any) -> "DecodeState":
        """Ignores JetStream's record of adapters, since each `Prefix` carries its own adapter.

        That record is also wrong once a slot has gone back to the base model.
        """
        return self


def _result_tokens(data: jax.Array, samples: int = 1, *, withheld: bool = False) -> Any:
    width = 0 if withheld else 1
    return api.ResultTokens(
        data=data,
        tokens_idx=(0, width),
        valid_idx=(1, 1 + width),
        length_idx=(2, 3),
        samples_per_slot=samples,
    )


def _shapes(params: Any) -> object:
    leaves, structure = jax.tree.flatten(params)
    return structure, [(np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves]


@jax.jit
def _result_rows(
    tokens: jax.Array, counts: jax.Array, stop_ids: jax.Array, filler: int
) -> jax.Array:
    """Each slot's (token, valid, length). JetStream's metrics divide by the length."""
    stops_at_once = (counts == 1) & (tokens[:, None] == stop_ids).any(1)
    has_token = (counts > 0) & (tokens != NO_TOKEN)
    valid = has_token & ~stops_at_once
    return jnp.stack([jnp.where(has_token, tokens, filler), valid, jnp.maximum(counts, 1)], axis=1)


class JetStreamEngine(_Base):  # type: ignore[misc]
    """A model behind the API that JetStream's orchestrator drives. `create` makes one."""

    samples_per_slot = 1
    colocated_cpus = None
    use_chunked_prefill = True  # JetStream's prefix cache works only with this.

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, options: SamplingOptions | None = None
    ) -> None:
        self.runner = runner
        self.layout = runner.layout
        self.tokenizer = tokenizer
        self._loaded_model = runner.model
        self._options = options or SamplingOptions()
        self._stop_ids = np.array(sorted(tokenizer.stop_ids), np.int32)
        # Later JetStream versions send the client an invalid row's token too, so use a stop token.
        self._filler = min(tokenizer.stop_ids, default=0)
        self._random = np.random.default_rng()
        self._prefiller = Prefiller(self.layout, runner.model)
        self._lora_handles = LoraHandles(self.layout)
        self._active_adapter: Adapter | None = None  # The adapter of the next prefill.
        # Every slot may have an adapter of its own, since no request can be made to wait.
        self._lora_layout = replace(self.layout, lora_slots=self.layout.sequences)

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
        """Loads an engine. Sampling options apply to all requests, since JetStream's carry none."""
        try:
            SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p)  # Checks them.
        except RequestError as error:
            raise ConfigError(str(error)) from error
        config.refuse_replicas("here; create an engine for each group of devices")
        if config.lora or config.lora_dir:
            raise ConfigError(
                "JetStream names the adapters here; give it `lora_input_adapters_path`, in place "
                f"of {flag('lora')} and {flag('lora_dir')}"
            )
        if config.kv_offloading_size:
            raise ConfigError(
                f"JetStream has its own prefix cache here; drop {flag('kv_offloading_size')}"
            )
        if config.max_loras:
            config = replace(config, max_loras=config.batch_size)
        devices = devices or find_devices()
        refuse_other_hosts(devices)
        # An engine that has all the devices leaves none for another to prefill or generate on.
        role = Role.INTERLEAVED if len(devices) == jax.local_device_count() else Role.UNKNOWN
        loader = ModelLoader.open(config)
        tokenizer = loader.tokenizer()
        runner = loader.load(loader.layout(devices, role))
        return cls(runner, tokenizer, SamplingOptions.sampling(temperature, top_k, top_p))

    def warm_up(self, prefill: bool = True, generate: bool = True) -> None:
        """Compiles every program used in serving. JetStream's warm-up never runs a filled slot."""
        work = self._prefiller.programs(self.use_chunked_prefill) if prefill else []
        if generate:
            layout = self.layout
            runner = self.runner
            for lowering, sizes in (
                (programs.lower_forward, layout.token_buckets),
                (programs.lower_sample, layout.row_buckets),
            ):
                largest = bucket_for(sizes, layout.sequences)
                work += [(runner, lowering, n) for n in sizes if n <= largest]
            work += [(runner, page_programs.lower_insert, pages) for pages in self._prefiller.sizes]
            if layout.lora_slots:
                work += [(runner, programs.lower_load_adapter, ONLY_SIZE)]
            self.generate(None, self.init_decode_state())
        warm_up(work)

    @property
    def max_concurrent_decodes(self) -> int:
        return self.layout.sequences

    @property
    def max_prefill_length(self) -> int:
        """A power of two, as JetStream requires, with room for `BOS_IF_NEEDED` and `VERBATIM`."""
        return bucket_for(
            buckets(16, _MAX_PREFILL_LENGTH), min(self.layout.context + 2, _MAX_PREFILL_LENGTH)
        )

    @property
    def prefill_chunk_size(self) -> int:
        return self.layout.step_tokens

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.layout.mesh

    def load_params(self, *_: Any, **__: Any) -> Decoder:
        return self._loaded_model

    def _use_params(self, params: Decoder | None, runner: Runner | Prefiller) -> None:
        """Makes `runner` use `params`, or the weights that were loaded if `params` is None."""
        model = self._loaded_model if params is None else params
        if model is runner.model:
            return
        if _shapes(model) != _shapes(self._loaded_model):
            raise ConfigError("`params` must have the shapes and types that `load_params` gives")
        runner.use_weights(model)

    def get_prefix_destination_sharding(self) -> Any:
        """Shards prefixes like the KV cache, so that each device queues only its own heads."""
        return jax.sharding.NamedSharding(self.mesh, SHARDED_SPEC)

    def get_tokenizer(self) -> Any:
        return import_jetstream("engine.tokenizer_pb2").TokenizerParameters()

    def build_tokenizer(self, metadata: Any = None) -> JetStreamTokenizer:
        return JetStreamTokenizer(self.tokenizer)

    def init_decode_state(self, *_: Any, **__: Any) -> DecodeState:
        return DecodeState(self.runner.new_state(), LoraSlots(self.layout.sequences))

    def load_single_adapter(self, adapter_path: str) -> tuple[Any, dict[str, Any]]:
        return self._lora_handles.issue(adapter_path)

    def apply_adapter(self, params: Any, adapter_config: Any, adapter_params: Any) -> None:
        """Makes later prefills use the adapter. The weights stay unchanged, for `generate`."""
        adapter = self._lora_handles.find(adapter_params)
        if not self._prefiller.takes_adapters:
            self._prefiller = Prefiller(self._lora_layout, self._prefiller.model)
        self._active_adapter = adapter

    def unapply_adapter(self, params: Any, adapter_config: Any, adapter_params: Any) -> None:
        self._active_adapter = None

    def print_stats(self, label: str) -> None:
        logger.info(
            "%r: weights and adapters take %s", label, memory.gib(self.runner.layout.weight_bytes)
        )

    def _checked_prompt(self, ids: list[int], was_cut: bool) -> list[int]:
        """The ids to run, or [] if they cannot run. An exception would kill JetStream's process."""
        if ids[:2] == [BOS_IF_NEEDED, VERBATIM]:
            ids = ids[2:]
        elif ids[:1] == [BOS_IF_NEEDED]:
            ids = self.tokenizer.with_bos(ids[1:])
        fits = 0 < len(ids) <= min(self.layout.context, self.layout.length - 1) and not was_cut
        if fits and min(ids) >= 0 and max(ids) < self.layout.model.vocab:
            return ids
        logger.warning("A prompt of %d tokens was empty, too long or out of range", len(ids))
        return []

    def prefill(
        self,
        *,
        params: Decoder | None = None,
        existing_prefix: Any = None,
        padded_tokens: jax.Array,
        true_length: int,
        sampler: Any = None,
        request_id: Any = None,
        rng: Any = None,
        num_samples: int = 1,
    ) -> tuple[Prefix, Any]:
        """Runs a prompt, or with an `existing_prefix` the tokens after its common prefix."""
        if sampler is not None:
            raise NotImplementedError("`sampler` is not supported")
        self._use_params(params, self._prefiller)
        new: list[int] = np.asarray(padded_tokens)[: int(true_length)].tolist()
        cached_prefix = None
        if existing_prefix is None:
            prompt = self._checked_prompt(new, was_cut=len(new) < true_length)
        else:
            ids = np.asarray(existing_prefix.common_prefix_tokens).tolist() + new
            prompt = self._checked_prompt(ids, was_cut=len(ids) == _MAX_PREFILL_LENGTH or not new)
            cached_prefix = CachedPrefix(existing_prefix.cache, length=len(prompt) - len(new))
        seeds = self._random.integers(1 << 32, size=num_samples)
        options = tuple(self._options._replace(seed_low=int(seed)).pack() for seed in seeds)
        prefix = self._prefiller.run(prompt, options, self._active_adapter, cached_prefix)
        return prefix, self._first_tokens(prefix)

    @wraps(prefill, assigned=())
    def prefill_multisampling(self, **arguments: Any) -> tuple[Prefix, Any]:
        """Runs `prefill`, and turns chunked prefill off.

        JetStream calls this only in the two modes that cannot have chunks. One is multi-sampling.
        The other is its warm-up, whose wrapper drops `existing_prefix`, so that each chunk would be
        taken for a whole prompt.
        """
        self.use_chunked_prefill = False
        return self.prefill(**arguments)

    def _ends_at_once(self, prefix: Prefix) -> bool:
        """Whether the first token ends the answer.

        `generate` then reports that token, since JetStream overlooks an end from `prefill`.
        """
        return any(token == NO_TOKEN or token in self._stop_ids for token in prefix.tokens)

    def _first_tokens(self, prefix: Prefix) -> Any:
        first = np.array(prefix.tokens, np.int32)
        valid = first != NO_TOKEN
        data = np.stack([np.where(valid, first, self._filler), valid, np.ones_like(first)], axis=1)
        # JetStream 0.2.2 shards this like the prefix, so pad the columns to split as KV heads do.
        columns = round_up(data.shape[1], self.layout.partition.kv_heads)
        data = np.pad(data, ((0, 0), (0, columns - data.shape[1])))
        return _result_tokens(jax.device_put(data), len(first), withheld=self._ends_at_once(prefix))

    def insert(
        self, prefix: Any, decode_state: DecodeState, slot: int, request_id: Any = None
    ) -> DecodeState:
        return self.bulk_insert(prefix, decode_state, [slot])

    def bulk_insert(self, prefix: Any, decode_state: DecodeState, slots: list[int]) -> DecodeState:
        # JetStream 0.2.2 hands over all that `prefill` returned, and waits for the first token
        # from `generate`. Later versions have sent it already.
        is_whole_result = isinstance(prefix, tuple)
        if is_whole_result:
            prefix, _ = prefix
        tokens_sent = 0 if is_whole_result or self._ends_at_once(prefix) else 1
        for index, slot in enumerate(slots):
            if not 0 <= slot < self.layout.sequences:
                raise IndexError(f"slot {slot} is not one of this engine's {self.layout.sequences}")
            if slot in decode_state.slots:
                decode_state.lora_slots.release(decode_state.slots[slot].lora_slot)
            lora_slot = self._acquire_lora_slot(prefix.adapter, decode_state)
            sample = index % len(prefix.options)
            copy_to_slot(
                self.runner,
                decode_state.device,
                prefix.kv_cache,
                prefix.length,
                slot,
                prefix.tokens[sample],
            )
            decode_state.slots[slot] = _Slot(
                prefix.length, tokens_sent, prefix.options[sample], lora_slot
            )
        return decode_state

    def _acquire_lora_slot(self, adapter: Adapter | None, decode_state: DecodeState) -> int:
        """Returns the adapter's LoRA slot, loading the adapter if needed.

        Unless the config asked for LoRA slots, they are allocated for the first adapter.
        """
        state = decode_state.device
        if adapter is not None and not self.runner.layout.lora_slots:
            self.runner = Runner(self._lora_layout, self.runner.model, self.runner.profiler)
        if self.runner.layout.lora_slots and not state.lora_bank:
            state.lora_bank = self.runner.new_bank()
        step = Step()
        lora_slot = decode_state.lora_slots.hold(adapter, step.preparations)
        if step.preparations:
            self.runner.run(state, step)
        return lora_slot

    def generate(
        self, params: Decoder | None, decode_state: DecodeState, sampler: Any = None
    ) -> tuple[DecodeState, Any]:
        """Decodes one step. No request's end is reported, so a slot runs until full or reused."""
        if sampler is not None:
            raise NotImplementedError("`sampler` is not supported")
        self._use_params(params, self.runner)
        state = decode_state.device
        is_long = self.layout.may_be_long
        spans: list[Span] = []
        rows: list[Row] = []
        counts = np.zeros(self.layout.sequences, np.int32)
        for index, slot in decode_state.slots.items():
            length = slot.prompt_length + slot.tokens_sent
            if slot.prompt_length == 0 or length >= self.layout.length:
                continue
            if slot.tokens_sent:
                rows.append(
                    Row(hidden=len(spans), position=length, slot=index, options=slot.options)
                )
                tables = fixed_tables(self.layout, length, index, self.layout.sequences)
                spans.append(Span([fed_from(index)], length, tables, slot.lora_slot, is_long))
            slot.tokens_sent += 1
            counts[index] = slot.tokens_sent
        if spans:
            self.runner.run(state, Step(spans, rows))
        result_rows = _result_rows(state.sampler.last, counts, self._stop_ids, self._filler)
        return decode_state, _result_tokens(result_rows)

    def free_resource(self, slot: int) -> None:
        """Does nothing: the call is from another thread, and may follow the slot's next insert."""
