"""The programs that move whole pages of the KV cache. All but `insert` are for one cache group."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jetllama.engine.fixed_pages import pages_per_slot
from jetllama.engine.layout import SHARDED_SPEC, Layout
from jetllama.engine.programs import abstract_sampler, lower, per_device
from jetllama.kernels.batch import KVCache


def _abstract_group(layout: Layout, group: int) -> KVCache:
    return tuple(layout.abstract_kv_cache[layer] for layer in layout.cache_groups[group].layers)


def abstract_page(layout: Layout, group: int) -> list[Any]:
    """One page of a group, with its layers stacked: its values, and its scales if it has any."""
    layers = _abstract_group(layout, group)
    return [
        layout.array((len(layers), *leaf.shape[1:]), leaf.dtype, SHARDED_SPEC)
        for leaf in jax.tree.leaves(layers[0])
    ]


def lower_copy_page(layout: Layout, group: int) -> jax.stages.Lowered:
    """(the group's layers, [source, target]) -> the group's layers."""

    def copy_page(layers: KVCache, pair: jax.Array) -> Any:
        def copy(array: jax.Array) -> jax.Array:
            # Without the barrier XLA fuses the read into the write, and copies the whole array.
            page, array = lax.optimization_barrier(
                (lax.dynamic_slice_in_dim(array, pair[0], 1), array)
            )
            return lax.dynamic_update_slice_in_dim(array, page, pair[1], 0)

        return jax.tree.map(copy, layers)

    layers = _abstract_group(layout, group)
    function = per_device(layout, copy_page, (SHARDED_SPEC, P()), SHARDED_SPEC)
    return lower(function, (layers, layout.array((2,), jnp.int32)), (0,), layers)


def lower_read_page(layout: Layout, group: int) -> jax.stages.Lowered:
    """(the group's layers, page) -> an `abstract_page`."""

    def read_page(layers: KVCache, page: jax.Array) -> list[jax.Array]:
        slices = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, page, 1), layers)
        return jax.tree.leaves(jax.tree.map(lambda *each: jnp.concatenate(each), *slices))

    function = per_device(layout, read_page, (SHARDED_SPEC, P()), SHARDED_SPEC)
    arguments = (_abstract_group(layout, group), layout.array((), jnp.int32))
    return lower(function, arguments, (), abstract_page(layout, group))


def lower_write_page(layout: Layout, group: int) -> jax.stages.Lowered:
    """(the group's layers, page, an `abstract_page`) -> the group's layers."""

    def write_page(layers: KVCache, page: jax.Array, contents: list[jax.Array]) -> Any:
        written = [
            lax.dynamic_update_index_in_dim(array, stacked[index], page, 0)
            for index, layer in enumerate(layers)
            for array, stacked in zip(jax.tree.leaves(layer), contents)
        ]
        return jax.tree.unflatten(jax.tree.structure(layers), written)

    layers = _abstract_group(layout, group)
    function = per_device(layout, write_page, (SHARDED_SPEC, P(), SHARDED_SPEC), SHARDED_SPEC)
    arguments = (layers, layout.array((), jnp.int32), abstract_page(layout, group))
    return lower(function, arguments, (0,), layers)


def lower_insert(layout: Layout, pages: int) -> jax.stages.Lowered:
    """(KV cache, last, a prefix of `pages`, [slot, length, last token]) -> (KV cache, last).

    The prefix goes to the slot's `fixed_tables`. A ring that is too short for it gets its end.
    """
    ring_of = {
        layer: pages_per_slot(layout, group, layout.sequences)
        for group in layout.cache_groups
        for layer in group.layers
    }
    counts = {  # A prefix has just one state.
        layer: 1 if group.has_states else pages
        for group in layout.cache_groups
        for layer in group.layers
    }

    def insert(kv_cache: KVCache, last: Any, prefix: KVCache, where: Any) -> tuple[KVCache, Any]:
        slot, length, token = where
        last_page = (length - 1) // layout.page_size

        def insert_layer(layer: int) -> Any:
            ring, kept = ring_of[layer], prefix[layer]
            if counts[layer] > ring:
                newest = jnp.maximum(last_page - (last_page - jnp.arange(ring)) % ring, 0)
                kept = jax.tree.map(lambda part: part[newest], kept)
            return jax.tree.map(
                lambda array, part: lax.dynamic_update_slice_in_dim(array, part, slot * ring, 0),
                kv_cache[layer],
                kept,
            )

        return tuple(map(insert_layer, range(len(kv_cache)))), last.at[slot].set(token)

    state = layout.abstract_kv_cache, abstract_sampler(layout).last

    def in_prefix(layer: int, array: Any) -> Any:
        return layout.array((counts[layer], *array.shape[1:]), array.dtype, SHARDED_SPEC)

    prefix = tuple(
        jax.tree.map(partial(in_prefix, layer), each) for layer, each in enumerate(state[0])
    )
    function = per_device(
        layout, insert, (SHARDED_SPEC, P(), SHARDED_SPEC, P()), (SHARDED_SPEC, P())
    )
    return lower(function, (*state, prefix, layout.array((3,), jnp.int32)), (0, 1), state)
