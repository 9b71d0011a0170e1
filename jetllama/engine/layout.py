"""Every shape that is compiled, and the memory that those shapes take on a device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jetllama.api.config import EngineConfig
from jetllama.cache_groups import CacheGroup, CacheSizer, StateCache
from jetllama.checkpoint_convert.placement import WEIGHT_SPEC, abstract_model
from jetllama.engine.cache_size import cache_budget, longest_sequence
from jetllama.engine.dtypes import choose_dtype
from jetllama.engine.ring import ring_order
from jetllama.errors import ConfigError, flag
from jetllama.kernels.backend import Backend, LoraWeights
from jetllama.kernels.batch import Batch, KVCache, Pages
from jetllama.kernels.select import backend_for
from jetllama.models.config import ModelConfig
from jetllama.models.decoder import Decoder
from jetllama.models.lora import LoraBank, adaptable_matmuls
from jetllama.models.mesh import MESH_AXIS
from jetllama.models.sharding import Partition, choose_partition
from jetllama.models.tensors import Axis, Tensor
from jetllama.quantization.schemes import Formats, scheme_named
from jetllama.step import Span
from jetllama.util.arrays import Leaf, ceil_div, round_up

# Shards KV cache pages by head, and [rows, V] arrays by vocabulary.
SHARDED_SPEC = P(None, MESH_AXIS)
_RESTORED_PER_STEP = 4  # A step restores this many times the tokens that it could compute.
_STEPS_TO_RESTORE_THE_CACHE = 32  # At least, so that pages in transit take little of the memory.
# A sequence holds a recurrent state and its last snapshot. The rest keep finished ones' snapshots.
_STATES_PER_SEQUENCE = 3
_MIN_STATES = 8
_TILE_ROWS = 16384  # Images of this many tokens in all stay encoded.
_MIN_SAMPLE_ROWS = 16  # Prompt logprobs take a row for each token.
_BUCKETS_PER_OCTAVE = 4
_MIN_BUCKET_GAP = 64


def buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two, ending at `largest`."""
    return [n for n in (1 << i for i in range(24)) if smallest <= n < largest] + [largest]


def fine_buckets(smallest: int, largest: int) -> list[int]:
    """Powers of two with sizes between them: ..., 64, 128, 192, 256, 320, ..., 512, 640, ...

    They end at `largest`. Above 256 tokens, padding is less than a fifth of a step.
    """
    sizes: list[int] = []
    for power in buckets(1, largest)[:-1]:
        sizes += range(power, 2 * power, max(power // _BUCKETS_PER_OCTAVE, _MIN_BUCKET_GAP))
    return [size for size in sizes if smallest <= size < largest] + [largest]


def bucket_for(buckets: list[int], size: int) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


def nbytes(tree: Any) -> int:
    """Total bytes over all devices. An array that appears twice (a tied embedding) counts once."""
    leaves = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}.values()
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def _sizer(
    partition: Partition,
    backend: Backend,
    page_size: int,
    length: int,
    step_tokens: int,
    int8: bool,
) -> CacheSizer:
    model = partition.config
    one_page = partial(
        model.cache_shapes,
        backend=backend,
        count=1,
        page_size=page_size,
        int8=int8,
        devices=partition.devices,
    )
    page_bytes = tuple(nbytes(one_page(layer)) for layer in model.skeleton.cached_layers)
    tile_tokens = model.vision.tile_tokens if model.vision else 1
    specs = model.skeleton.cache_specs
    return CacheSizer(specs, page_size, length, step_tokens, page_bytes, tile_tokens)


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    backend: Backend
    partition: Partition
    scheme: str | None
    int8_cache: bool
    sequences: int
    length: int  # The longest sequence.
    context: int  # The longest prompt.
    step_tokens: int
    sample_rows: int
    draft_tokens: int
    page_size: int
    pages: int  # The KV cache has the memory of this many pages in every layer.
    host_pages: int = 0  # The same measure, of the evicted pages that the host's memory may hold.
    # The smallest token bucket. Prefill-only layouts raise it, to compile less.
    min_token_bucket: int = 1
    queued_prefixes: int = 0  # The most prefilled prompts that JetStream queues on these devices.
    # Whether each sequence keeps to its own pages, as under JetStream.
    has_fixed_slots: bool = False
    lora_slots: int = 0
    max_lora_rank: int = 0
    draft_bytes: int = 0  # Memory that a draft model takes on each device.
    imported: Formats | None = None  # Per-tensor formats, if they do not all follow from `scheme`.

    @classmethod
    def of(
        cls,
        config: EngineConfig,
        model: ModelConfig,
        stored: str | None,
        devices: list[Any],
        imported: Formats | None = None,
        stored_dtype: str = "bfloat16",
    ) -> "Layout":
        """The layout that `config` asks for, whether or not it fits in memory."""
        model = model if config.max_images else replace(model, vision=None)
        scheme = config.scheme(stored)
        schemes = {each.scheme for each in (imported or {}).values()} or {scheme_named(scheme)}
        blockwise = [each for each in schemes if each and each.block]
        blockwise_scheme = min(blockwise, key=lambda each: each.only_experts, default=None)
        if config.draft_tokens:
            model.check_generates("speculation")
        if config.draft_tokens and model.is_recurrent:
            raise ConfigError(
                f"a {model.family.name} model's recurrent layers cannot take back a wrong draft; drop "
                f"{flag('speculative_tokens')} and {flag('draft_checkpoint_path')}"
            )
        partition = choose_partition(model, len(devices), config.tensor_parallel, blockwise_scheme)
        platform = devices[0].platform
        dtype = choose_dtype(config, model.family, platform, stored_dtype, bool(scheme))
        backend = backend_for(devices[0], np.dtype(dtype), config.portable_kernels)
        rows = max(config.batch_size, 1 + config.draft_tokens)
        tokens = max(config.max_batch_tokens, rows)
        if model.vision:  # A tile must fit beside every decoded token and draft.
            decoded = max(rows, _MIN_SAMPLE_ROWS) if config.draft_tokens else rows
            tokens = max(tokens, decoded + model.vision.tile_tokens)

        def sizer(length: int) -> CacheSizer:
            page_size = backend.page_size(config.batch_size, length)
            return _sizer(partition, backend, page_size, length, tokens, config.quantize_kv_cache)

        length = longest_sequence(config, model, sizer(model.max_length))
        return cls(
            mesh=Mesh(np.array(ring_order(devices[: partition.devices])), (MESH_AXIS,)),
            backend=backend,
            partition=partition,
            scheme=scheme,
            int8_cache=config.quantize_kv_cache,
            sequences=config.batch_size,
            length=length,
            context=config.context_length or length,
            step_tokens=max(tokens, length) if model.runs_whole else tokens,
            sample_rows=max(rows, min(tokens, _MIN_SAMPLE_ROWS)),
            draft_tokens=config.draft_tokens,
            page_size=sizer(length).page_size,
            pages=cache_budget(config, model, sizer(length)),
            lora_slots=config.lora_slots,
            max_lora_rank=config.max_lora_rank,
            imported=imported,
        )

    @property
    def model(self) -> ModelConfig:
        return self.partition.config

    @cached_property
    def formats(self) -> Formats:
        return self.imported or self.model.formats(scheme_named(self.scheme))

    @property
    def table_width(self) -> int:
        return ceil_div(self.length, self.page_size)

    @cached_property
    def _cache_sizer(self) -> CacheSizer:
        return _sizer(
            self.partition,
            self.backend,
            self.page_size,
            self.length,
            self.step_tokens,
            self.int8_cache,
        )

    @property
    def _states(self) -> int:
        """How many states each recurrent layer has."""
        if self.has_fixed_slots:
            return self.sequences
        return max(_STATES_PER_SEQUENCE * self.sequences, _MIN_STATES)

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return self._cache_sizer.groups(self.pages, self.sequences, self.host_pages, self._states)

    def pages_for(self, sequences: int) -> int:
        """The `pages` with which that many sequences can reach their full length at once."""
        return self._cache_sizer.budget_for(sequences)

    @property
    def restored_pages_per_step(self) -> int:
        pages = ceil_div(_RESTORED_PER_STEP * self.step_tokens, self.page_size)
        return min(pages, ceil_div(self.pages, _STEPS_TO_RESTORE_THE_CACHE))

    @property
    def tile_slots(self) -> int:
        """How many encoded tiles the device keeps. That is more than one step can use."""
        if self.model.vision is None:
            return 0
        return max(_TILE_ROWS, self.step_tokens) // self.model.vision.tile_tokens + self.sequences

    def batch(self, spans: Sequence[Span], size: int) -> Batch:
        """The spans, packed for the forward program of `size` tokens."""
        sequences = min(size, self.sequences)
        groups = len(self.cache_groups)
        return Batch.pack(
            spans,
            size,
            sequences,
            self.table_width,
            groups,
            page_size=self.page_size,
            marks_long=self._marks_long,
        )

    def batch_in(self, buffer: Leaf, size: int) -> Batch:
        """The batch whose buffer `batch` has filled."""
        sequences, groups = min(size, self.sequences), len(self.cache_groups)
        return Batch(buffer, size, sequences, groups, self.page_size, self._marks_long)

    @property
    def _marks_long(self) -> bool:
        return self.model.rope.long_after is not None

    @property
    def may_be_long(self) -> bool:
        """The `Span.is_long` of a caller that cannot compute a sequence again once it is long."""
        return self.length > (self.model.rope.long_after or self.length)

    @property
    def has_full_cache(self) -> bool:
        """Whether every sequence can reach its full length at once."""
        return self.pages >= self.pages_for(self.sequences)

    @cached_property
    def token_buckets(self) -> list[int]:
        multiple = self.backend.smallest_bucket
        spaced = fine_buckets if self.backend.fine_buckets else buckets
        return spaced(max(multiple, self.min_token_bucket), round_up(self.step_tokens, multiple))

    @cached_property
    def row_buckets(self) -> list[int]:
        return buckets(self.backend.smallest_bucket, self.sample_rows)

    def array(self, shape: tuple[int, ...], dtype: Any, spec: P | None = None) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec or P()))

    @cached_property
    def abstract_weights(self) -> Decoder:
        return abstract_model(self.partition, self.mesh, self.backend, self.formats)

    def _abstract_pages(self, layer: int, count: int) -> Pages:
        shapes = self.model.cache_shapes(
            layer,
            self.backend,
            count,
            self.page_size,
            int8=self.int8_cache,
            devices=self.partition.devices,
        )
        pages: Pages = jax.tree.map(
            lambda leaf: self.array(leaf.shape, leaf.dtype, SHARDED_SPEC), shapes
        )
        return pages

    @cached_property
    def abstract_kv_cache(self) -> KVCache:
        counts = {layer: group.pages for group in self.cache_groups for layer in group.layers}
        layers = enumerate(self.model.skeleton.cached_layers)
        return tuple(self._abstract_pages(layer, counts[entry]) for entry, layer in layers)

    @cached_property
    def abstract_adapters(self) -> LoraBank:
        """The LoRA bank's shapes. As with weights, each array concatenates the devices' shards."""
        lora_slots = self.partition.devices * self.lora_slots
        size = self.partition.local_size

        def factors(projections: tuple[Tensor, ...]) -> LoraWeights:
            widths = tuple(size(tensor.axes[0]) for tensor in projections)
            a = (lora_slots, len(widths), self.max_lora_rank, size(projections[0].axes[1]))
            b = (lora_slots, self.max_lora_rank, sum(widths))
            dtype = self.backend.dtype
            return LoraWeights(
                self.array(a, dtype, WEIGHT_SPEC), self.array(b, dtype, WEIGHT_SPEC), widths
            )

        return tuple(map(factors, adaptable_matmuls(self.model))) if lora_slots else ()

    @property
    def weight_bytes(self) -> int:
        """Bytes per device for the weights and the LoRA slots."""
        return nbytes((self.abstract_weights, self.abstract_adapters)) // self.partition.devices

    @property
    def cache_bytes(self) -> int:
        return nbytes(self.abstract_kv_cache) // self.partition.devices

    def _bytes_for_one(self, *, of_states: bool) -> int:
        decoder = self.model.skeleton
        ones = [
            self._abstract_pages(layer, 1)
            for layer, spec in zip(decoder.cached_layers, decoder.cache_specs)
            if (spec == StateCache()) == of_states
        ]
        return nbytes(ones) // self.partition.devices

    @cached_property
    def page_bytes(self) -> int:
        """Bytes per device for one page in every layer that has pages."""
        return self._bytes_for_one(of_states=False)

    @cached_property
    def state_bytes(self) -> int:
        """Bytes per device for all the states of the recurrent layers."""
        return self._states * self._bytes_for_one(of_states=True)

    @property
    def prefix_bytes(self) -> int:
        """JetStream may reuse any part of a prefilled prompt, so its window layers are kept whole."""
        pages = ceil_div(self.context, self.page_size) * self.page_bytes
        return self.queued_prefixes * (pages + self.state_bytes // self._states)

    @property
    def transit_bytes(self) -> int:
        """Bytes per device for pages on their way to the host's memory, and as many coming back."""
        each_way = self.restored_pages_per_step * self.page_bytes + self.state_bytes // self._states
        return 2 * each_way if self.host_pages else 0

    @cached_property
    def abstract_tile_rows(self) -> Any:
        rows = self.tile_slots * (self.model.vision.tile_tokens if self.model.vision else 0)
        return self.array((rows, self.model.embed), self.backend.activation_dtype)

    @property
    def vision_bytes(self) -> int:
        """The encoded tiles, and an estimate of the tower's activations and one head's scores."""
        if self.model.vision is None:
            return 0
        tower = self.model.vision.tower
        patches = tower.patches_per_side**2
        activations = patches * (2 * tower.mlp + 8 * tower.embed + 2 * patches)
        return nbytes(self.abstract_tile_rows) + 4 * activations

    @property
    def working_bytes(self) -> int:
        """Estimated working memory: a few float32 copies of the widest activations and logits.

        It includes all of a draft model's memory, the pages in transit, and what images need.
        """
        n, model = self.partition.devices, self.model
        mlp = 4 * model.mlp // n
        if model.experts:
            hidden = self.partition.local_size(Axis.EXPERT_MLP)
            mlp = max(mlp, model.experts.chosen * 4 * (hidden + model.embed))
        activations = self.step_tokens * (mlp + 6 * model.embed)
        logits = (self.sample_rows * (6 + n) + 2 * self.sequences) * self.partition.vocab // n
        others = self.draft_bytes + self.transit_bytes + self.vision_bytes
        return 4 * (activations + logits) + (64 << 20) + others

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.prefix_bytes + self.working_bytes
