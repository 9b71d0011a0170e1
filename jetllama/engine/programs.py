"""The operations that are compiled, as functions of a Layout alone.

They need no weights and no device, so `jetllama plan` compiles for a TPU what a server would run.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from jetllama.checkpoint_convert.placement import WEIGHT_SPEC
from jetllama.engine.layout import SHARDED_SPEC, Layout
from jetllama.engine.sampling import sampler
from jetllama.engine.sampling.sampler import SamplerState
from jetllama.kernels.batch import Batch, KVCache
from jetllama.kernels.cpu.backend import CpuBackend
from jetllama.models.decoder import GivenEmbeddings
from jetllama.models.layers import Head
from jetllama.models.lora import with_adapters
from jetllama.models.mesh import MESH_AXIS
from jetllama.models.pooler import Pooler
from jetllama.step import FIRST_TILE_ROW, ROW_WORDS, fed_from
from jetllama.vision import CHANNELS


def abstract_hidden(layout: Layout) -> Any:
    """The hidden states' shape. All token buckets share it, to avoid recompiling sampling."""
    shape = (layout.token_buckets[-1], layout.model.embed)
    return layout.array(shape, layout.backend.activation_dtype)


def abstract_sampler(layout: Layout) -> SamplerState:
    shape = (layout.sequences, layout.partition.vocab)
    return SamplerState(
        layout.array(shape[:1], jnp.int32),
        layout.array(shape, jnp.int32, SHARDED_SPEC),
        layout.array(shape, jnp.float32, SHARDED_SPEC),
    )


def lower(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    donate: tuple[int, ...],
    results: Any,
    options: dict[str, Any] | None = None,
) -> jax.stages.Lowered:
    shardings = jax.tree.map(lambda leaf: leaf.sharding, results)
    jitted = jax.jit(
        function, donate_argnums=donate, out_shardings=shardings, compiler_options=options
    )
    return jitted.lower(*arguments)


def _tpu_compiler_options(layout: Layout) -> dict[str, Any] | None:
    """Compiler options for a program that alternates with another, as forward and sample do.

    The TPU compiler expects a program to run again at once, and ends it by fetching its largest
    weight into VMEM. If another program runs next, that fetch is wasted and must be repeated.
    """
    on_tpu = layout.mesh.devices.flat[0].platform == "tpu"
    return {"xla_max_cross_program_prefetches": 0} if on_tpu else None


def per_device(layout: Layout, function: Callable[..., Any], ins: Any, outs: Any) -> Any:
    return jax.shard_map(function, mesh=layout.mesh, in_specs=ins, out_specs=outs, check_vma=False)


def _lower_zeros(layout: Layout, shapes: Any) -> jax.stages.Lowered:
    def zeros() -> Any:
        return jax.tree.map(
            lambda a: layout.backend.zeros(a.sharding.shard_shape(a.shape), a.dtype), shapes
        )

    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, shapes)
    return lower(per_device(layout, zeros, (), specs), (), (), shapes)


def lower_state(layout: Layout, _: int) -> jax.stages.Lowered:
    """() -> (KV cache, hidden, sampler state), all zero."""
    shapes = layout.abstract_kv_cache, abstract_hidden(layout), abstract_sampler(layout)
    return _lower_zeros(layout, shapes)


def lower_empty_bank(layout: Layout, _: int) -> jax.stages.Lowered:
    """() -> the leaves of the LoRA bank, all zero."""
    return _lower_zeros(layout, jax.tree.leaves(layout.abstract_adapters))


def lower_empty_tiles(layout: Layout, _: int) -> jax.stages.Lowered:
    """() -> the rows of the tile slots, all zero."""
    return _lower_zeros(layout, layout.abstract_tile_rows)


def lower_encode_tile(layout: Layout, _: int) -> jax.stages.Lowered:
    """(vision tower, tile rows, tile slot, pixels) -> tile rows."""

    def encode(tower: Any, tile_rows: jax.Array, slot: jax.Array, pixels: jax.Array) -> jax.Array:
        rows = tower(layout.backend, pixels)
        return lax.dynamic_update_slice(tile_rows, rows, (slot * len(rows), 0))

    assert layout.model.vision is not None
    size, tile_rows = layout.model.vision.tower.tile_size, layout.abstract_tile_rows
    inputs = layout.array((), jnp.int32), layout.array((size, size, CHANNELS), jnp.uint8)
    function = per_device(layout, encode, (WEIGHT_SPEC, P(), P(), P()), P())
    arguments = (layout.abstract_weights.tower, tile_rows, *inputs)
    return lower(function, arguments, (1,), tile_rows, _tpu_compiler_options(layout))


def _with_images(
    layout: Layout, batch: Batch, tile_rows: jax.Array
) -> tuple[Batch, GivenEmbeddings]:
    vision = layout.model.vision
    assert vision is not None
    rows, is_image = batch.tokens - FIRST_TILE_ROW, batch.tokens >= FIRST_TILE_ROW
    if vision.attends_both_ways:
        later_in_tile = vision.tile_tokens - 1 - rows % vision.tile_tokens
        batch = batch.replace(ahead=jnp.where(is_image, later_in_tile, 0))
    return batch, GivenEmbeddings(is_image, tile_rows[jnp.maximum(rows, 0)])


def lower_forward_with_images(layout: Layout, size: int) -> jax.stages.Lowered:
    """As `lower_forward`, with the tile rows as a last argument."""
    return lower_forward(layout, size, with_images=True)


def lower_forward(layout: Layout, size: int, with_images: bool = False) -> jax.stages.Lowered:
    """(model, KV cache, hidden, last, batch) -> (KV cache, hidden).

    Token `fed_from(s)` stands for last[s]. With adapters there are two more arguments: the LoRA
    bank, and each token's LoRA slot. The model and the bank come as their leaves, since flattening
    them at every step would cost host time.
    """
    weights, structure = jax.tree.flatten(layout.abstract_weights.replace(tower=None))
    factors, bank_structure = jax.tree.flatten(layout.abstract_adapters)

    def forward(
        weights: list[jax.Array],
        kv_cache: KVCache,
        hidden: jax.Array,
        last: jax.Array,
        batch: Batch,
        *extras: Any,
    ) -> tuple[KVCache, jax.Array]:
        slots = jnp.maximum(fed_from(batch.tokens), 0)
        tokens = jnp.where(batch.tokens < 0, last[slots], batch.tokens)
        model = jax.tree.unflatten(structure, weights)
        if factors:
            bank_leaves, lora_slots = extras[:2]
            bank = jax.tree.unflatten(bank_structure, bank_leaves)
            model = with_adapters(model, layout.model, bank, lora_slots)
        batch, given = _with_images(layout, batch, extras[-1]) if with_images else (batch, None)
        states, kv_cache = model(layout.backend, tokens, kv_cache, batch, given)
        return kv_cache, lax.dynamic_update_slice(hidden, states, (0, 0))

    batch = layout.batch([], size)
    batch = batch.replace(buffer=layout.array(batch.buffer.shape, jnp.int32))
    state = layout.abstract_kv_cache, abstract_hidden(layout)
    arguments = [weights, *state, abstract_sampler(layout).last, batch]
    specs = [WEIGHT_SPEC, SHARDED_SPEC, P(), P(), P()]
    if factors:
        arguments += [factors, layout.array((size,), jnp.int32)]
        specs += [WEIGHT_SPEC, P()]
    if with_images:
        arguments.append(layout.abstract_tile_rows)
        specs.append(P())
    function = per_device(layout, forward, tuple(specs), (SHARDED_SPEC, P()))
    return lower(function, tuple(arguments), (1, 2), state, _tpu_compiler_options(layout))


def _logits(layout: Layout, head: Head, hidden: jax.Array) -> jax.Array:
    project = per_device(
        layout, lambda h, x: h(layout.backend, x), (WEIGHT_SPEC, P()), SHARDED_SPEC
    )
    return jnp.asarray(project(head, hidden))


def lower_sample(layout: Layout, size: int) -> jax.stages.Lowered:
    """(head, hidden, rows, masks, state) -> (packed StepOutput, state)."""

    def sample(
        head: Head, hidden: jax.Array, rows: jax.Array, masks: jax.Array, state: SamplerState
    ) -> tuple[jax.Array, SamplerState]:
        logits = head(layout.backend, jnp.where(rows[:, :1] >= 0, hidden[rows[:, 0]], 0))
        if isinstance(layout.backend, CpuBackend) and layout.partition.devices == 1:
            return sampler.sample_natively(logits, rows, masks, state, layout.model.vocab)
        return sampler.sample(logits, rows, masks, state, layout.model.vocab, MESH_AXIS)

    rows = layout.array((size, ROW_WORDS), jnp.int32)
    state = abstract_sampler(layout)
    masks = layout.array((size, layout.partition.vocab // sampler.MASK_WORD_BITS), jnp.uint32)
    arguments = (layout.abstract_weights.head, abstract_hidden(layout), rows, masks, state)
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)
    function = per_device(layout, sample, (WEIGHT_SPEC, P(), P(), P(), specs), (P(), specs))
    return lower(function, arguments, (4,), (rows, state), _tpu_compiler_options(layout))


def lower_pool(layout: Layout, size: int) -> jax.stages.Lowered:
    """(pooler, hidden, rows) -> a vector for each row, whose position is its text's length."""

    def pool(pooler: Pooler, hidden: jax.Array, rows: jax.Array) -> jax.Array:
        return pooler(layout.backend, hidden, ends=rows[:, 0], lengths=rows[:, 1])

    rows = layout.array((size, ROW_WORDS), jnp.int32)
    arguments = (layout.abstract_weights.pooler, abstract_hidden(layout), rows)
    function = per_device(layout, pool, (WEIGHT_SPEC, P(), P()), P())
    return lower(function, arguments, (), rows, _tpu_compiler_options(layout))


def lower_logits(layout: Layout, _: int) -> jax.stages.Lowered:
    """(head, hidden) -> logits of every row. Only evaluation copies logits to the host."""
    layout.model.check_generates("evaluation")
    hidden = abstract_hidden(layout)
    arguments = (layout.abstract_weights.head, hidden)
    return lower(lambda head, x: _logits(layout, head, x), arguments, (), hidden)


def lower_load_slot(layout: Layout, _: int) -> jax.stages.Lowered:
    """(state, slot, counts [V], bias [V]) -> state."""

    def load_slot(state: SamplerState, slot: jax.Array, counts: Any, bias: Any) -> SamplerState:
        return state.replace(
            counts=state.counts.at[slot].set(counts), bias=state.bias.at[slot].set(bias)
        )

    state = abstract_sampler(layout)
    shape = (layout.partition.vocab,)
    rows = layout.array(shape, jnp.int32), layout.array(shape, jnp.float32)
    return lower(load_slot, (state, layout.array((), jnp.int32), *rows), (0,), state)


def abstract_adapter(layout: Layout) -> Any:
    """The shape of one packed adapter: a row per device, with its shard of each bank leaf."""
    values = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(layout.abstract_adapters))
    return layout.array((layout.partition.devices, values), layout.backend.dtype, WEIGHT_SPEC)


def lower_load_adapter(layout: Layout, _: int) -> jax.stages.Lowered:
    """(LoRA bank leaves, LoRA slot, adapter) -> LoRA bank leaves."""

    def load_adapter(bank: list[jax.Array], lora_slot: jax.Array, adapter: jax.Array) -> Any:
        ends = np.cumsum([math.prod(leaf.shape[1:]) for leaf in bank])
        return [
            lax.dynamic_update_index_in_dim(leaf, part.reshape(leaf.shape[1:]), lora_slot, 0)
            for leaf, part in zip(bank, jnp.split(adapter[0], ends[:-1]))
        ]

    bank = jax.tree.leaves(layout.abstract_adapters)
    function = per_device(layout, load_adapter, (WEIGHT_SPEC, P(), WEIGHT_SPEC), WEIGHT_SPEC)
    arguments = (bank, layout.array((), jnp.int32), abstract_adapter(layout))
    return lower(function, arguments, (0,), bank)
