"""The forward pass that all families share: an embedding, and then their own layers in turn."""

from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from flax import struct

from jetllama.cache_groups import CacheSpec, layers_by_spec
from jetllama.kernels.backend import Backend, PackedMatrix
from jetllama.kernels.batch import Batch, KVCache, Pages
from jetllama.models.attention import Attention, Mixer
from jetllama.models.layers import Embedding, Head, LayerNorm, Linear, RMSNorm, scaled
from jetllama.models.pooler import Pooler
from jetllama.models.rope import Rope
from jetllama.models.vision_tower import VisionTower
from jetllama.pooling import SECOND_TEXT


class Layer(Protocol):
    """A pytree of weights."""

    @property
    def attention(self) -> Mixer: ...

    def __call__(
        self, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
    ) -> tuple[jax.Array, Pages]: ...


@partial(jax.jit, static_argnames="ops")
def _run_layer(
    layer: Layer, ops: Backend, x: jax.Array, rotation: jax.Array, pages: Pages, batch: Batch
) -> tuple[jax.Array, Pages]:
    """Runs one layer. It is jitted so that layers of the same structure are traced only once."""
    return layer(ops, x, rotation, pages, batch)


class PerLayerInputs(struct.PyTreeNode):
    """A small input of its own for each layer: a second embedding, mixed with part of the first.

    Such a layer has a field `own_input`, which is set for each step.
    """

    embedding: Embedding
    projection: Linear
    norm: RMSNorm
    width: int = struct.field(pytree_node=False)

    def __call__(self, ops: Backend, looked_up: jax.Array, x: jax.Array) -> jax.Array:
        """Returns [T, layers, width], given the tokens' rows of both embeddings."""
        projected = scaled(self.projection(ops, x), x.shape[1] ** -0.5)
        normed = self.norm(ops, projected.reshape(-1, self.width)).reshape(looked_up.shape)
        return scaled(normed + looked_up, 0.5**0.5).reshape(len(x), -1, self.width)


class GivenEmbeddings(NamedTuple):
    """Rows that take the places of some tokens' embeddings, as an image's do."""

    where: jax.Array  # [T]
    rows: jax.Array  # [T, E]


class Decoder(struct.PyTreeNode):
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head  # Called separately, on only the rows that are sampled.
    rope: Rope = struct.field(pytree_node=False)
    head_dim: int = struct.field(pytree_node=False)
    # Each layer's RoPE, if they are not all `rope`.
    layer_ropes: tuple[Rope, ...] = struct.field(pytree_node=False, default=())
    positions: PackedMatrix | None = None  # Learned position embeddings, added to the tokens'.
    per_layer_inputs: PerLayerInputs | None = None
    # [types, E]: added to a pair's first text, and its second.
    token_types: jax.Array | None = None
    embedding_norm: LayerNorm | None = None
    pooler: Pooler | None = None  # It takes the head's place in a model that embeds or scores.
    tower: VisionTower | None = None  # Called separately, on each tile of an image.

    def cache_owner(self, index: int) -> int:
        """The layer whose cache a layer uses. That is itself, unless it shares another's."""
        mixer = self.layers[index].attention
        if not isinstance(mixer, Attention):
            return index
        if not mixer.causal:
            return 0
        return index if mixer.shares is None else mixer.shares

    @property
    def cached_layers(self) -> tuple[int, ...]:
        """The layers that have an entry of their own in the KV cache, in its order."""
        return tuple(index for index in range(len(self.layers)) if self.cache_owner(index) == index)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """What each entry of the KV cache keeps."""
        return tuple(self.layers[index].attention.cache_spec for index in self.cached_layers)

    def rope_of(self, index: int) -> tuple[Rope, int]:
        """A layer's RoPE, and the size of its heads."""
        mixer = self.layers[index].attention
        shape = mixer.shape if isinstance(mixer, Attention) else None
        rope = self.layer_ropes[index] if self.layer_ropes else self.rope
        return rope, shape.head_dim if shape else self.head_dim

    def _embed(self, ops: Backend, tokens: jax.Array, batch: Batch) -> jax.Array:
        if self.token_types is None:
            x = self.embedding(ops, tokens, batch.live)
        else:
            types, ids = jnp.divmod(tokens, SECOND_TEXT)
            x = self.embedding(ops, ids, batch.live)
            x += self.token_types.at[types].get(mode="clip").astype(x.dtype)
        if self.positions is not None:
            x += ops.lookup(self.positions, batch.positions)
        return self.embedding_norm(ops, x) if self.embedding_norm else x

    def __call__(
        self,
        ops: Backend,
        tokens: jax.Array,
        kv_cache: KVCache,
        batch: Batch,
        given: GivenEmbeddings | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """Returns hidden states [T, E], and the KV cache with the batch's keys and values added."""
        x = self._embed(ops, tokens, batch)
        if given is not None:
            x = jnp.where(given.where[:, None], given.rows, x)
        own_inputs = None
        if inputs := self.per_layer_inputs:
            own_inputs = inputs(ops, inputs.embedding(ops, tokens, batch.live), x)
        ropes = list(map(self.rope_of, range(len(self.layers))))
        rotations = {
            (rope, size): rope.rotation(batch.positions, size, batch.is_long)
            for rope, size in dict.fromkeys(ropes)
        }
        groups = enumerate(layers_by_spec(self.cache_specs))
        batches = {spec: batch.of_group(group) for group, spec in groups}
        caches = dict(zip(self.cached_layers, kv_cache))
        for index, layer in enumerate(self.layers):
            if own_inputs is not None:
                layer = cast(Any, layer).replace(own_input=own_inputs[:, index])
            owner, own_batch = self.cache_owner(index), batches[layer.attention.cache_spec]
            x, caches[owner] = _run_layer(
                layer, ops, x, rotations[ropes[index]], caches[owner], own_batch
            )
        return x, tuple(caches.values())
