"""The forward pass that all families share: an embedding, and then their own layers in turn."""

from functools import partial
from typing import Protocol

import jax
from flax import struct

from jetllama.cache_groups import CacheSpec, layers_by_spec
from jetllama.kernels.backend import Backend, PackedMatrix
from jetllama.kernels.batch import Batch, KVCache, Pages
from jetllama.models.layers import Attention, Embedding, Head
from jetllama.models.rope import Rope


class Layer(Protocol):
    """A pytree of weights."""

    @property
    def attention(self) -> Attention: ...

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]: ...


@partial(jax.jit, static_argnames="ops")
def _run_layer(
    layer: Layer, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
) -> tuple[jax.Array, Pages]:
    """Runs one layer. It is jitted so that layers of the same structure are traced only once."""
    return layer(ops, x, rotation, pages, batch)


class Decoder(struct.PyTreeNode):
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head  # Called separately, on only the rows that are sampled.
    rope: Rope = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)
    # Each layer's RoPE, if they are not all `rope`.
    layer_ropes: tuple[Rope, ...] = struct.field(pytree_node=False, default=())
    positions: PackedMatrix | None = None  # Learned position embeddings, added to the tokens'.

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """What each layer keeps in the KV cache."""
        return tuple(layer.attention.cache_spec for layer in self.layers)

    def __call__(
        self, ops: Backend, tokens: jax.Array, kv_cache: KVCache, batch: Batch
    ) -> tuple[jax.Array, KVCache]:
        """Returns hidden states [T, E], and the KV cache with the batch's keys and values added."""
        x = self.embedding(ops, tokens, batch.live)
        if self.positions is not None:
            x += ops.lookup(self.positions, batch.positions)
        ropes = self.layer_ropes or (self.rope,) * len(self.layers)
        rotations = {
            rope: rope.rotation(batch.positions, self.head_dim) for rope in dict.fromkeys(ropes)
        }
        specs = self.cache_specs
        batches = {spec: batch.of_group(group) for group, spec in enumerate(layers_by_spec(specs))}
        written = []
        for layer, rope, spec, pages in zip(self.layers, ropes, specs, kv_cache):
            x, pages = _run_layer(layer, ops, x, rotations[rope], pages, batches[spec])
            written.append(pages)
        return x, tuple(written)
